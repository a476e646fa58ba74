"""What the rules for silent bugs share: when to take a costly look, and how to word and place an alarm."""

from collections.abc import Iterable
from typing import ClassVar

from torch import Tensor

from tracer.adapters.torch.checks.rule import Rule
from tracer.checks.alarms import Alarm, Place, Violation
from tracer.core import source


class Schedule:
    """Chooses the occasions for a look that costs time, or that makes the host wait for a device.

    Counting from 0, those are the ones in `first`, and then `later`, twice that, four times that, and so on.
    """

    def __init__(self, first: Iterable[int], later: int) -> None:
        self.count = 0
        self._first = frozenset(first)
        self._next = later

    def is_due(self) -> bool:
        """Counts one occasion."""
        count = self.count
        self.count += 1
        if count == self._next:
            self._next *= 2
            return True
        return count in self._first


class SilentRule(Rule):
    """A rule for training that runs, shows no NaN, and is wrong.

    The checker passes it by if all its `kinds` are ignored, and a fault in it switches off this rule alone.
    """

    kinds: ClassVar[tuple[str, ...]]
    wants_all_ops = False

    def violation(self, headline: str, place: Place, details: dict[str, str], kind: str | None = None) -> Violation:
        return Violation(Alarm(kind or self.kinds[0], place, "", list(details.items()), headline=headline))

    def note_checked(self, kind: str | None = None) -> None:
        """The rule had something to look at. `collector check` lists that."""
        self.context.common.note_checked(kind or self.kinds[0])

    def place_in_loop(self, op: str, phase: str, parameters: Iterable[Tensor] = ()) -> Place:
        """The user's running line, and the innermost module that has all of the `parameters`."""
        return self.placed_at(Place(f"/{op}", None, op, *source.own_line(), phase, 0), parameters)

    def placed_at(self, place: Place, parameters: Iterable[Tensor]) -> Place:
        site = self.context.state.owner_of(parameters)
        return place._replace(node=site.name, module=site.module) if site else place

    def listed(self, parameters: list[Tensor]) -> str:
        """Such as "Net.head.weight, and 3 more"."""
        first = self.context.state.name_of(parameters[0])
        return f"{first}, and {len(parameters) - 1} more" if len(parameters) > 1 else first
