"""Small looks at parameters and gradients, which the program cannot notice."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.backward_timing import walk_graph
from tracer.adapters.torch.checks.origins import written_by
from tracer.adapters.torch.node_threads import graph_nodes
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.tensors import readable


def leaves_of(roots: Iterable[object]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from `roots` adds to."""
    return [leaf.variable for group in walk_graph(graph_nodes(roots))[1].values() for leaf in group]


def sample_of(tensor: Tensor | None, count: int = 256) -> Tensor | None:
    """A copy of evenly spaced elements. It stays on the tensor's device, so the host does not wait."""
    local = readable(tensor)
    if local is None:
        return None
    with internals.unseen():
        stride = local.numel() // count | 1  # an odd one does not keep to a few columns of a usual matrix
        return local.reshape(-1)[::stride].clone()


def norm_of(parts: Iterable[Tensor | None]) -> float:
    """The 2-norm of all elements, computed in float32 at least. The host waits for it."""
    squares: dict[torch.device, list[Tensor]] = {}
    with internals.unseen():
        for part in map(readable, parts):
            if part is not None:
                wide = torch.promote_types(part.dtype, torch.float32)
                squares.setdefault(part.device, []).append(torch.linalg.vector_norm(part, dtype=wide).float())
        return math.hypot(*(norm for norms in squares.values() for norm in torch.stack(norms).tolist()))


def memory_of(tensor: Tensor | None) -> int:
    """A key that views of one tensor share. It is good only while the tensor lives."""
    return 0 if tensor is None else id(tensors.storage_of(tensor))


def written_memory(operator: Operator, args: Any, kwargs: Any) -> list[int]:
    return [memory_of(tensor) for tensor in written_by(operator, args, kwargs)] if operator.written else []


def rate_of(group: dict[str, Any]) -> float | None:
    """A parameter group's learning rate; None if it has none, or keeps it on a device."""
    rate = group.get("lr")
    if isinstance(rate, Tensor):
        return tensors.scalar(rate) if rate.is_cpu and rate.numel() == 1 else None
    return None if rate is None else float(rate)
