"""What op tracing, checked mode and the metrics do where a call, a backward pass or an update begins and ends."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from tracer.adapters.torch import owners
from tracer.adapters.torch.checks.checker import Checker
from tracer.adapters.torch.checks.rule import Rule
from tracer.adapters.torch.internals import GraphNode
from tracer.adapters.torch.metrics.events import Metrics
from tracer.adapters.torch.models import Member
from tracer.adapters.torch.ops.follower import FEATURE, OpFollower
from tracer.checks import place_of_failure, wants_note
from tracer.core.assembly import PLACES, Core
from tracer.core.calls import Call, Step
from tracer.core.settings import STATISTICS

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Boundaries:
    """The hooks call it. It keeps the dispatch mode on the right threads, and gives the checker and the
    metrics their events."""

    def __init__(self, core: Core, follower: OpFollower, checker: Checker, metrics: Metrics) -> None:
        self._metrics = metrics
        self._core = core
        self._features = core.features
        self._follower = follower
        self._checker = checker

    def before_outermost(self, member: Member, args: object, frame: FrameType) -> None:
        """Comes before the call has its step."""
        self._follower.set_updating(False)  # an update that raised did not report its end
        self._metrics.before_outermost(member, args, frame)
        if self._features.checking and member.model.has_parameters:
            module = member.ref()
            training = module is not None and owners.is_training_call(module)
            begins_step = self._core.steps.would_begin(member.site, training)
            self._checker.common.guarded(self._checker.common.before_model, self._inputs(args, frame), begins_step)

    def before_model(self, step: Step, member: Member, is_training: bool, args: object, frame: FrameType) -> bool:
        """Comes when an outermost call with parameters has its step. Returns whether that step's plan has changed."""
        if not self._metrics.before_model(step, member, is_training, args, frame):
            return False
        self._core.sampler.count_costs(step)
        self._follower.apply()
        return True

    def entered_outermost(self, call: Call, args: object, frame: FrameType) -> None:
        self._follower.mode.enter_thread()
        if self._features.checking and call.model.has_parameters:
            self._checker.run(Rule.before_model, call, self._inputs(args, frame))

    def after_call(self, call: Call, module: Module, result: object) -> None:
        self._checker.after_call(call, result, owners.is_training_call(module))

    def after_outermost(self, call: Call, result: object) -> None:
        self._metrics.after_outermost(call, result)
        self._follower.hook_last_outputs(self._core.threads.current)
        self._follower.mode.after_outermost()

    def call_failed(self, call: Call, args: object, frame: FrameType) -> None:
        error = sys.exception()
        if error:
            self._core.faults.call(PLACES, self._core.stacks.note_failure, error, call.node.index)
        if error and wants_note(error):
            note, inputs = self._checker.common.note_error_of_call, (args, frame.f_locals.get("kwargs"))
            self._core.faults.call("error notes", note, error, place_of_failure(call, error, frame), inputs)

    def after_loss(self, step: Step, roots: tuple[Tensor, ...], is_final: bool) -> None:
        """The last thing before a backward pass. The step has been given its loss by now."""
        self._metrics.before_backward(step, roots, is_final)

    def before_backward(self, roots: tuple[Tensor, ...], is_final: bool) -> None:
        self._follower.set_updating(False)
        self._follower.hook_last_outputs(self._core.threads.current)
        self._follower.mode.enter_thread()
        if is_final:
            self._checker.run(Rule.before_backward, roots)

    def after_backward(self, is_final: bool) -> None:
        self._follower.mode.after_outermost()
        if is_final:
            self._checker.run(Rule.after_backward)

    def backward_failed(self, error: Exception, roots: list[GraphNode]) -> None:
        if self._features.tracing and wants_note(error):
            self._checker.errors.note_backward(error, roots)

    def scaled(self, loss: object) -> None:
        self._checker.run(Rule.after_scaling, loss)

    def scaler_stepped(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        if scaler.is_enabled():
            self._checker.run(Rule.after_scaler_step, scaler, optimizer)

    def before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """With a closure, the gradients come only inside the update. Returns arguments that wrap it."""
        # The closure may begin a step that is recorded, though this one is not.
        features = self._features
        is_wanted = features.level >= STATISTICS or features.wants_first_calls or features.settings.nodes == "op"
        if not (features.tracing and (is_wanted or self._follower.mode.handler)):
            return None
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._wrap_closure(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._wrap_closure(optimizer, args[1]), *args[2:]), kwargs
        self._begin_update(optimizer)
        return None

    def expect_update(self) -> None:
        self._metrics.expect_update()

    def note_update(self, step: Step, optimizer: Optimizer) -> None:
        """Comes after each update, also in a step that is passed over."""
        self._metrics.after_update(step, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._follower.set_updating(False)
        self._follower.mode.after_outermost()
        self._checker.run(Rule.after_update, optimizer)

    def _wrap_closure(self, optimizer: Optimizer, closure: Callable[..., object]) -> Callable[..., object]:
        def checked_closure(*args: object, **kwargs: object) -> object:
            self._core.faults.call(FEATURE, self._follower.set_updating, False)
            loss = closure(*args, **kwargs)
            self._core.faults.call(FEATURE, self._begin_update, optimizer)
            self._core.deferred.raise_now()
            return loss

        return checked_closure

    def _begin_update(self, optimizer: Optimizer) -> None:
        thread = self._core.threads.current
        paused_ns = thread.program_ns()
        self._metrics.before_update(optimizer)
        self._checker.run(Rule.before_update, optimizer)
        thread.resume(paused_ns)
        if self._follower.mode.handler and not self._core.deferred.error:
            self._follower.set_updating(True)
            self._follower.mode.enter_thread()

    def _inputs(self, args: object, frame: FrameType) -> list[Tensor]:
        return self._checker.tensors_in((args, frame.f_locals.get("kwargs")))
