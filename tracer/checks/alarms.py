"""Alarms: one for each cause, printed at once, and stored again only as their count doubles."""

import json
import linecache
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tracer.checks import describing
from tracer.core.assembly import Core
from tracer.core.notes import say
from tracer.core.twin import NAN
from tracer.errors import AlarmError
from tracer.protocol import globs
from tracer.protocol.alarms import SILENT_BUGS, alarm_text, short_line

MAX_CAUSES = 200
MAX_EVIDENCE_BYTES = 16 << 20
"""For an op's inputs, and again for the batch."""

_PASSES = {
    "forward": "the forward pass of",
    "backward": "the backward pass of",
    "update": "the update, in",
    "input": "the input of",
}


class Place(NamedTuple):
    node: str
    module: str | None
    op: str | None
    file: str | None
    line: int | None
    phase: str
    position: int

    def __str__(self) -> str:
        return f"{_PASSES[self.phase]} {self.node}"


@dataclass(eq=False)
class Alarm:
    kind: str
    place: Place
    what: str
    """The headline's start, such as "NaN born in"."""
    details: list[tuple[str, str]] = field(default_factory=list)
    index: tuple[int, ...] | None = None
    output_shape: tuple[int, ...] | None = None
    evidence: dict[str, NDArray[Any]] = field(default_factory=dict)
    value: NDArray[Any] | None = None
    """The bad output, for the debugger."""
    replay: dict[str, Any] | None = None
    """The op and its arguments, with each tensor named as in `evidence`."""
    headline: str | None = None
    """In place of `what` and the place."""

    def attach(self, name: str, array: NDArray[Any]) -> None:
        """Keeps a copy of an input as evidence, if there is still room for it."""
        if array.nbytes + sum(kept.nbytes for kept in self.evidence.values()) <= MAX_EVIDENCE_BYTES:
            self.evidence[name] = array.copy()

    @property
    def cause(self) -> tuple[object, ...]:
        return cause_of(self.kind, self.place)

    def text(self, step: int, more: list[tuple[str, str]]) -> str:
        details = [*source_line(self.place.file, self.place.line), *self.details, *more]
        return alarm_text(self.headline or f"{self.what} {self.place}", step, details)


class Violation(NamedTuple):
    """What a rule of checked mode has found."""

    alarm: Alarm
    reached: str | None = None
    """Where a bad value has done harm, such as "the loss"."""


Debug = Callable[[Alarm, int, dict[str, NDArray[Any]]], None]
"""Opens the debugger at an alarm, given its step and its batch."""


def cause_of(kind: str, place: Place) -> tuple[object, ...]:
    """NaN and Inf from one op are one cause, and so are the repeated calls of a module."""
    return "nan" if kind == "inf" else kind, place.phase, place.module, place.op, place.file, place.line


def source_line(file: str | None, line: int | None) -> list[tuple[str, str]]:
    return [(short_line(file, line), code_at(file, line))] if file and line else []


