"""Accelerators, whose host must not wait: work is queued on the device, and read when it is ready."""

from typing import Any

import torch

TYPES = {"cuda"}
"""Tensors on any other device are read at once."""
_REAL = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool),
}


def can_measure(place: torch.device, dtype: torch.dtype) -> bool:
    return place.type in TYPES and dtype in _REAL


def runtime(place: torch.device) -> Any:
    """The module that has its streams and events."""
    return torch.get_device_module(place)


def new_event(place: torch.device, is_timed: bool = False) -> Any:
    """An event behind all that has been queued so far."""
    event = runtime(place).Event(enable_timing=is_timed)
    event.record(runtime(place).current_stream(place))
    return event


def start_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Only a copy into pinned memory lets the host go on. The result is whole once a later event is."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True)


def upload(tensor: torch.Tensor, place: torch.device) -> torch.Tensor:
    return (tensor.pin_memory() if place.type == "cuda" else tensor).to(place, non_blocking=True)
