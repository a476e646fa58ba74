"""Rows for `system`: what the process and its machine are using."""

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
            device_memory_bytes=_device_memory_bytes(),
        )

    def _host_cpu_percent(self) -> float | None:
        # Not psutil.cpu_percent(), whose interval the program may be using itself.
        before, now = self._host_times, psutil.cpu_times()
        self._host_times = now
        elapsed = sum(now) - sum(before)
        return 100 * (1 - (now.idle - before.idle) / elapsed) if elapsed > 0 else None


def _device_memory_bytes() -> int | None:
    cuda = sys.modules.get("torch.cuda")
    return int(cuda.memory_allocated()) if getattr(cuda, "_initialized", False) and cuda else None
