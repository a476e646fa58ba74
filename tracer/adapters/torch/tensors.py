"""Reads any kind of tensor, without the program noticing."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracer.adapters.torch import accelerator, direct, internals
from tracer.core import statistics, twin
from tracer.core.nodes import Form
from tracer.core.settings import STATISTICS, TENSORS
from tracer.core.statistics import Shape
from tracer.protocol.dtypes import numpy_dtype

MAX_DENSE_ELEMENTS = 1 << 28
"""A sparse tensor is stored whole only up to this size."""

PLAIN = (torch.Tensor, torch.nn.Parameter)
_KERNEL_DTYPES = {getattr(torch, name): (code, name) for name, code in statistics.DTYPE_CODES.items()}
_measure = statistics.measure
_GLANCE_ELEMENTS = 64

Reading = tuple[Form, bytes | None, NDArray[Any] | None]


class Unreadable(Exception):
    """The tensor has no values to read. The message names its kind."""


def read_plain(tensor: torch.Tensor, level: int, divisor: float) -> Reading | None:
    """For nearly every tensor on the CPU; None for any other."""
    known = _KERNEL_DTYPES.get(tensor.dtype) if type(tensor) in PLAIN else None
    if known and tensor.is_cpu and "cpu" not in accelerator.TYPES and (layout := _layout(tensor)):
        address, shape, strides = layout
        return (
            (shape, known[1], "cpu"),
            _measure(address, known[0], shape, strides, divisor) if level >= STATISTICS else None,
            statistics.array_at(address, known[1], shape, strides) if level >= TENSORS else None,
        )
    return None


def on_device(tensor: torch.Tensor) -> torch.Tensor | None:
    """A plain tensor with its values or its shard's, if they lie in the memory of a device whose host must not wait."""
    if type(tensor) not in PLAIN:
        tensor = internals.shard_of(tensor)
    if not accelerator.can_measure(tensor.device, tensor.dtype) or tensor.is_sparse:
        return None
    while internals.is_wrapped(tensor) and not internals.is_batched(tensor):
        tensor = internals.unwrap(tensor)
    if type(tensor) not in PLAIN:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        with internals.unseen():
            tensor = tensor.detach()
    storage = storage_of(tensor)
    if storage is None or internals.is_zero_tensor(tensor):  # a ZeroTensor's storage has a size, but no memory
        return None
    return tensor if storage.nbytes() or not tensor.numel() else None


def read(tensor: torch.Tensor, level: int, divisor: float, skip: Callable[[str], None]) -> Reading:
    """At once, wherever the tensor is. The reading's array is valid only until the program goes on."""
    if reading := read_plain(tensor, level, divisor):
        return reading
    tensor = internals.shard_of(tensor)
    form = form_of(tensor)
    if level < STATISTICS:
        return form, None, None
    try:
        return form, *_read_slowly(tensor, level, divisor, skip)
    except Unreadable as kind:
        skip(str(kind))
        return form, None, None


def array_of(tensor: torch.Tensor) -> NDArray[Any] | None:
    """Valid only until the program goes on."""
    if type(tensor) in PLAIN and tensor.dtype in _KERNEL_DTYPES and tensor.is_cpu and (layout := _layout(tensor)):
        return statistics.array_at(layout[0], _KERNEL_DTYPES[tensor.dtype][1], *layout[1:], owner=tensor)
    return read(tensor, TENSORS, 1.0, lambda kind: None)[2]


def worst_in(tensor: torch.Tensor) -> int:
    """FINITE, INF or NAN. A tensor that cannot be read counts as finite."""
    if (worst := direct.classify(tensor)) >= 0:
        return worst
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return twin.FINITE
    if (local := on_device(tensor)) is not None:
        with internals.unseen():
            return worst_of_number(flag_of(local).item())
    if not (packed := read(tensor, STATISTICS, 1.0, lambda kind: None)[1]):
        return twin.FINITE
    found = statistics.Statistics.unpack(packed)
    return twin.NAN if found.nan_count else twin.INF if found.inf_count else twin.FINITE


def flag_of(tensor: torch.Tensor) -> torch.Tensor:
    """A number on the tensor's device that is as bad as its worst element. Call it under `unseen`."""
    tensor = tensor.float() if tensor.dtype in accelerator.FLOAT8 else tensor
    return torch.linalg.vector_norm(tensor, math.inf) if tensor.numel() else tensor.new_zeros(())


def worst_of_number(number: float) -> int:
    return twin.FINITE if math.isfinite(number) else twin.NAN if math.isnan(number) else twin.INF


def storage_of(tensor: torch.Tensor) -> Any:
    """What views of one another have in common; None for a tensor that has no plain memory."""
    tensor = internals.shard_of(tensor) if type(tensor) not in PLAIN else tensor
    if tensor.is_sparse:
        with internals.unseen():
            tensor = internals.sparse_values_of(tensor)
    if (
        tensor.layout != torch.strided
        or tensor.is_nested
        or internals.is_wrapped(tensor)
        or internals.is_legacy_batched(tensor)
    ):
        return None
    return tensor.untyped_storage()


