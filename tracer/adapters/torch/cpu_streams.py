"""The part of `torch.cuda` that we use, for the CPU. It lets Triton's interpreter run the device path without a GPU."""

import time
from typing import Any


class Stream:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Event:
    """The CPU does its work at once, so an event is complete as soon as it is recorded."""

    def __init__(self, enable_timing: bool) -> None:
        self.time_ms = 0.0

    def record(self, stream: Stream) -> None:
        self.time_ms = time.perf_counter() * 1000

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "Event") -> float:
        return end.time_ms - self.time_ms


_STREAM = Stream()


def current_stream(place: Any) -> Stream:
    return _STREAM
