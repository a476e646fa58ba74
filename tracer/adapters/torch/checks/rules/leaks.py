"""An output depends on another sample of the batch, or on the position that it should predict."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tracer.adapters.torch import internals
from tracer.adapters.torch.checks.leaks.batch import FirstAxisMixes, Leak, NothingToTest, find_sample_leak
from tracer.adapters.torch.checks.leaks.future import find_future_leak, find_shift
from tracer.adapters.torch.checks.leaks.probe import Probe
from tracer.adapters.torch.checks.leaks.tape import CannotProbe, Tape
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.rules.repeated_data import shuffles
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Violation
from tracer.core import source
from tracer.core.calls import Call
from tracer.protocol.alarms import short_line

_WORDS = {
    "sample_leak": (
        "one sample's output depends on other samples of the batch",
        "Check the axes here: the dim of a softmax, batch_first, a reshape where a transpose is needed.",
    ),
    "future_leak": (
        "a prediction depends on the position that it should predict",
        "Make this causal: mask later positions, pad a convolution only on the left, run an RNN one way.",
    ),
}


class Leaks(SilentRule):
    """Records the ops of a few training steps, from the model's call to the backward pass. It probes them after that
    pass, which has freed the activations, and before the update."""

    kinds = ("sample_leak", "future_leak")

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        # A layer that starts at 0 hides what comes before it from the first probe.
        self._schedule = Schedule(first=(0, 3), later=100)
        self._tape: Tape | None = None
        self._has_counted_pass = self._is_owed = False
        self._known_sites = 0
        self._call_line: tuple[str | None, int | None] = None, None
        self._batch_size: int | None = None
        """Of the latest DataLoader, if it shuffles its samples and stacks them along the first axis."""

    def after_fetch(self, iterator: object, batch: object) -> Found:
        if internals.batches_taken_from(iterator) == 1:
            sampler, parts = internals.sampler_of(iterator), self.context.core.adapters.tensors_in(batch)
            size = getattr(sampler, "batch_size", None)
            is_stacked = any(
                type(part) is Tensor and not part.is_nested and part.shape[:1] == (size,) for _, part in parts
            )
            self._batch_size = size if is_stacked and shuffles(sampler) else None
        return ()

    def begin_step(self) -> None:
        if self._tape:  # no backward pass has come
            self._tape, self.wants_all_ops, self._is_owed = None, False, self._schedule.count < 2
            self._has_counted_pass = False

    def before_model(self, call: Call, inputs: list[Tensor]) -> Found:
        if self._has_counted_pass or not torch.is_grad_enabled() or self.context.passes.running:
            return ()
        self._has_counted_pass = True
        if self._schedule.is_due() or self._is_owed:
            self._is_owed, self._call_line = False, source.own_line()
            try:
                self._tape, self.wants_all_ops = Tape(inputs), True
            except CannotProbe as reason:
                self._give_up(reason)
        return ()

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        if self._tape and not self.context.passes.running:
            try:
                self._tape.add_op(op_call, operator, args, kwargs, result)
            except CannotProbe as reason:
                self._give_up(reason)
        return ()

    def after_call(self, call: Call, result: object, outputs: list[Tensor], is_training: bool) -> Found:
        if self.wants_all_ops and self._tape and call.parent is None and call.model.has_parameters:
            try:
                self._tape.add_outputs([] if self.context.passes.running else outputs)
            except CannotProbe as reason:
                self._give_up(reason)
        return ()

    def before_backward(self, roots: Iterable[object]) -> Found:
        self.wants_all_ops = self._has_counted_pass = False
        sites = self.context.core.names.count_sites()  # a new module or a new op in one is a new graph
        self._is_owed |= sites > self._known_sites and self._tape is None
        self._known_sites = sites
        return ()

    def after_backward(self) -> Found:
        tape, self._tape = self._tape, None
        if not (tape and tape.ops):
            return ()
        try:
            with internals.unseen(), internals.without_autocast():
                return list(self._probe(Probe(tape)))
        except CannotProbe as reason:
            self._give_up(reason)
        except RuntimeError as error:  # also for lack of memory
            self._give_up(CannotProbe(f"the model's ops could not be run again: {str(error).splitlines()[0][:200]}"))
        return ()

    def _probe(self, probe: Probe) -> Found:
        shift = find_shift(probe.tape)
        yield from self._test(
            "sample_leak", lambda: find_sample_leak(probe, shift and (shift.source, shift.batch_axis), self._batch_size)
        )
        if shift:
            yield from self._test("future_leak", lambda: find_future_leak(probe, shift))

    def _test(self, kind: str, find: Callable[[], Leak | None]) -> Iterable[Violation]:
        if self.context.common.alarms.ignores_kind(kind):
            return
        try:
            leak = find()
        except NothingToTest:
            return
        except FirstAxisMixes as doubt:
            self.context.common.note_doubt(kind, str(doubt))
            leak = None
        self.note_checked(kind)
        if leak and leak.origin.call:
            (headline, fix), place = _WORDS[kind], leak.origin.call.place()
            where = ""
            if source.is_installed(place.file):
                where = f", at {short_line(place.file, place.line)}"
                place = place._replace(file=self._call_line[0], line=self._call_line[1])
            shapes = " and ".join(str(list(value.shape)) for value in leak.origin.inputs[:3])
            details = {"op": f"{place.op} of {shapes}{where}", "probe": leak.evidence, "fix": fix}
            yield self.violation(f"{headline}, from {place.node.lstrip('/')} on", place, details, kind)

    def _give_up(self, reason: CannotProbe) -> None:
        self._tape, self.wants_all_ops = None, False
        self.context.core.notes.once("leaks not probed", f"sample_leak and future_leak were not checked, as {reason}.")
