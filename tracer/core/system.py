"""Rows for `system`: what the process and its machine are using."""

import contextlib
import sys
import time

import psutil

from tracer.core.rows import Row


class SystemSampler:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._process.cpu_percent()
        self._host_times = psutil.cpu_times()

    def sample(self, step: int) -> Row:
        io = self._process.io_counters() if hasattr(self._process, "io_counters") else None  # not on macOS
        return dict(
            step=step,
            time_ns=time.time_ns(),
            cpu_percent=self._process.cpu_percent(),
            host_cpu_percent=self._host_cpu_percent(),
            rss_bytes=self._process.memory_info().rss,
            host_available_bytes=psutil.virtual_memory().available,
            read_bytes=io and io.read_bytes,
            write_bytes=io and io.write_bytes,
            **_device_use(),
        )

    def _host_cpu_percent(self) -> float | None:
        # Not psutil.cpu_percent(), whose interval the program may be using itself.
        before, now = self._host_times, psutil.cpu_times()
        self._host_times = now
        elapsed = sum(now) - sum(before)
        return 100 * (1 - (now.idle - before.idle) / elapsed) if elapsed > 0 else None


def _device_use() -> Row:
    """Of the GPU where PyTorch holds most memory. This thread has no current device, and must not start one."""
    cuda = sys.modules.get("torch.cuda")
    if not (cuda and hasattr(cuda, "is_initialized") and cuda.is_initialized()):
        return {}
    row: Row = {}
    index = 0 if cuda.device_count() == 1 else None
    with contextlib.suppress(RuntimeError):  # a pluggable allocator keeps no statistics
        index = max(range(cuda.device_count()), key=cuda.memory_reserved)
        row |= dict(device_memory_bytes=cuda.memory_allocated(index), device_reserved_bytes=cuda.memory_reserved(index))
    if index is not None:
        with contextlib.suppress(Exception):  # NVML raises its own errors, as for a part of a GPU (MIG)
            row["device_percent"] = cuda.utilization(index)
    return row
