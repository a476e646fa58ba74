"""What op tracing and checked mode do where a call, a backward pass or an update begins and ends."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from tracer.adapters.torch.checks import TorchChecks
from tracer.adapters.torch.models import Member
from tracer.adapters.torch.ops.follower import PROBE, OpFollower
from tracer.checks import place_of, wants_note
from tracer.core.calls import Call
from tracer.core.recorder import Recorder


class Boundaries:
    def __init__(self, recorder: Recorder, follower: OpFollower, checks: TorchChecks) -> None:
        self._recorder = recorder
        self._follower = follower
        self._checks = checks
        self.alarms = checks.alarms
        self._scaled_a_finite_loss = False

    def before_outermost(self, member: Member, args: Any, frame: FrameType) -> None:
        """Comes before the call has its step."""
        self._set_updating(False)  # an update that raised did not report its end
        if self._recorder.checking and member.model.has_parameters:
            training = getattr(member.ref(), "training", False) and torch.is_grad_enabled()
            begins_step = self._recorder.steps.would_begin(member.site, training)
            self._check(self._checks.common.before_model, self._inputs(args, frame), begins_step)

    def entered_outermost(self, call: Call, args: Any, frame: FrameType) -> None:
        self._follower.mode.enter_thread()
        if self._recorder.checking and call.scope.has_parameters:
            self._check(self._checks.before_model, call, self._inputs(args, frame))

    def after_call(self, call: Call, module: Module, result: Any) -> None:
        self._check(self._checks.after_call, call, result, module.training and torch.is_grad_enabled())

    def after_outermost(self) -> None:
        self._follower.hook_last_outputs(self._recorder.lanes.lane)
        self._follower.mode.after_outermost()

    def call_failed(self, call: Call, args: Any, frame: FrameType) -> None:
        if wants_note(error := sys.exception()):
            note, inputs = self._checks.common.note_error_of_call, (args, frame.f_locals.get("kwargs"))
            self._recorder.guarded("error notes", note, error, place_of(call, frame=frame), inputs)

    def before_backward(self, roots: Any, final: bool) -> None:
        self._set_updating(False)
        self._follower.hook_last_outputs(self._recorder.lanes.lane)
        self._follower.mode.enter_thread()
        if final and not self._scaled_a_finite_loss:
            self._check(self._checks.sinks.loss, roots)
        self._scaled_a_finite_loss &= not final

    def after_backward(self, final: bool) -> None:
        self._follower.mode.after_outermost()
        if final and self._checks.padding.flows:
            self._check(self._checks.padding.after_backward)

    def backward_failed(self, error: Exception, roots: list[Any]) -> None:
        if self._recorder.tracing and wants_note(error):
            self._recorder.guarded("error notes", self._checks.note_backward_error, error, roots)

    def scaled(self, loss: Any) -> None:
        """Scaling may overflow a good loss, which is the scaler's own business."""
        if self._recorder.checking:
            self._scaled_a_finite_loss = isinstance(loss, torch.Tensor) and self._checks.flags.worst_of([loss]) == [0]

    def scaler_stepped(self, scaler: Any, optimizer: Any) -> None:
        if self._recorder.checking and scaler.is_enabled():
            self._check(self._checks.sinks.scaled_update, scaler, optimizer)

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """With a closure, the gradients come only inside the update. Returns arguments that wrap it."""
        # The closure may begin a step whose ops are wanted, though this one's are not.
        if not (self._follower.mode.handler or (self._recorder.is_resting and self._recorder.settings.nodes == "op")):
            return None
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": self._wrap_closure(optimizer, closure)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._wrap_closure(optimizer, args[1]), *args[2:]), kwargs
        self._begin_update(optimizer)
        return None

    def after_update(self, optimizer: Any) -> None:
        self._set_updating(False)
        self._follower.mode.after_outermost()
        self._check(self._checks.sinks.state, optimizer)

    def _wrap_closure(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            self._recorder.guarded(PROBE, self._set_updating, False)
            loss = closure(*args, **kwargs)
            self._recorder.guarded(PROBE, self._begin_update, optimizer)
            self.alarms.raise_pending()
            return loss

        return checked_closure

    def _begin_update(self, optimizer: Any) -> None:
        self._check(self._checks.sinks.gradients, optimizer)
        if not self.alarms.pending:
            self._set_updating(True)
            self._follower.mode.enter_thread()

    def _set_updating(self, is_updating: bool) -> None:
        lane = self._recorder.lanes.lane
        if is_updating or lane.ops:
            self._follower.op_lane(lane).is_updating = is_updating

    def _inputs(self, args: Any, frame: FrameType) -> list[torch.Tensor]:
        return self._checks.tensors_in((args, frame.f_locals.get("kwargs")))

    def _check(self, check: Callable[..., None], *args: Any) -> None:
        if self._recorder.checking:
            try:
                check(*args)
            except Exception as error:
                self._recorder.fault("checked mode", error)
