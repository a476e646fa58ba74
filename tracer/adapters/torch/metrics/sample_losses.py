"""Works out each sample's loss from the tensors that a loss function has saved for its backward pass.

The program need not compute it, and nothing is hooked: the autograd graph has the prediction and the target.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from tracer.adapters.torch import internals
from tracer.adapters.torch.internals import GraphNode

_MOST_SEARCHED_NODES = 24
_ONLY_COMBINES = ("Add", "Sub", "Mul", "Div", "Neg", "Mean", "Sum", "ToCopy", "View", "Stack", "Sqrt", "Squeeze")
"""The search for the loss function goes back only through these, so it never takes a layer of the model for one."""
Saved = Callable[[str], Any]


class SampleLosses(NamedTuple):
    losses: Tensor
    """The mean over the elements of each sample, of which one whose target is ignored does not count."""
    target: Tensor | None


def _nll(saved: Saved) -> Tensor:
    return F.nll_loss(saved("self"), saved("target"), ignore_index=_ignored(saved), reduction="none")


def _ignored(saved: Saved) -> int:
    unsigned = int(saved("ignore_index"))
    return unsigned - (1 << 64) if unsigned >= 1 << 63 else unsigned


def _of_pair(function: Callable[..., Tensor], *options: str) -> Callable[[Saved], Tensor]:
    return lambda saved: function(
        saved("self").float(), saved("target").float(), reduction="none", **{name: saved(name) for name in options}
    )


_FORMULAS: dict[str, Callable[[Saved], Tensor]] = {
    "NllLossBackward0": _nll,
    "NllLoss2DBackward0": _nll,
    "MseLossBackward0": _of_pair(F.mse_loss),
    "SmoothL1LossBackward0": _of_pair(F.smooth_l1_loss, "beta"),
    "HuberLossBackward0": _of_pair(F.huber_loss, "delta"),
    "BinaryCrossEntropyBackward0": _of_pair(F.binary_cross_entropy),
    "BinaryCrossEntropyWithLogitsBackward0": _of_pair(F.binary_cross_entropy_with_logits),
    "AbsBackward0": lambda saved: saved("self").abs(),
    "PowBackward0": lambda saved: saved("self") ** saved("exponent"),
}


def find(roots: list[GraphNode], batch_size: int) -> SampleLosses | None:
    """Call it before the backward pass frees the saved tensors. None if the loss is of no known kind."""
    nodes = list(roots)
    for node in nodes:
        if node.name().startswith(_ONLY_COMBINES) and len(nodes) < _MOST_SEARCHED_NODES:
            nodes += [following for following, _ in node.next_functions if following is not None]
    # `abs` and `pow` come last, since a penalty on the weights uses them too.
    known = sorted(
        (node for node in nodes if node.name() in _FORMULAS), key=lambda node: node.name()[:3] in ("Abs", "Pow")
    )
    return next(filter(None, (_losses_at(node, batch_size) for node in known)), None)


def _losses_at(node: GraphNode, batch_size: int) -> SampleLosses | None:
    saved = internals.saved_values(node)
    prediction = saved("self")
    if type(prediction) is not Tensor or prediction.is_nested or prediction.is_complex():
        return None
    # A sequence model's loss has a row for each token, and those of a sample follow each other.
    has_samples = prediction.dim() and (
        len(prediction) == batch_size or (saved("target") is not None and len(prediction) % batch_size == 0)
    )
    if not has_samples or type(node.next_functions[0][0]) is internals.AccumulateGrad:
        return None
    with internals.unseen(), internals.without_autocast():
        losses = _FORMULAS[node.name()](saved).float().reshape(batch_size, -1)
        target = saved("target")
        if _FORMULAS[node.name()] is _nll:
            is_counted = target.reshape(batch_size, -1) != _ignored(saved)
            means = losses.sum(1) / is_counted.sum(1).clamp(min=1)
        else:
            means = losses.mean(1)
        if target is not None:
            target = target.detach() if len(target) == batch_size else target.unflatten(0, (batch_size, -1))
        return SampleLosses(means, target)
