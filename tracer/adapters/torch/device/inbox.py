"""What is on its way from the devices to the host."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tracer.adapters.torch import device, internals, tensors
from tracer.core.later import Later

Take = Callable[[list[list[float]]], object]


class Inbox:
    def __init__(self, memory_limit: Callable[[], int]) -> None:
        self._memory_limit = memory_limit
        self._numbers: dict[tuple[torch.device, Any], list[tuple[list[Tensor], Take]]] = {}
        """By stream, as only the stream that computes a tensor may read it without waiting."""
        self._sent: deque[tuple[Any, Callable[[], object]]] = deque()
        self._pinned_bytes = 0
        self._lock = threading.RLock()

    def expect(self, place: torch.device, parts: list[Tensor], take: Take) -> None:
        """`parts` are float64 vectors that nothing will overwrite. They stay on the device until `exchange`."""
        with self._lock:
            self._numbers.setdefault((place, device.runtime(place).current_stream(place)), []).append((parts, take))

    def expect_array(self, tensor: Tensor) -> Later[NDArray[Any]]:
        """Past the memory limit, this waits for the earliest copies, since the other choice is to lose the tensor."""
        later, size_bytes = Later[NDArray[Any]](), tensor.numel() * tensor.element_size()
        with self._lock:
            self._receive()
            while self._sent and self._pinned_bytes and self._pinned_bytes + size_bytes > self._memory_limit():
                self._sent[0][0].synchronize()
                self._receive()
            self._pinned_bytes += size_bytes
            host = device.start_copy(tensor)
            self.after(device.new_event(tensor.device), partial(self._arrived, later, host, size_bytes))
        return later

    def after(self, event: Any, take: Callable[[], object]) -> None:
        self._sent.append((event, take))

    def exchange(self, wait: bool = False) -> None:
        """Once a step: starts the copy of its numbers, and takes what has arrived."""
        if self._numbers:
            self._send()
        self._receive(wait)

    def _send(self) -> None:
        """One copy for each stream."""
        with self._lock, internals.unseen():
            waiting, self._numbers = self._numbers, {}
            for (place, stream), entries in waiting.items():
                with device.runtime(place).stream(stream):
                    parts = [part for parts, _ in entries for part in parts]
                    host = device.start_copy(torch.cat(parts)) if parts else torch.empty(0, device="cpu")
                    takers = [([len(part) for part in parts], take) for parts, take in entries]
                    self.after(device.new_event(place), partial(_share_out, host, takers))

    def _receive(self, wait: bool = False) -> None:
        with self._lock:
            while self._sent and (wait or self._sent[0][0].query()):
                event, take = self._sent.popleft()
                if wait:
                    event.synchronize()
                with internals.unseen():
                    take()

    def _arrived(self, later: Later[NDArray[Any]], host: Tensor, size_bytes: int) -> None:
        self._pinned_bytes -= size_bytes
        later.set(tensors.to_numpy(host))


def _share_out(host: Tensor, takers: list[tuple[list[int], Take]]) -> None:
    numbers = iter(host.tolist())
    for sizes, take in takers:
        take([[next(numbers) for _ in range(size)] for size in sizes])
