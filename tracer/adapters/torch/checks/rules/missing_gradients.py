"""Parameters do not move, because no backward pass reaches any parameter of their optimizer."""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.silent import SilentRule
from tracer.adapters.torch.model_state import parameters_in
from tracer.core.calls import Call
from tracer.core.nodes import Site

EMPTY_UPDATES = 10


class MissingGradients(SilentRule):
    """Follows each optimizer until one of its parameters first has a gradient, which is usually at once."""

    kinds = ("stalled",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._empty_updates: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """The optimizers that have had no gradient so far, and how often they have updated after a training call."""
        self._called: set[Site] = set()
        """The modules that have had a training call since the last update of their optimizer."""
        self._has_seen_backward = False

    def after_call(self, call: Call, result: object, outputs: list[Tensor], is_training: bool) -> Found:
        if self._empty_updates and is_training:
            self._called.add(call.node.site)
        return ()

    def after_backward(self) -> Found:
        self._has_seen_backward = True
        for optimizer in filter(_has_gradient, list(self._empty_updates)):
            del self._empty_updates[optimizer]
        return ()

    def before_update(self, optimizer: Optimizer) -> Found:
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._empty_updates[optimizer] = 0
        if optimizer not in self._empty_updates:
            return
        if _has_gradient(optimizer):
            del self._empty_updates[optimizer]
            return
        called = self._take_called(optimizer)
        self._empty_updates[optimizer] += bool(called)
        if self._empty_updates[optimizer] < EMPTY_UPDATES:
            return
        del self._empty_updates[optimizer]
        if self._has_seen_backward:
            cause = "no backward pass reaches them"
            fix = "Look for a detach(), .data or .item() between this model's output and its loss."
        else:
            cause, fix = "backward() is never called", "Call loss.backward() before optimizer.step()."
        details = {
            "parameters": self.listed(called),
            "gradient": f"None for all parameters of this {type(optimizer).__name__}, in {EMPTY_UPDATES} updates",
            "fix": fix,
        }
        place = self.place_in_loop("step", "update", called)
        yield self.violation(f"parameters do not move, because {cause}", place, details)

    def _take_called(self, optimizer: Optimizer) -> list[Tensor]:
        """The trainable parameters of the optimizer's modules that were called. A module that is not in use yet, such
        as a discriminator that joins in later, is not at fault, even if the model around it runs."""
        own = {id(parameter): parameter for parameter in parameters_in(optimizer)}
        sites = {site for site in self._called if all(key in own for key in site.parameter_ids)}
        self._called -= sites
        called = {key for site in sites for key in site.parameter_ids}
        return [parameter for key, parameter in own.items() if key in called and parameter.requires_grad]


def _has_gradient(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_in(optimizer))
