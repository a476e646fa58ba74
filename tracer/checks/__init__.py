"""Checked mode's rules, free of any framework. `Checks` applies those that need only a node's inputs and outputs."""

import difflib
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from tracer.checks import describing
from tracer.checks.alarms import MAX_EVIDENCE_BYTES, Alarm, Alarms, Debug, Place, Violation
from tracer.checks.expectations import Axes, Expectation, Expectations
from tracer.checks.shapes import ShapeRules
from tracer.core import source
from tracer.core.assembly import Core
from tracer.core.calls import Call, Step
from tracer.core.gaps import Mark, make_mark
from tracer.core.notes import say
from tracer.core.steps import StepListener
from tracer.errors import AlarmError
from tracer.protocol.alarms import CHECKED, SILENT_BUGS

_MAX_DESCRIBED_INPUTS = 8
FEATURE = "checked mode"
_NOTE = "tracer: "


def place_of(call: Call, phase: str = "forward", frame: FrameType | None = None) -> Place:
    node = call.node
    file, line = node.source if phase == "backward" else source.user_line(frame)
    return Place(node.name, node.site.module, node.site.op, file, line, phase, max(call.position, 0))


def place_of_failure(call: Call, error: BaseException, frame: FrameType | None = None) -> Place:
    """Has the line inside the call that raised `error`. If only the framework's code ran there, it has the caller's."""
    place, inside = place_of(call, frame=frame), source.best_line(list(traceback.walk_tb(error.__traceback__))[::-1])
    return place._replace(file=inside[0], line=inside[1]) if inside else place


def error_alarm(error: BaseException, place: Place, details: Iterable[tuple[str, str]] = ()) -> Alarm:
    return Alarm("error", place, f"{type(error).__name__} in", list(details))


