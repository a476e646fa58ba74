"""A loss gets what it does not expect, such as probabilities for logits, or logits for log-probabilities."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.tensors import readable
from tracer.checks import describing
from tracer.protocol.alarms import short_line

_SQUASHERS = ("softmax", "sigmoid", "reciprocal")
"""Ops whose results between 0 and 1 are so by design. A sigmoid that is written by hand ends in a reciprocal."""
_KEEP_VALUES = ("dropout", "squeeze", "t", "mean")
_MOST_STEPS_BACK = 8


class LossInput(SilentRule):
    """Looks at the values that go into the ops of which losses are made, whichever function calls those ops."""

    kinds = ("loss_input",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._checks: dict[str, Callable[[OpCall, Any], Found]] = {
            "log_softmax": lambda op_call, args: self._takes_logits(op_call, args[0], args[1]),
            "logsumexp": lambda op_call, args: self._takes_logits(op_call, args[0], [*args[1], -1][0]),
            "binary_cross_entropy_with_logits": self._binary,
            "logsigmoid": lambda op_call, args: self._takes_logits(op_call, args[0], None),
            "nll_loss": lambda op_call, args: self._takes_logarithms(op_call, args[0], min(args[0].dim() - 1, 1)),
            "kl_div": lambda op_call, args: self._takes_logarithms(op_call, args[0], -1),
            "ctc_loss": lambda op_call, args: self._takes_logarithms(op_call, args[0], -1),
        }
        self.wanted_ops = {*self._checks, "xlogy", "mul"}
        self._divergence_target: weakref.ref[Tensor] | None = None
        self._last_factors: list[weakref.ref[Tensor]] = []
        self._schedules: dict[object, Schedule] = defaultdict(lambda: Schedule(first=range(3), later=16))

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        name = operator.name
        if name in ("xlogy", "mul"):
            name, args = "kl_div", [self._divergence_input(name, args)]
        values = readable(args[0])
        if op_call is None or values is None or values is not args[0] or values.is_complex():
            return ()
        if not (values.requires_grad and self._schedules[op_call.file, op_call.line, op_call.op].is_due()):
            return ()
        self.note_checked()
        with internals.unseen():
            return list(self._checks[name](op_call, args))

    def _divergence_input(self, name: str, args: Any) -> Tensor | None:
        """`kl_div` arrives as `xlogy(target, target)` and `target * input`, one right after the other in any order."""
        if type(args[0]) is not Tensor or type(args[1]) is not Tensor or args[0].shape != args[1].shape:
            return None
        if name == "mul":
            self._last_factors = [weakref.ref(args[0]), weakref.ref(args[1])]
        elif args[0] is args[1]:
            self._divergence_target = weakref.ref(args[0])
        target = self._divergence_target and self._divergence_target()
        if target is None or not self._last_factors or self._last_factors[0]() is not target:
            return None
        found, self._last_factors, self._divergence_target = self._last_factors[1](), [], None
        return None if found is target or target.requires_grad else found

    def _takes_logits(self, op_call: OpCall, values: Tensor, axis: int | None) -> Found:
        least, most = map(float, values.aminmax())
        if not 0 <= least < most <= 1:
            return
        maker = self._maker_of(values)
        is_distribution = axis is not None and values.size(axis) > 1 and _is_one(values.sum(axis), values.dtype)
        if not (is_distribution or (maker and maker.op in _SQUASHERS)):
            return
        details = {
            "values": _described(values) + ", and each row sums to 1" * is_distribution,
            **({"made by": maker.place().node.lstrip("/")} if maker else {}),
            "goes into": f"{op_call.op}, at {short_line(op_call.file, op_call.line)}",
            "fix": "Pass the logits. This loss applies the softmax or the sigmoid itself.",
        }
        yield self.violation("a loss that takes logits gets probabilities", (maker or op_call).place(), details)

    def _binary(self, op_call: OpCall, args: Any) -> Found:
        yield from self._takes_logits(op_call, args[0], None)
        targets = readable(args[1])
        if targets is not None and (targets.min() < -1e-3 or targets.max() > 1 + 1e-3):
            details = {"targets": _described(targets), "fix": "Give 0 and 1, or probabilities between them."}
            yield self.violation("a binary cross-entropy gets targets outside 0 to 1", op_call.place(), details)

    def _takes_logarithms(self, op_call: OpCall, values: Tensor, axis: int) -> Found:
        """Only values above 0 are sure to be wrong. A focal loss passes weighted logarithms, which sum to nothing."""
        maker, place, most = self._maker_of(values), op_call.place(), float(values.max())
        if not math.isfinite(most):  # that has an alarm of its own, and says nothing about the loss's input
            return
        if most > 0.01:
            are_probabilities = float(values.min()) >= 0 and _is_one(values.sum(axis), values.dtype)
            what = "probabilities" if are_probabilities else "values above 0, such as logits"
            fix = "Pass log_softmax(logits), or use cross_entropy on the logits."
            place = maker.place() if maker and are_probabilities else place
        elif maker and maker.op == "log_softmax" and not _is_one(values.exp().sum(axis), values.dtype):
            what, place = "a log_softmax over another axis than that of the classes", maker.place()
            fix = "Give log_softmax the axis of the classes as its dim."
        else:
            return
        loss = op_call.op if op_call.op.endswith("loss") else "kl_div"
        details = {
            "values": _described(values),
            "goes into": f"{loss}, at {short_line(op_call.file, op_call.line)}",
            "fix": fix,
        }
        yield self.violation(f"a loss that takes log-probabilities gets {what}", place, details)

    def _maker_of(self, values: Tensor) -> OpCall | None:
        """The op that computed the values, before any that only moved them."""
        ops, node = self.context.core.threads.current.ops, tensors.graph_node_of(values)
        for _ in range(_MOST_STEPS_BACK):
            maker: OpCall | None = (
                ops.makers.maker_of(internals.sequence_of(node)) if node and node.next_functions else None
            )
            if maker is None or "Compiled" in node.name():
                return None
            if not (Operator.only_moves(maker.op) or maker.op in _KEEP_VALUES or _is_times_one(node)):
                return maker
            node = node.next_functions[0][0]
        return None


def _is_times_one(node: internals.GraphNode) -> bool:
    """Python computes `1 / x` as a reciprocal times 1."""
    return next(internals.constant_factors(node), None) == 1


def _is_one(sums: Tensor, dtype: torch.dtype) -> bool:
    return float((sums.float() - 1).abs().max()) < max(1e-3, 8 * torch.finfo(dtype).eps) + 0.02


def _described(values: Tensor) -> str:
    least, most = map(float, values.aminmax())
    return f"{describing.form(str(values.dtype).removeprefix('torch.'), values.shape)}, {least:.4g} to {most:.4g}"
