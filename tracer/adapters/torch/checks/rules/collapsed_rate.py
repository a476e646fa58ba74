"""Parameters do not move, because the learning rate is next to 0."""

import weakref
from dataclasses import dataclass

from torch.optim import Optimizer

from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.samples import rate_of
from tracer.adapters.torch.checks.silent import SilentRule
from tracer.adapters.torch.model_state import parameters_in

COLLAPSED_RATE = 5e-4
"""Of the highest rate so far. Three decays by a factor of 10 stay above it."""
USUAL_RATE = 1e-5
"""A rate above this still trains, however high a range test has gone before it."""
COLLAPSED_UPDATES = 15


@dataclass
class _Rates:
    """One optimizer's highest rate in each update."""

    updates: int = 0
    highest: float = 0.0
    collapsed_updates: int = 0


class CollapsedRate(SilentRule):
    """The end of a run is not known. So the alarm comes once the rate has been next to 0 for a third of it."""

    kinds = ("stalled",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._rates: weakref.WeakKeyDictionary[Optimizer, _Rates] = weakref.WeakKeyDictionary()

    def after_update(self, optimizer: Optimizer) -> Found:
        found = [rate_of(group) for group in optimizer.param_groups]
        if None in found:
            return
        rate, known = max(filter(None, found), default=0.0), self._rates.setdefault(optimizer, _Rates())
        known.updates += 1
        known.highest = max(known.highest, rate)
        # One of several optimizers may be held at 0 until its part of the model is to be trained.
        is_unused = known.highest == 0 and len(self._rates) == 1
        is_collapsed = is_unused or rate < min(COLLAPSED_RATE * known.highest, USUAL_RATE)
        known.collapsed_updates = known.collapsed_updates + 1 if is_collapsed else 0
        if known.collapsed_updates < max(COLLAPSED_UPDATES, known.updates / 3):
            return
        if known.highest:
            headline = "parameters hardly move, because the learning rate has collapsed"
            evidence = f"{rate:.3g}; under {COLLAPSED_RATE:g} of its peak of {known.highest:.3g}"
            fix = "See whether the scheduler is stepped for each batch but counts epochs, or its length is too short."
        else:
            headline, evidence = "parameters do not move, because the learning rate has never left 0", "0"
            fix = "See whether the scheduler of the warm-up is stepped after each update."
        details = {"rate": f"{evidence} for the last {known.collapsed_updates} of {known.updates} updates", "fix": fix}
        yield self.violation(headline, self.place_in_loop("step", "update", parameters_in(optimizer)), details)
