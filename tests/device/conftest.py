"""Each test runs on a GPU if there is one, and always on a stand-in: the same deferred path on CPU tensors."""

import contextlib
import time
import weakref

import pytest
import torch

from tracer.adapters.torch import device, tensors


class StandIn:
    """A device that runs `lag` events behind. A copy from it holds garbage until an event after it is complete."""

    name = "cpu"

    def __init__(self, monkeypatch):
        self.waits = self.copies = self.recorded = self.complete = 0
        self.lag = 10**9
        self._unfinished = []
        self._on_host = weakref.WeakValueDictionary()
        stand_in = self

        class Event:
            def __init__(self, enable_timing):
                self.is_timed = enable_timing

            def record(self, stream):
                stand_in.recorded += 1
                self.number, self.time_ms = stand_in.recorded, time.perf_counter() * 1000
                stand_in.run_until(self.number - stand_in.lag)

            def query(self):
                return self.number <= stand_in.complete

            def synchronize(self):
                stand_in.waits += not self.query()
                stand_in.run_until(self.number)

            def elapsed_time(self, end):
                assert self.is_timed and end.is_timed and self.query() and end.query()
                return end.time_ms - self.time_ms

        self.Event = Event
        monkeypatch.setattr(device, "TYPES", {"cpu"})
        monkeypatch.setattr(device, "runtime", lambda place: self)
        monkeypatch.setattr(device, "start_copy", self._start_copy)
        monkeypatch.setattr(tensors, "_KERNEL_DTYPES", {})
        monkeypatch.setattr(tensors, "_FLOAT_CODES", {})
        monkeypatch.setattr(tensors, "to_numpy", self._counted(tensors.to_numpy))
        for method in ("tolist", "item", "__float__", "__bool__"):
            monkeypatch.setattr(torch.Tensor, method, self._counted(getattr(torch.Tensor, method)))

    def current_stream(self, place):
        return "stream"

    def stream(self, stream):
        return contextlib.nullcontext()

    def run_until(self, number):
        self.complete = max(self.complete, number)
        while self._unfinished and self._unfinished[0][0] < self.complete:
            _, host, values = self._unfinished.pop(0)
            with torch._C._DisableTorchDispatch(), torch.inference_mode():
                host.copy_(values)

    @contextlib.contextmanager
    def never_waiting(self):
        before = self.waits
        yield
        assert self.waits == before

    def _start_copy(self, tensor):
        host = torch.full_like(tensor, 1)
        self._on_host[id(host)] = host
        self._unfinished.append((self.recorded, host, tensor.clone()))
        self.copies += 1
        return host

    def _counted(self, read):
        def counted(tensor):
            self.waits += id(tensor) not in self._on_host
            return read(tensor)

        return counted


class Gpu:
    name = "cuda"

    @contextlib.contextmanager
    def never_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def stand_in(monkeypatch):
    return lambda: StandIn(monkeypatch)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def switch_on_device(request, stand_in):
    """Call it after any run on the plain CPU that the test compares with."""
    return Gpu if request.param == "cuda" else stand_in
