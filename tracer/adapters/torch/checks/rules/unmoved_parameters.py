"""Parameters do not move, because they are in no optimizer, or their updates are lost in rounding."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.samples import rate_of, sample_of
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.model_state import parameters_in
from tracer.core import heap

UNMOVED_SHARE = 0.75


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
        self._has_just_looked = False

    def before_update(self, optimizer: Optimizer) -> Found:
        was_looked_at, self._is_looked_at = self._is_looked_at, True
        looks = self._looks.get(optimizer) or self._looks.setdefault(optimizer, _Looks())
        if was_looked_at or not looks.schedule.is_due():
            return
        held = {id(parameter) for known in self._looks for parameter in parameters_in(known)}
        own = [] if looks.has_moved else parameters_in(optimizer)
        others = [parameter for parameter in self.context.state.training_parameters() if id(parameter) not in held]
        names = self.context.state.names()
        trained = [id(parameter) for parameter in parameters_in(optimizer) if parameter.grad is not None]
        if trained and names.keys().isdisjoint(trained):  # it trains master weights, or an input, in the model's place
            others = []
        self._has_just_looked = True
        before, looks.samples = looks.samples, _samples_of(own + others)
        update, looks.update = looks.update, looks.schedule.count - 1
        rates, looks.rates = looks.rates, [rate_of(group) for group in optimizer.param_groups]
        pairs = {key: (before[key], now) for key, now in looks.samples.items() if key in before}
        if looks.update:
            self.note_checked()
        since = f"in the last {looks.update - update} updates"
        yield from self._in_no_optimizer(
            [parameter for parameter in others if _is_left(pairs.get(id(parameter)))], since
        )
        unmoved = _weighted_share(own, pairs)
        if unmoved is None:
            return
        looks.has_moved = unmoved < UNMOVED_SHARE
        is_warming_up = any((now or 0) > (then or 0) for then, now in zip(rates, looks.rates, strict=False))
        if not (looks.has_moved or is_warming_up) and all(looks.rates):
            yield from self._lost_in_rounding(
                [parameter for parameter in own if id(parameter) in pairs],
                f"{unmoved:.0%} have not changed {since}",
                looks.rates[0],
            )

    def after_update(self, optimizer: Optimizer) -> Found:
        """What the optimizer has moved is not lost in rounding, even if the program then masks or restores it."""
        has_looked, self._is_looked_at, self._has_just_looked = self._has_just_looked, False, False
        looks = self._looks.get(optimizer)
        if has_looked and looks and not looks.has_moved:
            own = parameters_in(optimizer)
            pairs = {key: (looks.samples[key], now) for key, now in _samples_of(own).items() if key in looks.samples}
            unmoved = _weighted_share(own, pairs)
            looks.has_moved = unmoved is not None and unmoved < UNMOVED_SHARE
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
            "fix": "Raise the learning rate; or keep the parameters in float32, and use autocast for a half type.",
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


def _weighted_share(parameters: list[Tensor], pairs: dict[int, tuple[_Sample, _Sample]]) -> float | None:
    """`_unmoved_share` of all their elements."""
    found = ((_unmoved_share(*pairs[id(tensor)]), tensor.numel()) for tensor in parameters if id(tensor) in pairs)
    shares = [(share, size) for share, size in found if share is not None]
    return sum(share * size for share, size in shares) / sum(size for _, size in shares) if shares else None


def _is_left(pair: tuple[_Sample, _Sample] | None) -> bool:
    """True if a parameter is as it was, although new gradients have come."""
    if pair is None or _unmoved_share(*pair) != 1:
        return False
    with internals.unseen():
        return not pair[0].gradient.equal(pair[1].gradient)
