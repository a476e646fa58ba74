"""Parameters do not move, because the gradients are gone before the update."""

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.samples import memory_of, norm_of, sample_of, written_memory
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.model_state import parameters_in
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Place

ZEROED_UPDATES = 3
"""So many in a row, since a program may drop one bad batch by zeroing its gradients."""


class ZeroedGradients(SilentRule):
    """Something between the backward pass and the update has set all gradients to 0, or to None."""

    kinds = ("stalled",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._schedule = Schedule(first=range(2), later=8)
        self._is_looking = True
        self._zeroed_updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._gradients: dict[int, Tensor | None] = {}
        """By the `id` of each parameter, a sample of its gradient after the last backward pass."""
        self._memory: set[int] = set()
        self._write: Place | None = None

    def after_backward(self) -> Found:
        self._gradients, self._memory, self._write = {}, set(), None
        for optimizer in self._zeroed_updates if self._is_looking else ():
            for parameter in parameters_in(optimizer):
                self._gradients[id(parameter)] = sample_of(parameter.grad)
                self._memory.add(memory_of(parameter.grad))
        self.wants_all_ops = bool(self._memory)
        return ()

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        is_to_gradient = not self._memory.isdisjoint(written_memory(operator, args, kwargs))
        if is_to_gradient and not operator.name.endswith("unscale"):
            self._write = self.place_in_loop(operator.name, "update")
        return ()

    def before_update(self, optimizer: Optimizer) -> Found:
        count = self._zeroed_updates.setdefault(optimizer, 0)
        parameters = parameters_in(optimizer) if self._gradients else []
        samples = [self._gradients.pop(id(parameter), None) for parameter in parameters]
        if not norm_of(samples) > 0:
            return
        gradients = [parameter.grad for parameter in parameters]
        is_zeroed = norm_of(map(sample_of, gradients)) == 0 and norm_of(gradients) == 0
        count = self._zeroed_updates[optimizer] = count + 1 if is_zeroed else 0
        if count < ZEROED_UPDATES:
            return
        self._zeroed_updates[optimizer] = 0
        if self._write and self._write.op != "zero":
            cause = "the clip has set all their gradients to 0"
            fix = "Check its limit. If the total norm overflows, as in float16, unscale first or take it in float32."
        else:
            cause = "their gradients are cleared between the backward pass and the update"
            fix = "Call zero_grad() before backward() or after step(), and not between them."
        evidence = (
            f"norm {norm_of(samples):.3g} in a sample after backward(), and 0 at the update, {count} times in a row"
        )
        place = self.placed_at(self._write or self.place_in_loop("step", "update"), parameters)
        yield self.violation(f"parameters do not move, because {cause}", place, {"gradient": evidence, "fix": fix})

    def after_update(self, optimizer: Optimizer) -> Found:
        self._is_looking = self._schedule.is_due() or any(self._zeroed_updates.values())
        if not any(sample is not None for sample in self._gradients.values()):
            self._gradients, self._memory, self.wants_all_ops = {}, set(), False
        return ()
