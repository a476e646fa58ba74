"""What is on its way from the devices to the host.

A device writes each row of numbers straight into pinned memory. So the host needs no copy to read a step's rows, and
it can still read the rows that were finished when the device fails or hangs.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracer.adapters.torch import accelerator, internals, tensors
from tracer.adapters.torch.device import pools
from tracer.core.assembly import Core
from tracer.core.later import Later

Rows = list[list[float]]
Take = Callable[[Rows | None], object]
"""Is called once: with the rows, or with None if the device never wrote them."""
Write = Callable[[Tensor, int], object]
"""Queues the work that fills some rows of a page, from the given row on."""

_UNWRITTEN = -1
"""As the bits of a float64, this is a NaN that no computation gives."""
_POLL_S = 0.0005


class Parcel(Protocol):
    """Something that the host may read once some events are complete."""

    def events(self) -> list[Any]: ...

    def deliver(self) -> None: ...

    def salvage(self) -> None:
        """Delivers what it can, though its events will never be complete."""


class Inbox:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._open: dict[tuple[torch.device, Any], _Page] = {}
        """By stream, since an event speaks for one stream only."""
        self._sent: deque[Parcel] = deque()
        self._pinned_bytes = 0
        self._lock = threading.RLock()
        self.is_given_up = False

    def expect(self, place: torch.device, count: int, write: Write, take: Take) -> None:
        """Call it under `unseen`."""
        stream = accelerator.current_stream(place)
        with self._lock:
            page = self._open.get((place, stream))
            if page is None or not page.has_room(count):
                if page:
                    self._send(page)
                page = self._open[place, stream] = _Page(place, stream, count)
            write(page.rows, page.used)
            page.claim(count, take)

    def expect_array(self, tensor: Tensor) -> Later[NDArray[Any]]:
        """Past the memory limit, this waits for the earliest copies, since the other choice is to lose the tensor."""
        room_bytes = self._core.settings.memory_limit - tensor.nbytes
        with self._lock:
            self._receive(lambda: self._pinned_bytes > max(room_bytes, 0))
            array = _Array(tensor)
            self._pinned_bytes += tensor.nbytes
            array.later.then(self._count_arrived)
            self.send(array)
        return array.later

    def send(self, parcel: Parcel) -> None:
        self._sent.append(parcel)

    def exchange(self, wait: bool = False) -> bool:
        """Once a step: closes its pages, and takes what has arrived. Returns whether that was everything.

        Waiting ends at the run's deadline, if it has one.
        """
        if not (self._open or self._sent):
            return True
        left_s = self._core.deadline.left_s()
        if not self._lock.acquire(timeout=-1 if left_s is None else left_s):
            return False  # another thread is waiting for a device that hangs
        try:
            for page in list(self._open.values()):
                self._send(page)
            if wait and self._sent:  # on one stream, a single wait for the last is then enough
                self._has_arrived(self._sent[-1], wait=True)
            self._receive(lambda: wait)
            return not self._sent
        finally:
            self._lock.release()

    def give_up(self, topic: str, why: str) -> None:
        """Stores what the devices have finished, and expects nothing more of them."""
        self.is_given_up = True
        parcels = [*self._sent, *self._open.values()]
        self._sent, self._open = deque(), {}
        pools.keep_for_ever(parcels)
        self._core.notes.once(topic, f"{why} The rows that it had finished are stored; later ones are lost.")
        for parcel in parcels:
            parcel.salvage()

    def note_failure(self, error: Exception) -> None:
        reason = str(error).partition("\n")[0]
        self.give_up("device failed", f"the GPU has failed ({reason}).")

    def _count_arrived(self, array: NDArray[Any]) -> None:
        self._pinned_bytes -= array.nbytes

    def _send(self, page: "_Page") -> None:
        if self._open.pop((page.place, page.stream), None):
            self.send(page)
            try:
                page.close()
            except RuntimeError as error:
                self.note_failure(error)

    def _receive(self, must_wait: Callable[[], bool]) -> None:
        while self._sent and self._has_arrived(self._sent[0], must_wait()):
            with internals.unseen():
                self._sent.popleft().deliver()

    def _has_arrived(self, parcel: Parcel, wait: bool) -> bool:
        try:
            return all(self._is_complete(event, wait) for event in parcel.events())
        except RuntimeError as error:
            self.note_failure(error)
            return False

    def _is_complete(self, event: Any, wait: bool) -> bool:
        while not event.query():
            left_s = self._core.deadline.left_s()
            if not wait or left_s == 0:
                return False
            if left_s is None:
                event.synchronize()
            else:  # a synchronisation cannot be interrupted
                time.sleep(_POLL_S)
        return True


class _Page:
    """The rows that one stream writes, usually those of a whole step."""

    def __init__(self, place: torch.device, stream: Any, least_rows: int) -> None:
        self.place = place
        self.stream = stream
        self.rows = pools.take_page(place, least_rows)
        self.used = 0
        self._numbers = self.rows.numpy()
        self._first_cells = self._numbers.view(np.int64)[:, 0]
        self._first_cells[:] = _UNWRITTEN
        self._takers: list[tuple[int, int, Take]] = []
        self._events: list[Any] = []

    def has_room(self, count: int) -> bool:
        return self.used + count <= len(self._numbers)

    def claim(self, count: int, take: Take) -> None:
        self._takers.append((self.used, self.used + count, take))
        self.used += count

    def close(self) -> None:
        self._events.append(pools.record_event(self.place, self.stream, is_timed=False))

    def events(self) -> list[Any]:
        return self._events

    def deliver(self) -> None:
        self.salvage()
        pools.return_events(self.place, self._events, is_timed=False)
        pools.return_page(self.place, self.rows)

    def salvage(self) -> None:
        is_written = (self._first_cells[: self.used] != _UNWRITTEN).tolist()
        rows = self._numbers[: self.used].tolist()
        for start, end, take in self._takers:
            take(rows[start:end] if all(is_written[start:end]) else None)


class _Array:
    """A copy of a whole tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.later = Later[NDArray[Any]]()
        self._place = tensor.device
        self._host = accelerator.host_tensor(tensor.shape, tensor.dtype, tensor.device)
        accelerator.start_copy(self._host, tensor)
        self._events = [pools.record_event(tensor.device, accelerator.current_stream(tensor.device), is_timed=False)]

    def events(self) -> list[Any]:
        return self._events

    def deliver(self) -> None:
        # A copy, so that the pinned memory is freed here and now, and not by another thread or a forked child.
        self.later.set(tensors.to_numpy(self._host).copy())
        pools.return_events(self._place, self._events, is_timed=False)

    def salvage(self) -> None:
        """Nothing tells how much of the copy was made."""
