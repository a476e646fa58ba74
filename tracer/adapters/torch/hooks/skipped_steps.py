"""Counts the steps that `every` or the budget passes over, with as little work as can be."""

from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from tracer.adapters.torch import internals, owners
from tracer.adapters.torch.hooks.switch import HookSwitch
from tracer.adapters.torch.metrics.evaluation import is_called_to_generate
from tracer.adapters.torch.models import Member, Models
from tracer.core.assembly import Core
from tracer.core.calls import Step


class SkippedSteps:
    """While the idle hook is in use, the hooks offer it each event first. A method returns True if that is enough.

    Most such steps are one training call of the same model, one backward pass of a CPU loss, and an update.
    """

    def __init__(self, core: Core, switch: HookSwitch, models: Models) -> None:
        self._core = core
        self._steps = core.steps
        self._switch = switch
        self._models = models
        self._last_called: Member | None = None
        self._plain_step: Step | None = None
        """The current step, from its backward pass on, if nothing in it was out of the ordinary."""

    def forget_step(self) -> None:
        self._plain_step = None

    def at_call(self, module: Module, frame: FrameType) -> bool:
        step, self._plain_step = self._plain_step, None
        graph = torch.is_grad_enabled()
        training = owners.is_training_call(module)
        is_alike = training and self._last_called is not None and module is self._last_called.ref()
        if step and is_alike and self._steps.pass_on(step):
            self._switch.remove_idle_hook()
            return True
        if owners.is_redirected(module):
            self._plain_step = step
            return True
        outer = _outer_module_call(frame)
        if outer or self._core.threads.current.running_call:
            self._switch.remove_idle_hook_during(outer or frame)
            return True
        self._switch.note_thread()
        member = self._models.known(module, None)
        is_known = member and member.model.has_parameters and (member.model.has_trained or not training)
        if not (member and is_known) or self._core.features.wants_first_calls:
            return False
        self._steps.begin_if_due(member.site, training)
        if not self._switch.is_idle:  # that step is recorded
            return False
        step = self._steps.at_model_call(
            member.site, training=training, graph=graph, can_repeat=not member.has_parameters
        )
        if not training and is_called_to_generate(frame):
            step.note_generation()
        self._last_called = member
        if training or internals.children_of(module):
            self._switch.remove_idle_hook_during(frame)
        return True

    def before_backward(self, roots: Any) -> bool:
        step = self._steps.current
        if step is None or step.has_backward:
            return False
        if not (step.is_sure_to_train and len(roots) == 1 and self._core.features.tracing):
            return False
        loss = roots[0]
        if type(loss) is not torch.Tensor or not loss.is_cpu or loss.ndim:
            return False
        try:
            number: Any = loss.tolist()  # `item` would go through the dispatcher, and any mode of the program's
        except RuntimeError:  # it has no plain memory
            return False
        step.add_loss(number.real)
        step.note_backward()
        self._plain_step = step if step.began_training and step.follows_training else None
        return True

    def after_backward(self) -> None:
        self._steps.after_quiet_backward()
        self._switch.install_idle_hook()

    def after_update(self, optimizer: int) -> bool:
        step = self._plain_step
        if not (step and step is self._steps.current and self._core.features.tracing):
            return False
        self._steps.count_update(step, optimizer)
        return True


def _outer_module_call(frame: FrameType) -> FrameType | None:
    outer = frame.f_back and frame.f_back.f_back  # past this module's own call
    while outer and outer.f_code is not internals.FAILED_CALL_CODE:
        outer = None if outer.f_code.co_qualname == internals.LIGHTNING_REDIRECTION else outer.f_back
    return outer
