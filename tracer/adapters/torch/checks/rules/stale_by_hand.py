"""An update that is written by hand, without an optimizer, applies gradient that nothing has cleared."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.samples import leaves_of, norm_of, sample_of
from tracer.adapters.torch.checks.silent import Schedule, SilentRule

_MOST_LEAVES = 64
_LEAST_COSINE = 0.5


class _Leaf(NamedTuple):
    value: Tensor
    gradient: Tensor


class StaleByHand(SilentRule):
    """Compares the leaves of two backward passes in a row. One that has moved against its gradient has been updated, so
    that gradient must be gone. It rests for good once an optimizer has made an update."""

    kinds = ("stale_gradient",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._schedule = Schedule(first=range(4), later=8)
        self._has_optimizer = False
        self._leaves: list[Tensor] = []
        self._samples: dict[int, _Leaf] = {}

    def before_backward(self, roots: Iterable[object]) -> Found:
        earlier, self._samples = self._samples, {}
        is_due = not self._has_optimizer and self._schedule.is_due()
        leaves = leaves_of(roots)[:_MOST_LEAVES] if is_due or earlier else []
        self._leaves = leaves if is_due else []
        stale = [leaf for leaf in leaves if id(leaf) in earlier and _was_applied_and_kept(leaf, earlier[id(leaf)])]
        if earlier:
            self.note_checked()
        if stale:
            details = {
                "parameters": self.listed(stale),
                "evidence": "the parameters were updated with their gradients, and .grad still holds those gradients",
                "fix": "Set each .grad to None or to 0 after the update.",
            }
            headline = (
                "backward() adds to gradient that a manual update has already applied, because nothing cleared it"
            )
            yield self.violation(headline, self.place_in_loop("backward", "backward", stale), details)

    def after_backward(self) -> Found:
        leaves, self._leaves = self._leaves, []
        for leaf in leaves:
            value, gradient = sample_of(leaf), sample_of(leaf.grad)
            if value is not None and gradient is not None and value.shape == gradient.shape and not value.is_complex():
                self._samples[id(leaf)] = _Leaf(value, gradient)
        return ()

    def after_update(self, optimizer: Optimizer) -> Found:
        self._has_optimizer, self._samples = True, {}
        return ()


def _was_applied_and_kept(leaf: Tensor, earlier: _Leaf) -> bool:
    value, gradient = sample_of(leaf), sample_of(leaf.grad)
    if (
        value is None
        or gradient is None
        or (gradient.shape, gradient.device) != (earlier.value.shape, earlier.value.device)
    ):
        return False
    with internals.unseen():
        step = earlier.value.float() - value.float()
        agreement = float((step * gradient).sum())
        return gradient.equal(earlier.gradient) and agreement > _LEAST_COSINE * norm_of([step]) * norm_of([gradient])
