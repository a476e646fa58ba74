"""Parameters get gradients and do not move. There is one rule for each cause, and they share the kind `stalled`."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.samples import memory_of, norm_of, parameters_in, rate_of, sample_of, written_memory
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Place
from tracer.core import heap

ZEROED_UPDATES = 3
"""So many in a row, since a program may drop one bad batch by zeroing its gradients."""
COLLAPSED_RATE = 5e-4
"""Of the highest rate so far. Three decays by a factor of 10 stay above it."""
COLLAPSED_UPDATES = 15
UNMOVED_SHARE = 0.75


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
        self.note_checked()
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
        is_collapsed = rate < COLLAPSED_RATE * known.highest or (known.highest == 0 and len(self._rates) == 1)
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


class _Sample(NamedTuple):
    value: Tensor
    gradient: Tensor


@dataclass
class _Looks:
    """What one optimizer's last look has found."""

    schedule: Schedule = field(default_factory=lambda: Schedule(first=[0], later=10))
    samples: dict[int, _Sample] = field(default_factory=dict)
    update: int = 0
    rates: list[float | None] = field(default_factory=list)
    has_moved: bool = False


class UnmovedParameters(SilentRule):
    """Compares samples of the parameters with those of an earlier update. Those that have not changed are in no
    optimizer, or their updates are too small for their type."""

    kinds = ("stalled",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._looks: weakref.WeakKeyDictionary[Optimizer, _Looks] = weakref.WeakKeyDictionary()
        self._is_looked_at = False
        """True from an update's first evaluation of its closure, of which there may be many."""

    def before_update(self, optimizer: Optimizer) -> Found:
        was_looked_at, self._is_looked_at = self._is_looked_at, True
        looks = self._looks.get(optimizer) or self._looks.setdefault(optimizer, _Looks())
        if was_looked_at or not looks.schedule.is_due():
            return
        held = {id(parameter) for known in self._looks for parameter in parameters_in(known)}
        own = [] if looks.has_moved else parameters_in(optimizer)
        others = [parameter for parameter in self.context.state.training_parameters() if id(parameter) not in held]
        before, looks.samples = looks.samples, _samples_of(own + others)
        update, looks.update = looks.update, looks.schedule.count - 1
        rates, looks.rates = looks.rates, [rate_of(group) for group in optimizer.param_groups]
        pairs = {key: (before[key], now) for key, now in looks.samples.items() if key in before}
        since = f"in the last {looks.update - update} updates"
        yield from self._in_no_optimizer(
            [parameter for parameter in others if _is_left(pairs.get(id(parameter)))], since
        )
        shares = {parameter: _unmoved_share(*pairs[id(parameter)]) for parameter in own if id(parameter) in pairs}
        sizes = {parameter: parameter.numel() for parameter, share in shares.items() if share is not None}
        if not sizes:
            return
        unmoved = sum((shares[parameter] or 0.0) * size for parameter, size in sizes.items()) / sum(sizes.values())
        looks.has_moved = unmoved < UNMOVED_SHARE
        is_warming_up = any((now or 0) > (then or 0) for then, now in zip(rates, looks.rates, strict=False))
        if not (looks.has_moved or is_warming_up) and all(looks.rates):
            yield from self._lost_in_rounding(list(sizes), f"{unmoved:.0%} have not changed {since}", looks.rates[0])

    def after_update(self, optimizer: Optimizer) -> Found:
        self._is_looked_at = False
        return ()

    def _in_no_optimizer(self, unmoved: list[Tensor], since: str) -> Found:
        optimizers = heap.instances(Optimizer) if unmoved else []  # one may not have made an update yet
        groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
        held = {id(parameter) for group in groups for parameter in group["params"]}
        strays = [parameter for parameter in unmoved if id(parameter) not in held]
        if strays:
            details = {
                "parameters": self.listed(strays),
                "elements": f"{sum(map(Tensor.numel, strays)):,} get gradients, and have not changed {since}",
                "fix": "Make the optimizer once the model is complete. To freeze them, call requires_grad_(False).",
            }
            headline = "parameters do not move, because they are in no optimizer"
            yield self.violation(headline, self.place_in_loop("step", "update", strays), details)

    def _lost_in_rounding(self, parameters: list[Tensor], evidence: str, rate: float | None) -> Found:
        dtype = str(max(parameters, key=Tensor.numel).dtype).removeprefix("torch.")
        details = {
            "elements": f"of those that get gradients, {evidence}",
            "rate": f"{rate:.3g}",
            "fix": "Raise the rate; or keep the parameters in float32, and use autocast for a half type.",
        }
        headline = f"parameters do not move, because their updates are lost in the rounding of {dtype}"
        yield self.violation(headline, self.place_in_loop("step", "update", parameters), details)


def _samples_of(parameters: list[Tensor]) -> dict[int, _Sample]:
    found = ((id(parameter), sample_of(parameter), sample_of(parameter.grad)) for parameter in parameters)
    return {
        key: _Sample(value, gradient)
        for key, value, gradient in found
        if value is not None and gradient is not None and value.shape == gradient.shape
    }


def _unmoved_share(before: _Sample, now: _Sample) -> float | None:
    """Of the elements that had a gradient both times; None if there are none."""
    if before.value.shape != now.value.shape or before.value.device != now.value.device:
        return None
    with internals.unseen():
        has_gradient = (before.gradient.abs() > 0) & (now.gradient.abs() > 0)
        count = int(has_gradient.sum())
        return int((has_gradient & (before.value == now.value)).sum()) / count if count else None


def _is_left(pair: tuple[_Sample, _Sample] | None) -> bool:
    """True if a parameter is as it was, although new gradients have come."""
    if pair is None or _unmoved_share(*pair) != 1:
        return False
    with internals.unseen():
        return not pair[0].gradient.equal(pair[1].gradient)
