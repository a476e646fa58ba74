"""A stand-in for a GPU, on CPU tensors: its queue, its events, its backward thread, its failures and its graphs."""

import contextlib
import gc
import threading
import time
import types
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, thread

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch_support import Apply, Net, batch, sgd, train

import tracer
from tracer.adapters.torch import accelerator, direct, internals, tensors
from tracer.adapters.torch.device import choice, inbox, pools
from tracer.core import source

ASSERTION = "CUDA error: device-side assert triggered"


class StandIn:
    """A device that runs `lag` events behind. What it writes to the host arrives only with an event after it."""

    name = "cpu"

    def __init__(self, monkeypatch, cleanup, kernel="torch"):
        self.waits = self.recorded = self.complete = self.events_made = 0
        self.launches = []
        self.lag = 10**9
        self.hangs_after = self.graph = None
        self.has_failed = False
        self.live_events = weakref.WeakSet()
        self._unfinished = []
        self._pinned = weakref.WeakSet()
        monkeypatch.setenv("TRACER_KERNEL", kernel)
        monkeypatch.setattr(choice, "serve_cpu", lambda recorder: None)
        monkeypatch.setattr(accelerator, "TYPES", {"cpu"})
        monkeypatch.setattr(accelerator, "runtime", lambda place: self)
        monkeypatch.setattr(accelerator, "start_copy", self._start_copy)
        monkeypatch.setattr(accelerator, "host_tensor", self._pinning(accelerator.host_tensor))
        monkeypatch.setattr(pools, "_free_pages", defaultdict(list))
        monkeypatch.setattr(inbox, "time", types.SimpleNamespace(sleep=self._sleep))
        monkeypatch.setattr(tensors, "_KERNEL_DTYPES", {})
        monkeypatch.setattr(tensors, "to_numpy", self._counted(tensors.to_numpy))
        for method in ("tolist", "item", "__float__", "__bool__"):
            monkeypatch.setattr(torch.Tensor, method, self._counted(getattr(torch.Tensor, method)))
        direct.take_cpu_tensors(False)
        cleanup.callback(direct.take_cpu_tensors, True)
        engine = BackwardThread(torch.autograd.Variable._execution_engine)
        monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", engine)
        cleanup.callback(engine.worker.shutdown)
        # Autograd's own thread has no Python frames below those of the hooks.
        monkeypatch.setattr(source, "_libraries", (*source._libraries, thread.__file__, threading.__file__, __file__))
        if kernel != "torch":
            from tracer.adapters.torch.device import launches

            monkeypatch.setattr(launches, "launch", self._launching(launches.launch))

    # What `torch.cuda` and its streams have

    def Event(self, enable_timing):
        self.events_made += 1
        self.live_events.add(event := Event(self, enable_timing))
        return event

    def current_stream(self, place):
        return self

    def query(self):
        self.raise_if_failed()
        assert self.graph is None, "a query spoils a capture"
        return not self._unfinished

    def synchronize(self):
        self.query()
        self.run_until(self.recorded + 1)

    # For tests

    @contextlib.contextmanager
    def never_waiting(self):
        before = self.waits
        yield
        assert self.waits == before

    def fail(self):
        """As after a failed assertion: the work before it is done, and every later call raises."""
        self.run_until(self.recorded + 1)
        self.has_failed = True

    def hang(self):
        """The work so far is done, and no later work ever will be."""
        self.run_until(self.recorded + 1)
        self.complete = self.hangs_after = self.recorded

    def raise_if_failed(self):
        if self.has_failed:
            raise RuntimeError(ASSERTION)

    def run_until(self, number):
        if self.hangs_after is not None:
            return
        self.complete = max(self.complete, min(number, self.recorded))
        while self._unfinished and self._unfinished[0][0] < number:
            _, target, values = self._unfinished.pop(0)
            with internals.unseen(), torch.inference_mode():
                target.copy_(values)

    def _sleep(self, seconds):
        self.waits += 1
        self.run_until(self.recorded)
        time.sleep(seconds if self.hangs_after is not None else 0)

    def _pinning(self, host_tensor):
        def pinned(*args):
            tensor = host_tensor(*args).fill_(1)
            self._pinned.add(tensor.untyped_storage())
            return tensor

        return pinned

    def _is_pinned(self, tensor):
        return (
            tensors.storage_of(tensor) in self._pinned
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse
            else False
        )

    def _start_copy(self, target, source):
        self.raise_if_failed()
        if self.graph:
            self.graph.work.append(lambda: target.copy_(source))
        elif self._is_pinned(target):
            self._unfinished.append((self.recorded, target, source.clone()))
        else:
            target.copy_(source)

    def _launching(self, launch):
        def queued_launch(function, place, programs, *args):
            self.raise_if_failed()
            self.launches.append(function.fn.__name__)
            if self.graph:
                self.graph.work.append(lambda: launch(function, place, programs, *args))
                return
            (page,) = (arg.numpy() for arg in args if self._is_pinned(arg))
            before = page.copy()
            launch(function, place, programs, *args)
            for row in (page.view("i8") != before.view("i8")).any(axis=1).nonzero()[0]:
                self._unfinished.append(
                    (self.recorded, torch.from_numpy(page[row]), torch.from_numpy(page[row].copy()))
                )
            page[:] = before

        return queued_launch

    def _counted(self, read):
        def counted(tensor):
            self.waits += not (self._is_pinned(tensor) or tensor._is_zerotensor())
            return read(tensor)

        return counted


