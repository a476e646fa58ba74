"""Hands the events of the training loop to the parts of this package, each under a guard of its own."""

from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals
from tracer.adapters.torch.metrics import batches, costs, evaluation, gradient_norms, memory
from tracer.adapters.torch.metrics.optimizers import Optimizers
from tracer.adapters.torch.metrics.updates import Updates
from tracer.adapters.torch.model_state import ModelState
from tracer.adapters.torch.models import Member
from tracer.adapters.torch.node_threads import graph_nodes
from tracer.adapters.torch.parts import Parts
from tracer.core.calls import Call, Step
from tracer.core.leaves import leaves

_EVALUATION, _RATES, _UPDATES = "the loss in evaluation", "learning rates", "updates"


class Metrics:
    """The hooks call it. While a CUDA graph is captured, it does nothing."""

    def __init__(self, parts: Parts) -> None:
        self._core = core = parts.core
        self._features = core.features
        self._guarded = core.faults.call
        self._state = ModelState(parts.models)
        self._batches = batches.Batches(core)
        self._evaluation = evaluation.Evaluation(parts)
        self._optimizers = Optimizers(core, self._state, parts.values)
        self._updates = Updates(parts)
        on_norm = core.faults.guard(batches.FEATURE, self._batches.take_norm)
        self.gradient_norms = gradient_norms.GradientNorms(core, parts.values, on_norm)
        self.costs = costs.Costs(parts, self._state)
        self._is_update_measured = self._is_memory_due = self._continues_generation = False

    def apply(self) -> None:
        if not self._features.costs:
            self.costs.forget()
        if not self._features.keeping_batches:
            self._batches.forget()

    def begin_step(self) -> None:
        self._batches.begin_step()

    def end_step(self, step: Step) -> None:
        self._guarded(_EVALUATION, self._evaluation.end_step, step)
        if step.plan.costs:
            self._guarded(costs.FEATURE, self._end_measured_step, step)

    def before_outermost(self, member: Member, args: Any, frame: FrameType) -> None:
        """Comes before the call has its step, while the step before it can still be told that it was generating."""
        self._continues_generation = False
        if member.model.has_parameters and not (torch.is_grad_enabled() or self._features.is_capturing):
            inputs = list(_inputs(args, frame).values())
            self._continues_generation = bool(self._guarded(_EVALUATION, self._evaluation.continues_last_call, inputs))
            if self._continues_generation and self._core.steps.current:
                self._core.steps.current.note_generation()

    def before_model(self, step: Step, member: Member, is_training: bool, args: Any, frame: FrameType) -> bool:
        """At the outermost call of a module with parameters. Returns whether the step's costs are to be measured."""
        features = self._features
        first = args[0] if args and type(args[0]) is Tensor else next(iter(_inputs(args, frame).values()), None)
        if first is not None and type(first) is Tensor and not first.is_nested:
            self._core.threads.place.note_batch(first.shape, is_training)
        if not is_training and (self._continues_generation or evaluation.is_called_to_generate(frame)):
            step.note_generation()
        if features.keeping_batches and (torch.is_grad_enabled() or self._core.steps.train_steps):
            self._guarded(batches.FEATURE, self._batches.before_model, step, _inputs(args, frame))
        if not features.costs:
            return False
        call = member.site, is_training, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        return bool(self._guarded(costs.FEATURE, self.costs.before_model, step, call, _inputs(args, frame).values()))

    def after_outermost(self, call: Call, result: object) -> None:
        if not self._features.is_capturing:
            self._guarded(_EVALUATION, self._evaluation.after_call, call, result)

    def before_backward(self, step: Step, roots: tuple[Tensor, ...], is_final: bool) -> None:
        features = self._features
        if features.is_capturing or not (features.costs or features.keeping_batches or self._evaluation.is_learning):
            return
        nodes = graph_nodes(roots)
        self._guarded(costs.FEATURE, self.costs.before_backward, nodes)
        if is_final:
            self._guarded(_EVALUATION, self._evaluation.before_backward, nodes)
        if is_final and features.keeping_batches:
            self._guarded(batches.FEATURE, self._batches.before_backward, step, nodes)

    def expect_update(self) -> None:
        self._is_update_measured = False

    def before_update(self, optimizer: Optimizer) -> None:
        """When the gradients are complete. L-BFGS calls its closure many times, and only the first counts."""
        if not (self._is_update_measured or self._features.is_capturing):
            self._is_update_measured = True
            self._guarded(gradient_norms.FEATURE, self.gradient_norms.before_update, optimizer)
            self._guarded(_UPDATES, self._updates.before_update, optimizer)

    def after_update(self, step: Step, optimizer: Optimizer) -> None:
        if self._features.is_capturing:
            return
        self._guarded(_RATES, self._optimizers.after_update, step, optimizer)
        suffix = self._guarded(_RATES, self._optimizers.suffix_of, optimizer) or ""
        self._guarded(gradient_norms.FEATURE, self.gradient_norms.after_update, optimizer, suffix)
        self._guarded(_UPDATES, self._updates.after_update, optimizer)
        if self._is_memory_due or step.plan.costs:
            self._is_memory_due = False
            self._guarded(costs.FEATURE, self._add_memory_at_update)

    def _end_measured_step(self, step: Step) -> None:
        self.costs.end_step(step)
        if not step.optimizers:
            self._is_memory_due = step.trained
            self._core.scalars.add("bytes/parameters", memory.size_bytes(self._state.parameters()), step.number)

    def _add_memory_at_update(self) -> None:
        parameters, scalars = self._state.parameters(), self._core.scalars
        scalars.add("bytes/parameters", memory.size_bytes(parameters))
        scalars.add("bytes/gradients", memory.size_bytes(tensor.grad for tensor in parameters if tensor.is_leaf))
        scalars.add("bytes/optimizer_state", memory.size_bytes(memory.state_of(self._optimizers.all())))


def _inputs(args: Any, frame: FrameType) -> dict[str, Tensor]:
    """The tensors of a module's call. Those that came by keyword, or in a dict, have that name."""
    is_eager = frame.f_code.co_filename == internals.FAILED_CALL_CODE.co_filename
    keywords = frame.f_locals.get("kwargs", {}) if is_eager else {}
    named = dict(keywords)
    for argument in args:
        named |= argument if isinstance(argument, Mapping) else {}
    found = {name[:200]: x for name, x in named.items() if isinstance(name, str) and isinstance(x, Tensor)}
    known = set(map(id, found.values()))
    others = (x for x in leaves((args, keywords), (Tensor,)) if id(x) not in known)
    return {f"batch {number}": tensor for number, tensor in enumerate(others)} | found