def readable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The tensor, or this rank's shard of it, if that has elements in ordinary memory."""
    local = None if tensor is None else internals.shard_of(tensor)
    if local is None or type(local) not in PLAIN or local.layout != torch.strided or local.is_meta:
        return None
    storage = storage_of(local)
    has_memory = storage is not None and storage.nbytes() and not internals.is_zero_tensor(local)
    return local if has_memory and local.numel() else None


def glance_at(tensor: torch.Tensor) -> bytes | None:
    """The statistics of a few evenly spaced elements of a plain CPU tensor; None for any other."""
    known = _KERNEL_DTYPES.get(tensor.dtype) if tensor.is_cpu and "cpu" not in accelerator.TYPES else None
    if not (known and tensor.is_contiguous() and (layout := _layout(tensor))):
        return None
    stride = tensor.numel() // _GLANCE_ELEMENTS | 1
    return _measure(layout[0], known[0], (tensor.numel() // stride,), (stride,), 1.0)


def _layout(tensor: torch.Tensor) -> tuple[int, Shape, Shape | None] | None:
    """The address, shape and strides of a CPU tensor whose values lie plainly in memory."""
    try:
        address = tensor.data_ptr()
        if address and not tensor.is_neg() and (not tensor.storage_offset() or tensor.untyped_storage().nbytes()):
            return address, tensor.shape, None if tensor.is_contiguous() else tensor.stride()
    except RuntimeError:  # sparse, nested, or wrapped by torch.func
        pass
    return None


def scalar(tensor: Any) -> float | None:
    if not isinstance(tensor, torch.Tensor) or tensor.numel() != 1:
        return None
    if type(tensor) is torch.Tensor and tensor.is_cpu and _layout(tensor) and not tensor.dim():
        number: Any = tensor.tolist()  # `item` would go through the dispatcher, and any mode of the program's
        return float(number.real)
    array = array_of(tensor)
    return None if array is None else float(array.real.item())


def graph_node_of(tensor: torch.Tensor) -> internals.GraphNode:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base changed in a way that autograd cannot follow
        return None


def form_of(tensor: torch.Tensor) -> Form:
    """A ragged axis of a nested tensor has size -1."""
    if type(tensor) in PLAIN and not tensor.is_nested:
        shape = tuple(tensor.shape)
    elif tensor.is_nested:
        shape = tuple(_regular_size(tensor, axis) for axis in range(tensor.dim()))
    else:
        shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    return shape, _name_of(tensor.dtype), _name_of(tensor.device)


@functools.cache
def _name_of(dtype_or_device: torch.dtype | torch.device) -> str:
    return str(dtype_or_device).removeprefix("torch.")


def _regular_size(nested: torch.Tensor, axis: int) -> int:
    try:
        size = nested.size(axis)
    except RuntimeError:
        return -1
    return size if isinstance(size, int) else -1


def _read_slowly(
    tensor: torch.Tensor, level: int, divisor: float, skip: Callable[[str], None]
) -> tuple[bytes, NDArray[Any] | None]:
    while internals.is_wrapped(tensor) and not internals.is_batched(tensor):
        tensor = internals.unwrap(tensor)
    if internals.is_batched(tensor) or internals.is_legacy_batched(tensor):
        raise Unreadable("vmapped")
    if tensor.is_nested:
        with torch.no_grad():
            tensor = torch.cat([part.reshape(-1) for part in tensor.detach().unbind()])
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Unreadable(type(tensor).__name__)
    if tensor.is_meta:
        raise Unreadable("meta")
    with internals.unseen():
        tensor = tensor.detach()
        if tensor.is_mkldnn:
            tensor = tensor.to_dense()
        if tensor.layout == torch.strided:
            array = to_numpy(tensor)
            return statistics.measure_array(array, divisor), array if level >= TENSORS else None
        return _read_sparse(tensor, level, divisor, skip)


def _read_sparse(
    tensor: torch.Tensor, level: int, divisor: float, skip: Callable[[str], None]
) -> tuple[bytes, NDArray[Any] | None]:
    """The statistics of the dense tensor, without making it."""
    tensor = tensor.to_sparse_coo().coalesce()
    values, axes = to_numpy(tensor.values()), tensor.sparse_dim()
    width = math.prod(tensor.shape[axes:])
    steps = np.array([math.prod(tensor.shape[axis + 1 :]) for axis in range(axes)], np.int64)
    index = ((steps @ to_numpy(tensor.indices()))[:, None] + np.arange(width)).reshape(-1)
    packed = twin.measure(values, divisor, index, tensor.numel() - values.size)
    if level < TENSORS:
        return packed, None
    if tensor.numel() > MAX_DENSE_ELEMENTS:
        skip("very large sparse")
        return packed, None
    dense = np.zeros(tensor.shape, values.dtype)
    dense.reshape(-1)[index] = values.reshape(-1)
    return packed, dense


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """A strided tensor's elements. Call it under `unseen`."""
    if internals.is_zero_tensor(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise Unreadable("freed")
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        dtype = numpy_dtype(name)
    except (TypeError, AttributeError):
        raise Unreadable(name) from None
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    # Not `.numpy()`, which would forbid the program to resize the tensor afterwards.
    strides = tensor.stride()
    return statistics.array_at(tensor.data_ptr(), dtype.name, tensor.shape, strides, owner=tensor)