def code_at(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip()[:200] if file and line else ""


@dataclass
class _Cause:
    id: int
    row: dict[str, Any]
    step: int
    count: int = 1
    places: set[Place] = field(default_factory=set)


class Alarms:
    """The one place that turns what a rule has found into an alarm. It applies `ignore` and the limit on repeats,
    stores the alarm with its evidence, and then warns, raises or opens the debugger."""

    def __init__(self, core: Core, debug: Debug | None) -> None:
        self._core = core
        self._causes: dict[tuple[object, ...], _Cause] = {}
        self.batch: dict[str, NDArray[Any]] = {}
        """Copies of this step's model inputs."""
        self._debug = debug

    def non_finite(
        self, worst: int, place: Place, read: Callable[[], NDArray[Any] | None] | None = None, verb: str = "born"
    ) -> Alarm:
        """The alarm for a NaN or an Inf. `read` gives the bad values, and is called only for a cause that is new."""
        name = "NaN" if worst == NAN else "Inf"
        alarm = Alarm(name.lower(), place, f"{name} {'found' if place.phase == 'input' else verb} in")
        array = read() if read and not self.is_known(alarm.kind, place) else None
        if array is not None:
            alarm.index, alarm.output_shape = describing.first_bad_index(array), array.shape
            alarm.value = self.kept_value(array)
            alarm.details.append(("values", describing.ranges(array, alarm.index)))
        return alarm

    def kept_value(self, array: NDArray[Any]) -> NDArray[Any] | None:
        return array.copy() if self._core.settings.on_alarm == "debug" else None

    def is_known(self, kind: str, place: Place) -> bool:
        return cause_of(kind, place) in self._causes

    def ignores_kind(self, kind: str) -> bool:
        return kind in map(str.lower, self._core.settings.ignore)

    def is_ignored(self, alarm: Alarm) -> bool:
        patterns, node = self._core.settings.ignore, alarm.place.node
        names = {node, node.rpartition("/")[0], alarm.place.module or node}
        return self.ignores_kind(alarm.kind) or any(
            globs.matches(name, patterns) for name in names | {n.split("#")[0] for n in names}
        )

    def report(
        self, alarm: Alarm, reached: str | None = None, in_next_step: bool = False, may_raise: bool = True
    ) -> None:
        if self.is_ignored(alarm):
            return
        core = self._core
        reaction = core.settings.on_silent_bug if alarm.kind in SILENT_BUGS else core.settings.on_alarm
        is_first = core.steps.current is None
        step = (core.steps.current or core.steps.at_node()).number + (in_next_step and not is_first)
        if not (cause := self._causes.get(alarm.cause)):
            cause = self._first(alarm, step, reached)
            wants_debugger = core.features.checking and reaction == "debug"
            if self._debug and wants_debugger and alarm.cause in self._causes:
                core.observers.run(self._debug, alarm, step, self.batch)
        elif cause.step != step:
            cause.step, cause.count = step, cause.count + 1
            if cause.count.bit_count() == 1:
                core.rows.add("alarms", dict(cause.row, step=step, count=cause.count, time_ns=time.time_ns()))
        if alarm.kind == "error" and alarm.place not in cause.places and len(cause.places) < MAX_CAUSES:
            if cause.places:  # each position that a note gives must lead to its node
                row = dict(alarm.place._asdict(), step=step, count=cause.count, message=alarm.text(step, []))
                core.rows.add("alarms", cause.row | row | dict(time_ns=time.time_ns()))
            cause.places.add(alarm.place)
        if reaction == "raise" and alarm.kind != "error" and may_raise:
            again = f"\n  and again in step {step}" * (cause.count > 1)
            core.deferred.defer(AlarmError(cause.row["message"] + again, alarm.kind, alarm.place.node))

    def report_all(self, violations: Iterable[Violation]) -> None:
        for violation in violations:
            self.report(*violation)

    def _first(self, alarm: Alarm, step: int, reached: str | None) -> _Cause:
        core, number = self._core, len(self._causes)
        more = [("reached", reached)] if reached else []
        run, rank = core.output.identity()
        more += [("rank", str(rank))] if rank else []
        options = f" --alarm {number}" * bool(number) + f" --rank {rank}" * bool(rank)
        more += [("next", f"collector replay {run}{options}")] if alarm.replay else []
        row = dict(
            alarm.place._asdict(),
            step=step,
            alarm_id=number,
            count=1,
            kind=alarm.kind,
            message=alarm.text(step, more),
            reached=reached,
            index=alarm.index,
            time_ns=time.time_ns(),
            replay=alarm.replay and json.dumps(alarm.replay),
        )
        cause = _Cause(number, row, step)
        if number >= MAX_CAUSES:
            core.notes.once("many alarms", f"there are {MAX_CAUSES} alarms; further causes are not stored.")
            return cause
        self._causes[alarm.cause] = cause
        if alarm.kind != "error":  # an exception brings its own note
            say(row["message"])  # type: ignore[arg-type]
        core.rows.add("alarms", row)
        for name, array in (alarm.evidence | self.batch).items():
            key = dict(step=step, alarm_id=number, name=name, shape=array.shape, dtype=array.dtype.name)
            core.output.add_tensor("evidence", key, array)
        return cause
