"""The devices whose host must not wait, with their streams and their pinned memory."""

from collections.abc import Sequence
from typing import Any

import torch

from tracer.adapters.torch import cpu_streams

TYPES = {"cuda"}
"""Tensors on any other device are read at once. Under Triton's interpreter, the CPU is among these."""
INTEGERS = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.bool),
}
FLOAT8 = {torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu}
_REAL = {torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8, *INTEGERS}


def can_measure(place: torch.device, dtype: torch.dtype) -> bool:
    return place.type in TYPES and dtype in _REAL


def runtime(place: torch.device) -> Any:
    """The module that has its streams and events."""
    return cpu_streams if place.type == "cpu" else torch.get_device_module(place)


def current() -> torch.device:
    return torch.device("cpu") if "cpu" in TYPES else torch.device("cuda", torch.cuda.current_device())


def current_stream(place: torch.device) -> Any:
    return runtime(place).current_stream(place)


def has_failed(place: torch.device) -> bool:
    """After a failed assertion or an illegal access in any kernel, every later call to the device raises."""
    try:
        current_stream(place).query()
    except RuntimeError:
        return True
    return False


def host_tensor(shape: Sequence[int], dtype: torch.dtype, place: torch.device) -> torch.Tensor:
    """Pinned memory, which `place` can write to while the host goes on."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=place.type == "cuda")


def start_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target` is whole once a later event is complete."""
    target.copy_(source, non_blocking=True)


def upload(tensor: torch.Tensor, place: torch.device) -> torch.Tensor:
    return (tensor.pin_memory() if place.type == "cuda" else tensor).to(place, non_blocking=True)
