"""Finds padding that reaches the loss. In a correct model, the gradient in the gaps is exactly 0.

The leak is at the op that consumes the last tensor whose gaps have a gradient. Token ids have no gradient, so their
embedding stands for them. For floats that need none, the ops up to the first that has one are run again on the side.
"""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import torch

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.evidence import tensors_of
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Alarm
from tracer.core.gaps import Mark, Mask

_MAX_SIDE_OPS = 2000


@dataclass(eq=False)
class Carrier:
    """A tensor that comes from the marked one and still has its batch and time axes."""

    order: int
    axes: tuple[int, int] | None
    gaps: Mask
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    consumers: list[tuple[OpCall, bool]]
    """The ops that read its memory, and whether each is pointwise."""
    has_gradient: bool = False
    leak: tuple[int, ...] | None = None


@dataclass
class SideOp:
    operator: Operator
    args: Any
    kwargs: Any
    outputs: list[torch.Tensor]
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)


class PaddingFlow:
    """Follows one marked tensor through one step."""

    def __init__(self, tensor: torch.Tensor, mark: Mark, guarded: Callable[..., object]) -> None:
        self.mark = mark
        self._guarded = guarded
        self.roots: list[Carrier] = []
        self.carriers: list[Carrier] = []
        self.unhooked: list[tuple[weakref.ref[torch.Tensor], Any]] = []
        self._by_id: dict[int, tuple[weakref.ref[torch.Tensor], Carrier]] = {}
        self._consumers: weakref.WeakKeyDictionary[Any, list[tuple[OpCall, bool]]] = weakref.WeakKeyDictionary()
        self._picked: dict[int, weakref.ref[torch.Tensor]] = {}
        """Views such as h[:, -1]. If they hold padding, the pick is to blame, and not what reads them."""
        self._side: dict[int, torch.Tensor] = {}
        """The tensors that come from a root, and have no gradient."""
        self._side_roots: list[torch.Tensor] = []
        self._side_ops: list[SideOp] = []
        self._latest_leak = -1
        self._handles: list[Any] = []
        axes = (0, 1) if mark.batch_first else (1, 0)
        self._add_root(tensor, self._carry(tensor, axes, mark.mask(*axes, tensor.dim())), tensor.requires_grad)

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        inputs = [tensor for tensor in tensors_of((args, kwargs)) if tensors.storage_of(tensor) in self._consumers]
        if not inputs:
            return
        outputs = [tensor for tensor in tensors_of(result) if tensors.storage_of(tensor) is not None]
        shifts_or_scales = operator.written and operator.name in ("add", "sub", "div")
        if shifts_or_scales and not self._side_ops and id(args[0]) in self._side:
            return  # the batch is being normalised in place, and is still the same root
        lists = [self._consumers[tensors.storage_of(tensor)] for tensor in inputs]
        picks = operator.name == "select" and bool(self._carrier_of(args[0])) and not self.mark.axes_in(result.shape)
        if picks or (operator.is_view and self._is_picked(inputs[0])):
            self._picked.update((id(output), weakref.ref(output)) for output in outputs)
        if op_call and (picks or (operator.makes_values and not operator.name.endswith("_like"))):
            for tensor, consumers in zip(inputs, lists, strict=True):
                if not self._is_picked(tensor):
                    consumers.append((op_call, operator.is_pointwise or operator.moves))
        source = next(((tensor, carrier) for tensor in inputs if (carrier := self._carrier_of(tensor))), None)
        builds_graph = bool(op_call and op_call.builds_graph) and torch.is_grad_enabled()
        for output in outputs:
            # What reads a plain copy, such as `reshape` makes, reads the original.
            self._consumers.setdefault(tensors.storage_of(output), lists[0] if operator.name == "clone" else [])
            if found := self._gaps_in(output, operator, source):
                carrier = self._carry(output, *found)
                if source and not source[0].is_floating_point() and operator.name in ("embedding", "one_hot", "index"):
                    self._add_root(output, carrier, builds_graph)
                elif builds_graph:
                    self.unhooked.append((weakref.ref(output), partial(self._guarded, self._on_gradient, carrier)))
        if op_call and any(id(tensor) in self._side for tensor in inputs):
            self._add_side_op(SideOp(operator, args, kwargs, outputs), builds_graph)

    def hook_last_outputs(self) -> None:
        unhooked, self.unhooked = self.unhooked, []
        for reference, hook in unhooked:
            if (tensor := reference()) is not None and (graph_node := tensors.graph_node_of(tensor)) is not None:
                internals.on_gradient(tensor, graph_node, hook)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._side, self._side_roots, self._side_ops = {}, [], []

    def leak(self) -> Alarm | None:
        """Call it after the backward pass."""
        self._run_side_ops()
        if not any(root.leak for root in self.roots):
            return None
        last = max((c for c in self.carriers if c.leak and c.consumers), key=lambda c: c.order, default=None)
        if last is None:
            return None
        mixing = [op_call for op_call, is_pointwise in last.consumers if not is_pointwise]
        op_call = mixing[-1] if mixing else last.consumers[-1][0]
        details = [("input", f"shape {list(last.shape)}, whose padding at {list(last.leak or ())} has a gradient")]
        return Alarm("gap", op_call.place(), "padding leaks in", details, last.leak)

    def _carrier_of(self, tensor: torch.Tensor) -> Carrier | None:
        reference, carrier = self._by_id.get(id(tensor), (None, None))
        return carrier if reference and reference() is tensor else None

    def _is_picked(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._picked and self._picked[id(tensor)]() is tensor

    def _carry(self, tensor: torch.Tensor, axes: tuple[int, int] | None, gaps: Mask) -> Carrier:
        consumers = self._consumers.setdefault(tensors.storage_of(tensor), [])
        carrier = Carrier(len(self.carriers), axes, gaps, tuple(tensor.shape), tensor.stride(), consumers)
        self.carriers.append(carrier)
        self._by_id[id(tensor)] = weakref.ref(tensor), carrier
        return carrier

    def _add_root(self, tensor: torch.Tensor, carrier: Carrier, has_graph: bool) -> None:
        self.roots.append(carrier)
        if has_graph and tensor.requires_grad and tensor.is_leaf:
            self._handles.append(tensor.register_hook(partial(self._guarded, self._on_gradient, carrier)))
        elif has_graph:
            self.unhooked.append((weakref.ref(tensor), partial(self._guarded, self._on_gradient, carrier)))
        elif tensor.is_floating_point():
            self._side[id(tensor)] = tensor
            self._side_roots.append(tensor)

    def _gaps_in(
        self, output: torch.Tensor, operator: Operator, source: tuple[torch.Tensor, Carrier] | None
    ) -> tuple[tuple[int, int] | None, Mask] | None:
        """Sizes can coincide, so an input that has the axes is asked first."""
        shape, mark = output.shape, self.mark
        axes = mark.axes_in(shape)
        if source:
            tensor, carrier = source
            if operator.name == "slice" and output.dim() == tensor.dim() and not tensor.is_floating_point():
                return None if (gaps := _sliced(carrier.gaps, tensor, output)) is None else (None, gaps)
            if operator.name == "embedding":
                return carrier.axes, carrier.gaps[..., None]
            if carrier.axes and operator.is_view and (followed := _by_strides(carrier, carrier.axes, output)):
                axes = followed
            elif len(shape) == len(carrier.shape) and not operator.is_view and _fits(carrier.gaps, shape):
                return carrier.axes, carrier.gaps
            elif operator.is_reshape and shape[:1] == (mark.gaps.size,) and carrier.axes and max(carrier.axes) == 1:
                return None, carrier.gaps.reshape(-1, *[1] * (len(shape) - 1))
            elif operator.is_reshape and shape == carrier.shape:
                return carrier.axes, carrier.gaps
            elif operator.is_reshape and not (axes or carrier.axes) and (gaps := _refolded(carrier, shape)) is not None:
                return None, gaps
        return axes and (axes, mark.mask(*axes, len(shape)))

    def _on_gradient(self, carrier: Carrier, gradient: torch.Tensor | None) -> None:
        carrier.has_gradient = True
        if gradient is None or (carrier.order < self._latest_leak and carrier not in self.roots):
            return
        if (array := tensors.array_of(gradient)) is not None and array.shape == carrier.shape:
            is_reached = np.abs(array) > 0
            leaks = carrier.gaps & is_reached
            if leaks.any() and (carrier in self.roots or not self._has_clean_axes(is_reached)):
                carrier.leak = tuple(map(int, np.unravel_index(np.argmax(leaks), leaks.shape)))
                self._latest_leak = max(self._latest_leak, carrier.order if carrier.consumers else -1)

    def _has_clean_axes(self, is_reached: Mask) -> bool:
        """Where sizes coincide, we may have taken the wrong axes. Gaps without any gradient show the right ones."""
        mark = self.mark
        if is_reached.shape[:1] == (mark.gaps.size,):  # the two axes are flattened into one
            is_reached = np.asarray(is_reached.reshape(*mark.gaps.shape, -1).any(-1))
        shape = is_reached.shape
        pairs = [(b, t) for b, t in permutations(range(len(shape)), 2) if (shape[b], shape[t]) == mark.gaps.shape]
        return len(pairs) > 1 and any(not (mark.mask(*axes, len(shape)) & is_reached).any() for axes in pairs)

    def _add_side_op(self, op: SideOp, builds_graph: bool) -> None:
        if op.operator.is_random or not torch.is_grad_enabled() or len(self._side_ops) >= _MAX_SIDE_OPS:
            return
        self._side_ops.append(op)
        if builds_graph:
            # From here on the program's own graph carries the gradient. Its outputs are not ours to keep alive.
            keep = partial(self._guarded, _keep, op.gradients)
            self.unhooked += [(weakref.ref(output), partial(keep, at)) for at, output in enumerate(op.outputs)]
            op.outputs = []
        else:
            self._side.update((id(output), output) for output in op.outputs if output.is_floating_point())

    def _run_side_ops(self) -> None:
        if not any(op.gradients for op in self._side_ops):
            return
        with internals.unseen(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            twins = {id(root): root.detach().clone().requires_grad_().clone() for root in self._side_roots}
            ends: list[tuple[torch.Tensor, torch.Tensor]] = []
            for op in self._side_ops:
                # Copies, so that a batch norm's running statistics are not updated twice.
                def twin_of(tensor: torch.Tensor, copy: bool = bool(op.operator.written)) -> torch.Tensor:
                    found = twins[id(tensor)] if id(tensor) in twins else tensor.detach()
                    return found.clone() if copy else found

                args, kwargs = internals.tree_map_only(torch.Tensor, twin_of, (op.args, op.kwargs))
                results = tensors_of(op.operator.run(*args, **kwargs))
                twins.update((id(output), result) for output, result in zip(op.outputs, results, strict=False))
                ends += [(results[at], gradient) for at, gradient in op.gradients.items() if results[at].requires_grad]
            wanted = [
                (c, twins[key])
                for key, t in self._side.items()
                if (c := self._carrier_of(t)) and twins[key].requires_grad
            ]
            if ends and wanted:
                outputs, gradients = zip(*ends, strict=True)
                found = internals.plain_grad(outputs, gradients, [twin for _, twin in wanted])
                for (carrier, _), gradient in zip(wanted, found, strict=True):
                    self._on_gradient(carrier, gradient)


def _keep(gradients: dict[int, torch.Tensor], at: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        with internals.unseen():
            gradients[at] = gradient.clone()


def _fits(gaps: Mask, shape: Any) -> bool:
    return all(size in (1, wanted) for size, wanted in zip(gaps.shape, shape, strict=True))


def _by_strides(source: Carrier, axes: tuple[int, int], view: torch.Tensor) -> tuple[int, int] | None:
    layout = list(zip(view.shape, view.stride(), strict=True))
    wanted = [(source.shape[axis], source.strides[axis]) for axis in axes]
    found = tuple(layout.index(axis) for axis in wanted if axis in layout)
    return (found[0], found[1]) if len(set(found)) == 2 else None


def _refolded(source: Carrier, shape: Any) -> Mask | None:
    """For a part of the batch, whose two leading axes are folded into one, or back."""
    for leading in (shape[:1], shape[:2]):
        if 1 < source.gaps.size == math.prod(leading) == math.prod(source.gaps.shape[:2]):
            return source.gaps.reshape(*leading, *[1] * (len(shape) - len(leading)))
    return None


def _sliced(gaps: Mask, tensor: torch.Tensor, view: torch.Tensor) -> Mask | None:
    """The gaps of a part of the token ids, such as ids[:, :-1]."""
    if not tensor.is_contiguous() or view.stride() != tensor.stride() or not view.numel():
        return None
    starts = np.unravel_index(int(view.storage_offset() - tensor.storage_offset()), tuple(tensor.shape))
    window = tuple(slice(start, start + size) for start, size in zip(starts, view.shape, strict=True))
    return np.broadcast_to(gaps, tuple(tensor.shape))[window]
