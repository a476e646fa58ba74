"""The protocol that each rule of checked mode follows."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from tracer.adapters.torch.checks.tracking import Tracker
from tracer.adapters.torch.model_state import ModelState
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.passes import BackwardPasses
from tracer.checks import Checks
from tracer.checks.alarms import Violation
from tracer.core.assembly import Core
from tracer.core.calls import Call

Found = Iterable[Violation]


@dataclass(frozen=True)
class RuleContext:
    """What a rule may consult."""

    core: Core
    common: Checks
    state: ModelState
    tracker: Tracker
    passes: BackwardPasses
    """While one is `running`, ops and calls are those of a compiled region that is run again to be checked."""


class Rule:
    """A rule overrides the events that it wants, and returns or yields what it has found.

    The checker calls only those methods, under the guard, and hands each violation to `Alarms`. So a rule neither
    prints, stores nor raises, and need not care whether it has said the same before.
    """

    wants_all_ops = True
    wanted_ops: Container[str] = ()
    """While `wants_all_ops` is false, the names of the only ops that `after_op` is called for."""

    def __init__(self, context: RuleContext) -> None:
        self.context = context

    def begin_step(self) -> None:
        """Forgets the last step. It is called even while checked mode is off."""

    def after_fetch(self, iterator: object, batch: object) -> Found:
        """After a DataLoader's iterator has given a batch."""
        return ()

    def before_model(self, call: Call, inputs: list[Tensor]) -> Found:
        """At the outermost call of a module that has parameters."""
        return ()

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        """After each op of a forward pass. There is no `op_call` for the `detach` by which autograd saves tensors."""
        return ()

    def after_call(self, call: Call, result: object, outputs: list[Tensor], is_training: bool) -> Found:
        """After each call of a module. `outputs` are the tensors in `result`."""
        return ()

    def after_scaling(self, loss: object) -> Found:
        """After `GradScaler.scale`, with the loss as it was before."""
        return ()

    def before_backward(self, roots: Iterable[object]) -> Found:
        return ()

    def after_backward(self) -> Found:
        return ()

    def before_update(self, optimizer: Optimizer) -> Found:
        """When the gradients are complete. With a closure, that is inside the optimizer's `step`."""
        return ()

    def after_update(self, optimizer: Optimizer) -> Found:
        return ()

    def after_scaler_step(self, scaler: GradScaler, optimizer: Optimizer) -> Found:
        """After `GradScaler.step`, whether or not it has called the optimizer."""
        return ()

    def end_step(self) -> Found:
        return ()