class Event:
    def __init__(self, stand_in, is_timed):
        self._device, self.is_timed = stand_in, is_timed

    def record(self, stream):
        self._device.query()
        self._device.recorded += 1
        self.number, self.time_ms = self._device.recorded, time.perf_counter() * 1000
        self._device.run_until(self.number - self._device.lag)

    def query(self):
        self._device.query()
        return self.number <= self._device.complete

    def synchronize(self):
        assert self._device.hangs_after is None, "this would never return"
        self._device.waits += not self.query()
        self._device.run_until(self.number)

    def elapsed_time(self, end):
        assert self.is_timed and end.is_timed and self.query() and end.query()
        return end.time_ms - self.time_ms


class BackwardThread:
    """Runs each backward pass on one other thread, with the caller's dispatch modes, as autograd does for a GPU."""

    def __init__(self, engine):
        self._engine = engine
        self.worker = ThreadPoolExecutor(1, "autograd")

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        # Python cannot hand the state of a compiler or of torch.func to another thread.
        is_transformed = torch._guards.TracingContext.try_get() or torch._C._are_functorch_transforms_active()
        if is_transformed or threading.current_thread().name.startswith("autograd"):
            return self._engine.run_backward(*args, **kwargs)
        self.worker.submit(internals.set_dispatch_modes, internals.dispatch_modes())
        try:
            return self.worker.submit(self._engine.run_backward, *args, **kwargs).result()
        finally:
            self.worker.submit(internals.set_dispatch_modes, []).result()


class StandInGraph(TorchDispatchMode):
    """What a capture has queued. A replay runs those ops again on the same memory, and none of the program's Python.

    Unlike a real capture, this one also runs the ops. So a test compares the replays with the steps after the first.
    """

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})

        def again():
            for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs or {})), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        if func.namespace == "aten" and not func.is_view:
            self.work.append(again)
        return result


def use_stand_in_graphs(monkeypatch, stand_in):
    """Call it before tracing begins. Returns what stands for `torch.cuda.CUDAGraph()`."""

    def capture_begin(graph):
        stand_in.graph = graph.stand_in = StandInGraph().__enter__()

    def capture_end(graph):
        stand_in.graph = graph.stand_in.__exit__(None, None, None)

    def replay(graph):
        with internals.unseen():
            for work in graph.stand_in.work:
                work()

    methods = {method.__name__: method for method in (capture_begin, capture_end, replay)}
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), methods))
    return torch.cuda.CUDAGraph


class Gpu:
    name = "cuda"

    def __init__(self, monkeypatch, kernel="auto"):
        monkeypatch.setenv("TRACER_KERNEL", kernel)

    @contextlib.contextmanager
    def never_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.act, self.head = Net(), nn.ReLU(inplace=True), nn.Linear(2, 3)
        self.choice = Apply(lambda x: x.argmax(-1))

    def forward(self, x):
        x = self.act(self.head(checkpoint(self.net, x, use_reentrant=False)))
        self.choice(x)
        return x


def training(place, how=lambda model: model, make=Mixed):
    """A function that trains, with all that it needs on the device already."""
    torch.manual_seed(0)
    model, batches = make().to(place), iter([batch().to(place) for _ in range(10)])
    called, optimizer = how(model), sgd(model)
    return lambda steps: train(called, steps, optimizer, lambda: next(batches))


def run_on_cpu(finished, level, steps, make=Mixed):
    tracer.set_trace_level(level)
    training("cpu", make=make)(steps)
    return finished()


@contextlib.contextmanager
def no_garbage_collection():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
