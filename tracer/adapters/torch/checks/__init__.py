"""Checked mode for PyTorch: what to look at after each op, call, backward pass and update."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tracer.adapters.torch import direct, internals, tensors
from tracer.adapters.torch.checks import errors, evidence
from tracer.adapters.torch.checks.evidence import Saved, tensors_of
from tracer.adapters.torch.checks.flags import Flags
from tracer.adapters.torch.checks.origins import Origins, written_by
from tracer.adapters.torch.checks.padding import Padding
from tracer.adapters.torch.checks.shapes import OpShapes
from tracer.adapters.torch.checks.sinks import Sinks
from tracer.adapters.torch.device.measuring import Measurer
from tracer.adapters.torch.models import Model
from tracer.adapters.torch.node_threads import NodeThreads
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.tensors import worst_in
from tracer.checks import Checks, describing, place_of
from tracer.checks.alarms import MAX_EVIDENCE_BYTES, Alarm, Place
from tracer.checks.origins import FOREIGN, ON_PURPOSE
from tracer.core import source
from tracer.core.calls import Call
from tracer.core.gaps import Mark
from tracer.core.recorder import Recorder
from tracer.core.steps import Step

_ALWAYS_SAVED_ELEMENTS = 1 << 12


class TorchChecks:
    def __init__(
        self,
        recorder: Recorder,
        checks: Checks,
        models: Callable[[], list[Model]],
        measurer: Measurer,
        threads: NodeThreads,
    ) -> None:
        self._threads = threads
        self._recorder = recorder
        self.common = checks
        self.alarms = checks.alarms
        self.origins = Origins(checks.alarms)
        self.flags = Flags(self.origins, measurer, lambda: recorder.settings.on_alarm != "debug", self._fetch_batch)
        self.sinks = Sinks(recorder, checks.alarms, self.origins, self.flags, models)
        self._batch: list[torch.Tensor] = []
        """Copies of the inputs that are on a device. They come to the host only for an alarm."""
        self.origins.state_named = self.sinks.state_named
        self.padding = Padding(checks)
        self._input_count = 0
        self._shapes = OpShapes(checks, self.sinks.is_state)

    def begin_step(self) -> None:
        self.origins.ruined_loss, self._batch = None, []
        self._shapes.begin_step()
        self.padding.keep_only(self._recorder.gaps.marks)

    def end_step(self, step: Step) -> None:
        if self._recorder.is_closing:
            self.flags.read()
        self.sinks.state()
        if self._recorder.is_closing:
            self.padding.keep_only([])

    # Ops

    def before_write(self, operator: Operator, args: Any, kwargs: Any) -> Saved:
        """Copies what an in-place op is about to overwrite, where that is cheap or the op is risky."""
        saved, room_bytes = {}, MAX_EVIDENCE_BYTES
        written = written_by(operator, args, kwargs)
        if any(map(self.flags.defers, written)):
            self.flags.before_write(operator, written)
            return {}
        for tensor in written:
            size_bytes = tensor.numel() * tensor.element_size()
            is_worth_it = operator.may_ruin_input or tensor.numel() <= _ALWAYS_SAVED_ELEMENTS
            if is_worth_it and size_bytes <= room_bytes and (array := tensors.array_of(tensor)) is not None:
                saved[id(tensor)] = array.copy()
                room_bytes -= size_bytes
        return saved

    def is_clean(self, operator: Operator, result: Any) -> bool:
        """A quick yes for nearly every op."""
        if operator.written or type(result) is not torch.Tensor:
            return False
        if operator.is_harmless and result.is_cpu and not self.origins.tags and not self.flags.is_waiting:
            return True
        return not direct.classify(result)

    def after_op(
        self,
        op_call: Callable[[], OpCall],
        operator: Operator,
        args: Any,
        kwargs: Any,
        result: Any,
        saved: Saved | None,
    ) -> None:
        written = written_by(operator, args, kwargs) if operator.written else []
        if operator.has_working_outputs:
            result, *working = result
            for tensor in filter(self.flags.defers, tensors_of(working)):
                self.flags.memory_of(tensor, is_written=True)  # so that it counts as finite when it is an input
        outputs = tensors_of(result) + [tensor for tensor in written if tensor is not result]
        if any(map(self.flags.defers, outputs)):
            if floats := [tensor for tensor in outputs if tensor.is_floating_point()]:
                self.flags.after_op(op_call(), operator, args, kwargs, floats)
        elif operator.is_harmless and not self.origins.tags:
            return
        elif bad := [(at, tensor, worst) for at, tensor in enumerate(outputs) if (worst := worst_in(tensor))]:
            self.origins.trace(op_call(), operator, args, kwargs, bad, saved)
        elif self.origins.tags:
            for tensor in written:
                self.origins.clear_tag(tensor)

    def copy_tag(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        if self.origins.tags and (tag := self.origins.tag_of(original)) is not FOREIGN:
            self.origins.set_tag(copy, tag)

    def after_forward_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        self._shapes.after_op(op_call, operator, args, kwargs, result)
        if self.padding.flows:
            self.padding.after_op(op_call, operator, args, kwargs, result)

    # Calls

    def before_model(self, call: Call, inputs: list[torch.Tensor]) -> None:
        self.common.shapes.enter_model(call.scope)
        place = place_of(call, "input")._replace(op=None)
        at_hand = [tensor for tensor in inputs if not self.flags.defers(tensor)]
        self.common.keep_batch(at_hand)
        self.origins.enter_model(at_hand, place)
        for tensor in filter(self.flags.defers, inputs):
            if sum(kept.nbytes for kept in [*self._batch, tensor]) <= MAX_EVIDENCE_BYTES:
                with internals.unseen():
                    self._batch.append(tensor.clone())
            if tensor.is_floating_point():
                self.flags.enter_model(tensor, place)
        self._input_count = len(inputs)  # given labels, a model may return its loss instead
        self._shapes.batch = next((tensor.shape[0] for tensor in inputs if tensor.dim()), None)

    def _fetch_batch(self) -> None:
        batch, self._batch = self._batch, []
        self.common.keep_batch(batch)

    def after_call(self, call: Call, result: Any, is_training: bool) -> None:
        outputs = [result] if type(result) is torch.Tensor and not result.is_nested else self.tensors_in(result)
        self.common.check_ranks(call, result, outputs, (torch.is_grad_enabled(), self._input_count))
        if call.parent is None and call.scope.has_parameters:
            batch, self._shapes.batch = self._shapes.batch, None
            for index, output in enumerate(outputs if batch is not None else ()):
                self.common.shapes.model_output((call.node, len(outputs), index), batch or 0, output.shape)
            if not is_training and not call.step.has_training_call:
                self.sinks.prediction(call, outputs)
            self.sinks.state()

    def tensors_in(self, value: Any) -> list[torch.Tensor]:
        found = self._recorder.tensors_in(value)
        return [tensor for _, tensor in found if isinstance(tensor, torch.Tensor) and not tensor.is_nested]

    def mark_gaps(self, tensor: torch.Tensor, mark: Mark) -> bool:
        if type(tensor) not in tensors.PLAIN or tensors.storage_of(tensor) is None:
            return False
        if worst_in(tensor) and (array := tensors.array_of(tensor)) is not None:
            gaps = mark.mask(*((0, 1) if mark.batch_first else (1, 0)), array.ndim)
            if (np.isfinite(array) | gaps).all():
                self.origins.tags[tensors.storage_of(tensor)] = ON_PURPOSE
        self.padding.mark(tensor, mark)
        return True

    # Errors

    def note_op_error(self, error: Exception, op_call: OpCall, operator: Operator, args: Any, kwargs: Any) -> None:
        alarm = Alarm("error", op_call.place(), f"{type(error).__name__} in")
        self.common.note_error(error, evidence.attach(alarm, operator, args, kwargs, None, self.common.describe))

    def note_backward_error(self, error: Exception, roots: list[Any]) -> None:
        """For an error that no op raised, or whose op we did not see."""
        step = self._recorder.steps.current
        calls = [call for call in step.calls if call.end_sequence > call.sequence] if step else []
        place, details = None, []
        if (node := errors.failed_node(error, roots)) is not None:
            sequence, ops = internals.sequence_of(node), (lane := self._threads.lane_of(node)).ops
            calls = [call for call in calls if call.sequence <= sequence < call.end_sequence][-1:]
            calls = calls if lane is self._threads.caller else []  # another thread's numbers say nothing of the calls
            op_call = ops and ops.tape.owner(sequence)
            place = op_call.place("backward") if op_call else None
            details = [("autograd node", node.name())]
            details += [
                ("gradient", describing.form(str(m.dtype)[6:], m.shape))
                for m in internals.gradient_metadata_of(node)[:4]
            ]
        else:  # the last call that the backward pass was seen to reach
            calls = sorted((call for call in calls if call.backward_position >= 0), key=lambda c: c.backward_position)
        if place is None and calls:
            place = place_of(calls[-1], "backward")
        place = place or Place("/backward", None, "backward", *source.user_line(), "backward", 0)
        self.common.note_error(error, Alarm("error", place, f"{type(error).__name__} in", details))
