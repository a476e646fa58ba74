"""What the collector will not take, and its count of that."""

from collections import Counter
from collections.abc import Callable
from typing import Literal

Kind = Literal["malformed", "oversized", "wrong version", "unauthenticated", "busy"]


class Refusal(Exception):
    """A message that we will not take, and why."""

    def __init__(self, reason: str, kind: Kind = "malformed") -> None:
        super().__init__(reason)
        self.kind = kind


class Refusals:
    def __init__(self, log: Callable[[str], None]) -> None:
        self.counts: Counter[str] = Counter()
        self._log = log

    def count(self, refusal: Refusal) -> None:
        """Logs at doubling intervals, so that a bad peer cannot fill the log."""
        self.counts[refusal.kind] += 1
        if (count := self.counts[refusal.kind]).bit_count() == 1:
            self._log(f"refused a message ({count} {refusal.kind} so far): {refusal}")