class Checks(StepListener):
    """What all adapters share of checked mode: the alarms, the shape rules, the batch that is kept as evidence, and the
    notes on exceptions."""

    def __init__(self, core: Core, debug: Debug | None = None) -> None:
        self._core = core
        self.alarms = Alarms(core, debug)
        self.shapes = ShapeRules()
        self._expectations = Expectations(self.alarms)
        self.guarded: Callable[..., object] = partial(core.faults.call, FEATURE)
        self._has_stopped = False
        self._checked_patterns: tuple[str, ...] = ()
        core.steps.subscribe(self)

    def begin_step(self, step: Step) -> None:
        self.alarms.batch.clear()
        self.shapes.begin_step()
        self._expectations.begin_step()
        if self._core.settings.ignore is not self._checked_patterns:
            self._note_misspelt_kinds()
        limit = self._core.settings.stop_after
        if limit and self._core.steps.train_steps >= limit and not self._has_stopped:
            self._has_stopped = True
            self._core.steps.leave_out(step)
            say(f"stopping the program after {limit:,} training step{'s' * (limit > 1)}.")
            self._core.deferred.defer(SystemExit(0))

    def _note_misspelt_kinds(self) -> None:
        self._checked_patterns = self._core.settings.ignore
        for pattern in self._checked_patterns:
            for kind in set(difflib.get_close_matches(pattern, SILENT_BUGS, 1, 0.92)) - {pattern.lower()}:
                message = f"ignore={pattern!r} is taken as a glob on nodes. The kind of alarm is spelled {kind!r}."
                self._core.notes.once(f"ignore {pattern}", message)

    def end_step(self, step: Step) -> None:
        self._expectations.before_model([], begins_step=False)

    def expect_shape(self, x: Any, axes: Axes) -> None:
        top, step = self._core.threads.current.innermost(sys._getframe()), self._core.steps.current
        node, module = (top.node.name, top.node.site.module) if top else ("", None)
        position = next(step.positions) if step else 0
        place = Place(f"{node}/expect_shape", module, "expect_shape", *source.user_line(), "forward", position)
        expectation = Expectation(axes, tuple(map(int, x.shape)), place, id(x))
        self._expectations.expect(expectation, bool(top) or self._core.steps.is_under_way())

    def read_gaps(self, x: Any, lengths: Any, batch_first: bool) -> Mark | None:
        """Checks the arguments of `mark_gaps`. Returns None if `lengths` has no values to read."""
        core = self._core
        if not core.adapters.owner_of(x):
            raise TypeError(f"mark_gaps() takes a tensor or an array, not {type(x).__name__}")
        owner = core.adapters.owner_of(lengths)
        if (lengths := owner.to_array(lengths) if owner else np.asarray(lengths)) is None:
            return None
        return make_mark(x.shape, "float" in str(x.dtype), lengths, batch_first)

    def mark_gaps(self, x: Any, mark: Mark) -> None:
        core = self._core
        adapter = core.adapters.owner_of(x)
        assert adapter is not None
        mark.is_used = bool(core.threads.current.running_call) or core.steps.is_under_way()
        core.gaps.add(mark)
        core.sampler.plan_again()
        if core.features.checking and mark.gaps.any() and not adapter.mark_gaps(x, mark):
            self.note_unchecked_gaps()

    def note_unchecked_gaps(self) -> None:
        message = "padding leaks were not checked where no gradient reached the marked tensor, as in inference."
        self._core.notes.once("leaks not checked", message)

    def note_checked(self, kind: str) -> None:
        """Only a run that is cut short, as by `collector check`, lists the checks that had something to look at."""
        if self._core.settings.stop_after:
            self._core.notes.once(CHECKED + kind, f"{kind} was checked.", is_said=False)

    def note_doubt(self, kind: str, message: str) -> None:
        """What a check had to assume in order to pass. As above, only a run that is cut short says so."""
        if self._core.settings.stop_after:
            self._core.notes.once(f"doubt about {kind}", f"{kind}: {message}", is_said=False)

    def before_model(self, inputs: list[Any], begins_step: bool) -> None:
        self._expectations.before_model(inputs, begins_step)

    def keep_batch(self, inputs: list[Any]) -> None:
        batch = self.alarms.batch
        room_bytes = MAX_EVIDENCE_BYTES - sum(array.nbytes for array in batch.values())
        for tensor in inputs[: 64 - len(batch)]:
            if (array := self._array(tensor, room_bytes)) is not None:
                batch[f"batch {len(batch)}"] = array.copy()
                room_bytes -= array.nbytes

    def check_ranks(self, call: Call, result: Any, outputs: list[Any], mode: Hashable) -> list[Violation]:
        """A node may return other things in another `mode`, and so may one that returns another structure."""
        structure = tuple(result) if isinstance(result, Mapping) else len(outputs)
        found: list[Violation] = []
        for index, tensor in enumerate(outputs):
            before = self.shapes.earlier_rank(key := (call.node, mode, structure, index), tensor.shape)
            if before is not None and (line := source.user_line()) != call.node.source:
                before = self.shapes.earlier_rank((key, line), tensor.shape)  # a shared module, put to another use
            if before is not None:
                found += self.shapes.node_changed_rank(
                    before, tensor.shape, lambda what, details: Alarm("shape", place_of(call), what, details)
                )
        return found

    def blame(self, error: BaseException | None) -> None:
        if self._core.features.checking and isinstance(error, Exception) and not isinstance(error, AlarmError):
            for adapter in self._core.adapters:
                self.guarded(adapter.blame, error)

    def note_error(self, error: BaseException, alarm: Alarm) -> None:
        """The same exception goes on, with a note."""
        step = self._core.steps.current
        self.blame(error)
        alarm.details.insert(0, ("position", str(alarm.place.position)))
        error.add_note(_NOTE + alarm.text(step.number if step else 0, []))
        alarm.details.append(("error", str(error)[:1000]))
        if step:
            self.alarms.report(alarm)

    def note_error_of_call(self, error: BaseException, place: Place, inputs: Any) -> None:
        tensors = [tensor for _, tensor in self._core.adapters.tensors_in(inputs)][:_MAX_DESCRIBED_INPUTS]
        details = [(f"input {index}", self.describe(tensor)) for index, tensor in enumerate(tensors)]
        self.note_error(error, error_alarm(error, place, details))

    def describe(self, tensor: Any) -> str:
        """For an error: type, shape, strides, and the values if they are few."""
        if (array := self._array(tensor, 1 << 40)) is None:
            return describing.form(str(tensor.dtype).removeprefix("torch."), getattr(tensor, "shape", ()))
        return f"{describing.contents(array)}, strides {[stride // array.itemsize for stride in array.strides]}"

    def _array(self, tensor: Any, room_bytes: int) -> Any:
        adapter = self._core.adapters.owner_of(tensor)
        return adapter.to_array(tensor) if adapter and np.prod(tensor.shape) * tensor.itemsize <= room_bytes else None


def wants_note(error: BaseException | None) -> bool:
    """The innermost node has the best note, so outer ones add none."""
    notes = getattr(error, "__notes__", ())
    is_news = isinstance(error, Exception) and not isinstance(error, AlarmError | StopIteration)
    return is_news and not any(note.startswith(_NOTE) for note in notes)
