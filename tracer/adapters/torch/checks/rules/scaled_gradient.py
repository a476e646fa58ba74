"""Gradients are clipped or applied while a loss scale is still on them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.samples import leaves_of, memory_of, norm_of, rate_of, sample_of, written_memory
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.model_state import parameters_in
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Place, Violation

LEAST_SCALE = 128
"""A smaller factor on a loss is taken for a weight."""
_RESCALERS = ("mul", "div", "clamp")
"""Their results may replace a gradient, as in `p.grad = p.grad / scale`."""
_RUINOUS_UPDATE = 0.3
"""Of the parameters' norm."""


@dataclass
class _ScaledPass:
    """A backward pass of a scaled loss, and what the program has done to its gradients since."""

    scale: float
    has_scaler: bool
    leaves: list[Tensor]
    norms: dict[int, float] = field(default_factory=dict)
    """By the `id` of each parameter, as are the next two."""
    writes_while_scaled: dict[int, Place] = field(default_factory=dict)
    unscaled: set[int] = field(default_factory=set)
    owners: dict[int, set[int]] = field(default_factory=dict)
    """The parameters whose gradients lie in each piece of memory. Under DDP that may be many."""


class ScaledGradient(SilentRule):
    """Finds the scale in the loss's graph, be it a GradScaler's or the program's own. It then compares the gradients'
    norm after the backward pass with their norm at the update."""

    kinds = ("scaled_gradient",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._schedule = Schedule(first=range(3), later=8)
        self._is_looking = True
        self._has_scaler = False
        self._pass: _ScaledPass | None = None
        self._before_update: list[tuple[Tensor, Tensor, Tensor]] = []
        """Each parameter, with samples of itself and of its gradient."""

    def begin_step(self) -> None:
        self.wants_all_ops = False

    def after_scaling(self, loss: object) -> Found:
        self._has_scaler = True
        return ()

    def before_backward(self, roots: Iterable[object]) -> Found:
        has_scaler, self._has_scaler, self._pass = self._has_scaler, False, None
        self.wants_all_ops = False
        root = next(iter(roots), None)
        node = tensors.graph_node_of(root) if self._is_looking and isinstance(root, Tensor) else None
        scale = max(internals.constant_factors(node), default=1.0)
        if scale >= LEAST_SCALE:
            self._pass = _ScaledPass(scale, has_scaler, leaves_of([root]))
        return ()

    def after_backward(self) -> Found:
        if self._pass:
            self.wants_all_ops = True
            leaves, self._pass.leaves = self._pass.leaves, []
            for leaf in (leaf for leaf in leaves if leaf.grad is not None):
                self._pass.norms[id(leaf)] = norm_of([leaf.grad])
                self._pass.owners.setdefault(memory_of(leaf.grad), set()).add(id(leaf))
        return ()

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        scaled = self._pass
        if scaled is None:
            return ()
        written = {key for memory in written_memory(operator, args, kwargs) for key in scaled.owners.get(memory, ())}
        if operator.name in _RESCALERS and not operator.written and isinstance(args[0], Tensor):
            written = scaled.owners[memory_of(result)] = scaled.owners.get(memory_of(args[0]), set())
        if written and _unscales(operator, args, scaled.scale):
            scaled.unscaled.update(written)
        elif written:
            place = self.place_in_loop(operator.name, "update")
            for key in written - scaled.unscaled:
                scaled.writes_while_scaled.setdefault(key, place)
        return ()

    def before_update(self, optimizer: Optimizer) -> Found:
        scaled = self._pass
        if scaled is None:
            return
        parameters = [parameter for parameter in parameters_in(optimizer) if id(parameter) in scaled.norms]
        keys = set(map(id, parameters))
        before, now = math.hypot(*(scaled.norms[key] for key in keys)), norm_of(p.grad for p in parameters)
        if not (0 < before < math.inf and 0 < now < math.inf):
            return
        self.note_checked()
        scale, is_unscaled = scaled.scale, bool(keys & scaled.unscaled)
        if getattr(optimizer, "grad_scale", None) is not None:  # a fused optimizer unscales by itself
            now, is_unscaled = now / scale, True
        write = next((place for key, place in scaled.writes_while_scaled.items() if key in keys), None)
        # Between what a right loop and a wrong one give lies a factor of `scale`. Its root is half way.
        kept, margin = now * scale / before, math.sqrt(scale)
        if is_unscaled:
            if write and kept < 1 / margin and now < 1 / margin:
                yield self._clipped(self.placed_at(write, parameters), scale, before / scale, now)
        elif scaled.has_scaler and (write or kept > margin):
            yield self._applied(optimizer, parameters, scale, f"norm {now:.3g}; the true one is {before / scale:.3g}")
        elif kept > margin and math.log2(scale).is_integer() and _highest_rate(optimizer) * scale >= 1:
            samples = ((parameter, sample_of(parameter), sample_of(parameter.grad)) for parameter in parameters)
            self._before_update = [
                (p, value, grad) for p, value, grad in samples if value is not None and grad is not None
            ]

    def after_update(self, optimizer: Optimizer) -> Found:
        """A scale of the program's own may be a weight. It does no harm under a low rate, or under Adam."""
        self._is_looking = self._schedule.is_due()
        samples, self._before_update = self._before_update, []
        if not (samples and self._pass):
            return
        parameters, values, gradients = zip(*samples, strict=True)
        with internals.unseen():
            moved = norm_of(value - sample_of(parameter) for parameter, value, _ in samples)  # type: ignore[operator]
        size = norm_of(values)
        if moved > _RUINOUS_UPDATE * size > 0 and moved > 0.5 * _highest_rate(optimizer) * norm_of(gradients):
            evidence = f"one update moved the parameters by {moved / size:.0%} of their norm"
            yield self._applied(optimizer, list(parameters), self._pass.scale, evidence)

    def _clipped(self, place: Place, scale: float, true_norm: float, applied_norm: float) -> Violation:
        details = {
            "gradient": f"norm {applied_norm:.3g} after unscaling; the true one is {true_norm:.3g}",
            "fix": "Unscale first, as with scaler.unscale_(optimizer), and then clip.",
        }
        return self.violation(f"gradients are clipped while a loss scale of {scale:,.0f} is on them", place, details)

    def _applied(self, optimizer: Optimizer, parameters: list[Tensor], scale: float, evidence: str) -> Violation:
        headline = f"{type(optimizer).__name__} applies gradients while a loss scale of {scale:,.0f} is on them"
        details = {
            "gradient": evidence,
            "fix": "Call scaler.step(optimizer) in place of optimizer.step(), or divide the gradients by the scale.",
        }
        return self.violation(headline, self.place_in_loop("step", "update", parameters), details)


def _unscales(operator: Operator, args: Any, scale: float) -> bool:
    if operator.name.endswith("unscale"):
        return True
    factor = args[1] if operator.name in ("mul", "div") else None
    if isinstance(factor, Tensor) and factor.numel() == 1:
        factor = norm_of([factor])
    wanted = scale if operator.name == "div" else 1 / scale
    return isinstance(factor, int | float) and math.isclose(factor, wanted, rel_tol=0.01)


def _highest_rate(optimizer: Optimizer) -> float:
    return max(rate_of(group) or 0.0 for group in optimizer.param_groups)
