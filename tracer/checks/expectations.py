"""`expect_shape`: named axes, bound anew in each step."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from tracer.checks.alarms import Alarm, Alarms, Place, source_line

Axes = tuple[str, ...]
_MAX_WAITING = 1000


@functools.lru_cache(1024)
def _parsed(text: str) -> Axes:
    axes = tuple(text.split())
    if wrong := [axis for axis in axes if not (re.fullmatch(r"[0-9]+|\.\.\.", axis) or axis.isidentifier())]:
        raise ValueError(f"{wrong[0]!r} in {text!r} is not an axis: write names, sizes, _ or ..., with spaces between")
    if axes.count("...") > 1:
        raise ValueError(f"{text!r} has more than one ...")
    return axes


def parse_axes(text: Any) -> Axes:
    if not isinstance(text, str):
        raise TypeError(f'expect_shape() takes axes as a string, such as "batch time 256", not {text!r}')
    return _parsed(text)


@dataclass
class Expectation:
    axes: Axes
    shape: tuple[int, ...]
    place: Place
    tensor_id: int

    @property
    def line(self) -> tuple[str | None, int | None]:
        return self.place.file, self.place.line

    def sizes(self) -> list[tuple[str, int]] | None:
        """Each axis with its size; None if the rank is wrong."""
        axes = list(self.axes)
        if "..." in axes:
            at = axes.index("...")
            axes[at : at + 1] = ["_"] * (len(self.shape) - len(axes) + 1)
        return list(zip(axes, self.shape, strict=True)) if len(axes) == len(self.shape) else None

    def names(self) -> list[tuple[str, int]]:
        return [(axis, size) for axis, size in self.sizes() or [] if axis != "_" and not axis.isdigit()]

    def alarm(self, *details: tuple[str, str]) -> Alarm:
        found = ("expected", f'"{" ".join(self.axes)}", but the shape is {list(self.shape)}')
        return Alarm("shape", self.place, "unexpected shape in", [found, *details])


@dataclass
class _Scope:
    bound: dict[str, tuple[int, Expectation]] = field(default_factory=dict)
    lines: set[tuple[str | None, int | None]] = field(default_factory=set)

    def conflict(self, expectation: Expectation) -> Alarm | None:
        bound = dict(self.bound)
        for name, size in expectation.names():
            earlier_size, earlier = bound.setdefault(name, (size, expectation))
            if earlier_size != size:
                where = [("", f"{place}  {code}") for place, code in source_line(*earlier.line)]
                return expectation.alarm(("conflict", f"{name} is {size} here, but {earlier_size} at"), *where)
        return None

    def bind(self, expectation: Expectation) -> None:
        self.lines.add(expectation.line)
        for name, size in expectation.names():
            self.bound.setdefault(name, (size, expectation))


class Expectations:
    """A step begins only at a model's call, so a check of the batch just before it has to be carried into it.

    A line that is known to come before the model binds for the next step. Another line between two steps waits
    for the next call, whose inputs tell whether it spoke of the old batch or of the new one.
    """

    def __init__(self, alarms: Alarms) -> None:
        self._alarms = alarms
        self._current, self._next = _Scope(), _Scope()
        self._leading_lines: set[tuple[str | None, int | None]] = set()
        self._waiting: list[Expectation] = []
        self._has_begun = False

    def expect(self, expectation: Expectation, is_under_way: bool) -> None:
        sizes = expectation.sizes()
        is_leading = not is_under_way and (not self._has_begun or expectation.line in self._leading_lines)
        if sizes is None or any(axis.isdigit() and int(axis) != size for axis, size in sizes):
            self._alarms.report(expectation.alarm(), in_next_step=is_leading and self._has_begun)
        elif is_under_way:
            self._bind(self._current, expectation)
        elif is_leading or _Scope().conflict(expectation):
            self._leading_lines.add(expectation.line)
            if expectation.line in self._next.lines:  # the loop came round without calling a model
                self._next = _Scope()
            self._bind(self._next, expectation, in_next_step=self._has_begun)
        else:
            self._waiting = [*self._waiting[-_MAX_WAITING:], expectation]

    def before_model(self, inputs: list[Any], begins_step: bool) -> None:
        """Comes before the step begins, so that an alarm about the old batch has the old step's number."""
        waiting, self._waiting = self._waiting, []
        ids, sizes = set(map(id, inputs)), {size for tensor in inputs for size in tensor.shape}
        old_sizes = {name: size for name, (size, _) in self._current.bound.items()}
        for expectation in waiting:
            changed = {size for name, size in expectation.names() if old_sizes.get(name, size) != size}
            if begins_step and (expectation.tensor_id in ids or (changed and changed <= sizes)):
                self._leading_lines.add(expectation.line)
                self._bind(self._next, expectation, in_next_step=True)
            elif expectation.line not in self._current.lines:
                self._bind(self._current, expectation)

    def begin_step(self) -> None:
        self._has_begun = True
        self._current, self._next = self._next, _Scope()

    def _bind(self, scope: _Scope, expectation: Expectation, in_next_step: bool = False) -> None:
        if alarm := scope.conflict(expectation):
            self._alarms.report(alarm, in_next_step=in_next_step)
        scope.bind(expectation)
