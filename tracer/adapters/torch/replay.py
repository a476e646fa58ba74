"""Runs an alarm's op again from a store. The store is not trusted: it can name only ATen's tensor operations."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.evidence import tensors_of
from tracer.adapters.torch.checks.origins import written_by
from tracer.adapters.torch.operators import Operator

_NAME = re.compile(r"aten\.(\w+)\.(\w+)", re.ASCII)
_NOT_ON_VALUES = re.compile(r"file|save|print|^set_|^_?resize|^_reshape_alias|^_unsafe_(?!view|split)|^_test")
_MAX_SPREAD = 64
"""How much larger than a tensor the memory may be that its stored strides span."""


def rerun(recipe: Any, evidence: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]] | Exception:
    """The op's outputs, or the error that it raises. ValueError if the recipe is not one that we run."""
    try:
        operator = _operator(recipe["op"])
        args = [_decode(value, evidence) for value in recipe["args"]]
        kwargs = {name: _decode(value, evidence) for name, value in recipe["kwargs"].items()}
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the stored call is malformed, or its evidence is missing: {error!r}") from None
    try:
        result = operator.run(*args, **kwargs)
    except Exception as error:
        return error
    outputs = {id(tensor): tensor for tensor in tensors_of((result, written_by(operator, args, kwargs)))}
    return [array.copy() for array in map(tensors.array_of, outputs.values()) if array is not None]


def _operator(name: str) -> Operator:
    match = _NAME.fullmatch(name)
    func = getattr(getattr(torch.ops.aten, match[1], None), match[2], None) if match else None
    if not match or not internals.is_tensor_operation(func) or _is_forbidden(match[1]):
        raise ValueError(f"{name[:200]!r} is not a tensor operation that can be replayed")
    return Operator(func)


def _is_forbidden(name: str) -> bool:
    return name.strip("_") == "backward" or bool(_NOT_ON_VALUES.search(name))


def _decode(value: Any, evidence: Mapping[str, NDArray[Any]]) -> Any:
    if isinstance(value, list):
        return [_decode(item, evidence) for item in value]
    if not isinstance(value, dict):
        return value
    if "complex" in value:
        return complex(*value["complex"])
    if "constant" in value:
        return _constant(value["constant"])
    array = np.ascontiguousarray(evidence[value["tensor"]])
    shape = evidence[value["tensor"]].shape
    tensor = torch.empty(shape, dtype=_constant(array.dtype.name))
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(array.reshape(-1).view(np.uint8)))
    # Some errors come from the layout alone.
    span = sum((size - 1) * stride for size, stride in zip(shape, value["strides"], strict=True))
    if tensor.numel() and all(value["strides"]) and span <= _MAX_SPREAD * tensor.numel():
        return tensor.new_empty_strided(shape, value["strides"]).copy_(tensor)
    return tensor


def _constant(name: str) -> Any:
    if not isinstance(constant := vars(torch).get(name), torch.dtype | torch.layout | torch.memory_format):
        raise TypeError(f"{name!r} is not a dtype, layout or memory format")
    return constant
