"""The kernel reads a plain CPU tensor by itself, through DLPack: asking PyTorch from Python would cost more than
the statistics of a small tensor. Without the kernel, each of these declines, and Python does the work."""

import time
from collections.abc import Callable
from typing import Any

import torch

from tracer.core import statistics

record: Callable[..., bool] = lambda *_: False  # noqa: E731
record_gradient: Callable[..., None] = lambda direct_pass, otherwise, *args: otherwise(*args)  # noqa: E731
note_time: Callable[..., None] | None = None
classify: Callable[[Any], int] = lambda tensor: -1  # noqa: E731
use_threads: Callable[[int], None] = lambda count: None  # noqa: E731
take_cpu_tensors: Callable[[bool], bool] = lambda is_wanted: False  # noqa: E731
"""Has the kernel take them or decline them all. Returns whether it can use PyTorch's threads."""
has_threads = False
log_entry: Callable[..., bool] = lambda *_: False  # noqa: E731
log_exit: Callable[..., Any] = lambda *_: False  # noqa: E731
can_log = False
sample_tensors: Callable[..., bytes | None] = lambda *_: None  # noqa: E731
norm_of_tensors: Callable[[list[Any]], float | None] = lambda tensors: None  # noqa: E731

if statistics.KERNEL != "numpy" and (_exchange := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)):
    from tracer.core import _kernel

    def take_cpu_tensors(is_wanted: bool) -> bool:
        types: Any = (torch.Tensor, torch.nn.Parameter) if is_wanted else (None, None)
        return _kernel.know_torch(_exchange, types, statistics.DTYPES, torch.Tensor.is_neg, torch.Tensor.storage_offset)

    has_threads = take_cpu_tensors(True)
    record, classify, note_time = _kernel.record_tensor, _kernel.classify_tensor, _kernel.note_time
    record_gradient, use_threads = _kernel.record_gradient, _kernel.use_threads
    sample_tensors, norm_of_tensors = _kernel.sample_tensors, _kernel.norm_of_tensors
    log_entry, log_exit = _kernel.log_entry, _kernel.log_exit
    can_log = time.get_clock_info("perf_counter").implementation == "clock_gettime(CLOCK_MONOTONIC)"  # as the kernel's
