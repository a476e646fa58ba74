"""A model runs in the wrong mode: it trains on in eval mode, or its evaluation is random or changes its state."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tracer.adapters.torch import internals, owners, tensors
from tracer.adapters.torch.checks.effects import Effects
from tracer.adapters.torch.checks.evidence import tensors_of
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.model_state import parameters_in
from tracer.adapters.torch.models import Model
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Place, Violation
from tracer.core import source
from tracer.core.calls import Call
from tracer.core.nodes import Site
from tracer.protocol.alarms import short_line

UPDATES_IN_EVAL_MODE = 3
SAMPLING_CALLS = 4
"""So many calls in a row on one batch are Monte Carlo dropout, which is random on purpose."""
_SCORING_OPS = ("argmax", "argmin", "topk", "log_softmax", "gt", "ge", "round")


@dataclass
class _History:
    """What is known of one model, or of a part of one that the program calls by itself."""

    schedules: dict[tuple[bool, bool], Schedule] = field(default_factory=dict)
    """For its calls with and without gradients, in each mode."""
    dropouts: int = 0
    buffers: set[str] = field(default_factory=set)
    is_random: bool = False
    """These three are the effects of its training calls."""
    last_eval_call: tuple[Place, int, bool] | None = None
    """With the number of backward passes until then, and whether it built a graph."""
    validation: Place | None = None
    """A call in eval mode that trained nothing, if no call in train mode has come since."""
    validation_step: int = 0
    trains_in_eval_mode: bool = False
    """True if it began to without a validation, and so on purpose."""
    stuck: Violation | None = None
    stuck_updates: int = 0


@dataclass
class _Evaluation:
    """A call without gradients that had effects. What follows it tells whether those were meant."""

    violation: Violation
    is_in_train_mode: bool
    """That is right for a GAN's fakes or a teacher's targets. Then its results must be scored, and not trained on."""
    batch: weakref.ref[Tensor] | None
    results: weakref.WeakSet[Any]
    """The memory of its outputs, and of what was computed from them."""
    calls_on_batch: int = 1
    is_scored: bool = False


class Mode(SilentRule):
    """Watches the effects of a few calls in each mode. Dropout and running statistics are told by what they do."""

    kinds = ("mode",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._histories: weakref.WeakKeyDictionary[Model, dict[Site, _History]] = weakref.WeakKeyDictionary()
        self._backward_passes = 0
        self._watched: tuple[Call, Effects, list[Tensor]] | None = None
        self._evaluation: _Evaluation | None = None
        self._training_batch: weakref.ref[Tensor] | None = None

    @property
    def wants_all_ops(self) -> bool:  # type: ignore[override]
        return self._watched is not None or self._evaluation is not None

    def begin_step(self) -> None:
        self._watched = None

    def before_model(self, call: Call, inputs: list[Tensor]) -> Found:
        module = _module_of(call)
        if module is None or self.context.passes.running:
            return ()
        histories = self._histories.setdefault(call.model, {})
        history = histories.get(call.node.site) or histories.setdefault(call.node.site, _History())
        has_graph, is_in_train_mode = torch.is_grad_enabled(), _is_in_train_mode(module)
        self._follow_mode(history, call, is_in_train_mode, has_graph)
        evaluation = self._evaluation
        if evaluation and evaluation.batch and inputs and evaluation.batch() is inputs[0]:
            evaluation.calls_on_batch += 1
        if has_graph:
            self._training_batch = weakref.ref(inputs[0]) if inputs and type(inputs[0]) is Tensor else None
        elif is_in_train_mode and inputs and self._training_batch and self._training_batch() is inputs[0]:
            return ()  # a second look at the batch that was just trained on is no evaluation
        if has_graph and not is_in_train_mode and not history.validation:
            return ()
        key = has_graph, is_in_train_mode
        schedule = history.schedules.get(key) or history.schedules.setdefault(key, Schedule(first=range(2), later=16))
        if schedule.is_due():
            self._watched = call, Effects(module), inputs[:1]
        return ()

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        if self._watched and op_call:
            self._watched[1].after_op(op_call, operator, args, kwargs, result)
        if self._evaluation and op_call and self._evaluation.is_in_train_mode:
            self._follow_results(self._evaluation, op_call, operator, args, result)
        return ()

    def after_call(self, call: Call, result: object, outputs: list[Tensor], is_training: bool) -> Found:
        if call.parent or not self._watched or self._watched[0] is not call:
            return ()
        (_, effects, inputs), self._watched = self._watched, None
        module, history = _module_of(call), self._histories[call.model][call.node.site]
        if module is None:
            return ()
        if not torch.is_grad_enabled():
            self.note_checked()
        effects.finish(len(inputs[0]) if inputs and inputs[0].dim() else None)
        if is_training and _is_in_train_mode(module):
            history.dropouts, history.is_random = len(effects.dropouts), effects.is_random
            history.buffers.update(effects.changed_buffers)
        elif torch.is_grad_enabled():
            history.stuck = self._stuck(call, module, history, effects)
        elif self._evaluation is None:
            found = (
                self._in_train_mode(call, effects) if module.training else self._in_eval_mode(call, history, effects)
            )
            results = weakref.WeakSet(filter(_exists, map(tensors.storage_of, outputs if module.training else ())))
            batch = weakref.ref(inputs[0]) if inputs else None
            self._evaluation = found and _Evaluation(found, module.training, batch, results)
        return ()

    def before_backward(self, roots: Iterable[object]) -> Found:
        self._backward_passes += 1
        return self._end_evaluation()

    def end_step(self) -> Found:
        return self._end_evaluation() if self.context.core.features.is_closing else ()

    def before_update(self, optimizer: Optimizer) -> Found:
        for site, history in [entry for histories in self._histories.values() for entry in histories.items()]:
            if history.stuck:
                trained = {id(parameter) for parameter in parameters_in(optimizer) if parameter.grad is not None}
                history.stuck_updates += not trained.isdisjoint(site.parameter_ids)
                if history.stuck_updates >= UPDATES_IN_EVAL_MODE:
                    yield history.stuck

    def _follow_mode(self, history: _History, call: Call, is_in_train_mode: bool, has_graph: bool) -> None:
        if is_in_train_mode:
            history.last_eval_call = history.validation = history.stuck = None
            history.stuck_updates, history.trains_in_eval_mode = 0, False
            history.schedules.pop((True, False), None)
            return
        if history.last_eval_call and not (history.validation or history.trains_in_eval_mode):
            if history.last_eval_call[1] == self._backward_passes:
                history.validation, history.validation_step = history.last_eval_call[0], call.step.number - 1
            else:
                history.trains_in_eval_mode = history.last_eval_call[2]
        if not (history.validation or history.trains_in_eval_mode):
            history.last_eval_call = _place_of(call), self._backward_passes, has_graph

    def _stuck(self, call: Call, module: Module, history: _History, effects: Effects) -> Violation | None:
        lost = []
        if history.dropouts > len(effects.dropouts):
            lost.append(_counted(history.dropouts - len(effects.dropouts)))
        elif history.is_random and not effects.is_random:
            lost.append("random draws, such as dropout's")
        if buffers := sorted(history.buffers - set(effects.changed_buffers)):
            lost.append(f"updates of {_listed(buffers)}")
        if not (lost and history.validation) or any(part.training for part in module.modules() if part is not module):
            return None
        line = short_line(history.validation.file, history.validation.line)
        details = {
            "validation": f"{line}, step {history.validation_step}",
            "missing since": "; ".join(lost),
            "fix": "Call model.train() when the validation ends.",
        }
        return self.violation(
            f"{call.node.site.name} is still in eval mode as training goes on", _place_of(call), details
        )

    def _in_train_mode(self, call: Call, effects: Effects) -> Violation | None:
        details = {}
        if effects.dropouts:
            details["random"] = f"{_counted(len(effects.dropouts))}, first {effects.dropouts[0].place().node}"
        if effects.changed_buffers:
            details["changes"] = _listed(list(effects.changed_buffers))
        if not details:
            return None
        details["fix"] = "Call model.eval() before the evaluation, and model.train() after it."
        return self.violation(f"{call.node.site.name} is evaluated in train mode", _place_of(call), details)

    def _in_eval_mode(self, call: Call, history: _History, effects: Effects) -> Violation | None:
        """A part that the program has put in train mode by itself is meant to be so."""
        for op_call in effects.dropouts:
            owner = _module_of(op_call.parent) if op_call.parent else None
            is_part = op_call.parent is not None and op_call.parent.model is call.model
            if not (is_part and owner is not None and owner.training):
                details = {
                    "random": f"{_counted(len(effects.dropouts))}, although the model is in eval mode",
                    "fix": "Pass self.training, as in F.dropout(x, p, self.training), or use a registered module.",
                }
                return self.violation(f"evaluation is random in {op_call.place().node}", op_call.place(), details)
        for name, (owner, change) in effects.changed_buffers.items():
            member = call.model.members.get(id(owner))
            if member and name in history.buffers and not owner.training:
                details = {
                    "buffer": f"{name} has changed by up to {change:.3g} in one call in eval mode",
                    "fix": "Update it only if self.training.",
                }
                place = _place_of(call)._replace(node=member.site.name, module=member.site.module, op=member.site.op)
                return self.violation(f"evaluation changes the state of {member.site.name}", place, details)
        return None

    def _follow_results(
        self, evaluation: _Evaluation, op_call: OpCall, operator: Operator, args: Any, result: Any
    ) -> None:
        inputs = tensors_of(args)
        batch = evaluation.batch and evaluation.batch()  # the results may choose among its samples, by way of NumPy
        are_results = [tensor is batch or tensors.storage_of(tensor) in evaluation.results for tensor in inputs]
        if not any(are_results):
            return
        if op_call.builds_graph:  # the training uses them
            self._evaluation = None
            return
        is_error = operator.name == "sub" and not all(are_results) and inputs[0].shape == inputs[1].shape
        is_best_class = operator.name == "max" and len(args) > 1
        if operator.is_loss or operator.name in _SCORING_OPS or is_error or is_best_class:
            evaluation.is_scored = True
        evaluation.results.update(filter(_exists, map(tensors.storage_of, tensors_of(result))))

    def _end_evaluation(self) -> Found:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is None or evaluation.calls_on_batch >= SAMPLING_CALLS:
            return ()
        return [evaluation.violation] if evaluation.is_scored or not evaluation.is_in_train_mode else ()


def _module_of(call: Call) -> Module | None:
    """None for a module that its caller has just made, or keeps in a plain list."""
    member = call.model.members.get(call.owner)
    module = member.ref() if member else None
    return None if module is None else owners.unwrapped(module)


def _place_of(call: Call) -> Place:
    site = call.node.site
    return Place(site.name, site.module, site.op, *source.own_line(), "forward", 0)


def _listed(names: list[str]) -> str:
    return names[0] + f", and {len(names) - 1} more buffers" * (len(names) > 1)


def _exists(storage: object) -> bool:
    return storage is not None


def _counted(dropouts: int) -> str:
    return "one dropout" if dropouts == 1 else f"{dropouts} dropouts"


def _is_in_train_mode(module: Module) -> bool:
    """`model.training = True` sets the flag of the model alone."""
    children = internals.children_of(module).values()
    return module.training and (not children or any(child is None or child.training for child in children))
