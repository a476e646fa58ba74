"""An update applies gradient that does not belong to it: an earlier update's, or that of another optimizer's loss."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.samples import norm_of, sample_of
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.model_state import parameters_in
from tracer.checks.alarms import Place, Violation
from tracer.protocol.alarms import short_line

_WITNESSES = 8
Loss = tuple[Place, frozenset[int]]
"""One of the program's losses, known by the line of its `backward` and by the optimizers that it reaches."""


@dataclass
class _Gradients:
    """Where one optimizer's gradients came from. Each key or member is the `id` of a parameter."""

    versions: dict[int, object] = field(default_factory=dict)
    """As we last saw them. A gradient that the program has written to since then counts as cleared."""
    applied: set[int] = field(default_factory=set)
    reached_by: dict[Loss, set[int]] = field(default_factory=dict)
    leftovers: dict[int, Tensor] = field(default_factory=dict)
    """For a few suspects, the least size that they had before a backward pass. `.data.zero_()` counts no version."""
    schedule: Schedule = field(default_factory=lambda: Schedule(first=range(4), later=8))


class StaleGradient(SilentRule):
    """Follows the versions of the gradients from pass to pass, and reads values only to confirm a suspicion."""

    kinds = ("stale_gradient",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._gradients: weakref.WeakKeyDictionary[Optimizer, _Gradients] = weakref.WeakKeyDictionary()
        self._trained_by: dict[Loss, set[int]] = defaultdict(set)
        """The optimizers that have made an update right after each loss."""
        self._last_loss: Loss | None = None

    def before_backward(self, roots: Iterable[object]) -> Found:
        for optimizer, known in list(self._gradients.items()):
            versions = _versions(optimizer)
            kept = {key for key, version in versions.items() if version == known.versions.get(key)}
            known.versions = versions
            known.applied &= kept
            known.reached_by = {loss: keys & kept for loss, keys in known.reached_by.items() if keys & kept}
            suspects = known.applied.union(*self._foreign(optimizer, known).values())
            known.leftovers = _leftovers(optimizer, suspects, known.leftovers) if suspects else {}
        return ()

    def after_backward(self) -> Found:
        reached = {}
        for optimizer, known in list(self._gradients.items()):
            before, known.versions = known.versions, _versions(optimizer)
            keys = {key for key, version in known.versions.items() if version != before.get(key)}
            if keys:
                reached[id(optimizer)] = known, keys
        self._last_loss = loss = self.place_in_loop("backward", "backward"), frozenset(reached)
        for known, keys in reached.values():
            known.reached_by.setdefault(loss, set()).update(keys)
        return ()

    def before_update(self, optimizer: Optimizer) -> Found:
        known = self._gradients.get(optimizer)
        if self._last_loss is None:
            return
        self._trained_by[self._last_loss].add(id(optimizer))
        if known is None:
            return
        self.note_checked()
        foreign = self._foreign(optimizer, known)
        suspects = known.applied.union(*foreign.values())
        if suspects:  # a gradient that the program sets itself, as for master weights, replaces what was there
            untouched = {key for key, version in _versions(optimizer).items() if version == known.versions.get(key)}
            suspects &= untouched.union(*known.reached_by.values())
        if not (suspects and known.leftovers and known.schedule.is_due()):
            return
        stale = [parameter for parameter in parameters_in(optimizer) if id(parameter) in suspects]
        witnesses = [parameter for parameter in stale if id(parameter) in known.leftovers]
        leftover = norm_of(known.leftovers[id(parameter)] for parameter in witnesses)
        whole = norm_of(sample_of(parameter.grad) for parameter in witnesses)
        if leftover > 0 and whole > 0:
            other = None if known.applied else next(iter(foreign))[0]
            yield self._violation(optimizer, stale, leftover / whole, self._last_loss[0], other)

    def after_update(self, optimizer: Optimizer) -> Found:
        known = self._gradients.setdefault(optimizer, _Gradients())
        known.versions = _versions(optimizer)
        known.applied, known.reached_by, known.leftovers = set(known.versions), {}, {}
        return ()

    def _foreign(self, optimizer: Optimizer, known: _Gradients) -> dict[Loss, set[int]]:
        """What is in this optimizer's gradients from losses that only other optimizers train on."""
        trained_by = self._trained_by
        return {
            loss: keys
            for loss, keys in known.reached_by.items()
            if trained_by.get(loss) and id(optimizer) not in trained_by[loss]
        }

    def _violation(
        self, optimizer: Optimizer, stale: list[Tensor], share: float, backward: Place, other: Place | None
    ) -> Violation:
        name = type(optimizer).__name__
        details = {
            "parameters": self.listed(stale),
            "left over": f"{share:.0%} of the applied gradient's norm, in a sample of its elements",
        }
        if other:
            headline = f"{name} applies gradient that another optimizer's loss left on its parameters"
            details["left by"] = short_line(other.file, other.line)
        else:
            headline = f"{name} applies gradient that it has applied before, because nothing cleared it"
        details["fix"] = "Call this optimizer's zero_grad() before the first backward() that is meant for it."
        return self.violation(headline, self.placed_at(backward, stale), details)


def _versions(optimizer: Optimizer) -> dict[int, object]:
    gradients = ((id(parameter), parameter.grad) for parameter in parameters_in(optimizer))
    return {key: internals.write_count_of(gradient) for key, gradient in gradients if gradient is not None}


def _leftovers(optimizer: Optimizer, suspects: set[int], earlier: dict[int, Tensor]) -> dict[int, Tensor]:
    stale = [parameter for parameter in parameters_in(optimizer) if id(parameter) in suspects]
    chosen = [parameter for parameter in stale if id(parameter) in earlier] or stale[:: len(stale) // _WITNESSES + 1]
    leftovers = {}
    for parameter in chosen:
        sample = sample_of(parameter.grad)
        if sample is not None:
            with internals.unseen():
                size = torch.linalg.vector_norm(sample, dtype=torch.promote_types(sample.dtype, torch.float32))
                leftovers[id(parameter)] = torch.minimum(size, earlier.get(id(parameter), size))
    return leftovers
