"""The memory of the parameters, their gradients and the optimizers' state."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals, tensors
from tracer.core.leaves import leaves


def size_bytes(found: Iterable[Tensor | None]) -> float:
    """On this rank. A tensor that is there twice, as a tied weight is, counts once."""
    own = (internals.shard_of(tensor) for tensor in found if tensor is not None)
    dense = (internals.sparse_values_of(tensor) if tensor.is_sparse else tensor for tensor in own)
    with internals.unseen():
        return float(sum({x.data_ptr(): x.nbytes for x in dense if tensors.readable(x) is not None}.values()))


def state_of(optimizers: list[Optimizer]) -> Iterable[Tensor]:
    inner = (getattr(optimizer, "optim", optimizer) for optimizer in optimizers)  # ZeRO keeps its shard's state there
    return leaves([getattr(optimizer, "state", None) for optimizer in inner], (Tensor,))
