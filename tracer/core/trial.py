"""One call of the user's judge during a bisection, with some of a compiler's rewrites held back."""

from collections.abc import Callable
from typing import Any

NOTHING_COMPILED = (
    "is_right() compiled nothing. Each time, it must call pytensor.function itself, "
    "or call something that torch.compile hands to Inductor."
)


class Trial:
    def __init__(self) -> None:
        self.fired: dict[str, Any] = {}
        """The rewrites that changed a graph, by name, in the order of their first change."""
        self.compiled = 0
        self.error: Exception | None = None
        self._answer: object = None

    def judge(self, is_right: Callable[[], object]) -> None:
        try:
            self._answer = is_right()
        except AssertionError:
            self._answer = False
        except Exception as error:  # a wrong rewrite may also make a program raise
            self._answer, self.error = False, error

    @property
    def is_right(self) -> bool:
        if not self.compiled and not self.error:
            raise ValueError(NOTHING_COMPILED)
        numel = getattr(self._answer, "numel", None)
        if self._answer is None or (numel() if numel else getattr(self._answer, "size", 1)) != 1:
            raise TypeError(f"is_right() must return True or False, not {self._answer!r:.60}")
        return bool(self._answer)
