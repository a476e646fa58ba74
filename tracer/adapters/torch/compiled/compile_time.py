"""Keeps compiling out of the time of the module, the region or the backward pass in which it happens."""

import contextlib
import threading
from collections.abc import Iterator
from time import perf_counter_ns
from typing import Any

from tracer.adapters.torch import internals
from tracer.adapters.torch.compiled import internals as dynamo
from tracer.adapters.torch.loop import Loop
from tracer.core.patch import Patch
from tracer.core.recorder import Recorder


class _ThreadState(threading.local):
    is_compiling = False


class CompileTime:
    def __init__(self, recorder: Recorder, loop: Loop) -> None:
        self._recorder = recorder
        self._loop = loop
        self._thread = _ThreadState()

    def install(self) -> Patch:
        return Patch(*dynamo.COMPILATION_CONTEXT, self._wrap)

    def _wrap(self, compiling: Any) -> Any:
        @contextlib.contextmanager
        def untimed(*args: Any, **kwargs: Any) -> Iterator[None]:
            with self._left_out(), compiling(*args, **kwargs):
                yield

        return untimed

    @contextlib.contextmanager
    def _left_out(self) -> Iterator[None]:
        recorder = self._recorder
        if self._thread.is_compiling or not recorder.settings.timing:
            yield
            return
        # A device's backward pass runs on a thread of its own, and is timed for the thread that called it.
        lane = recorder.lanes.lane if internals.running_graph_node() is None else self._loop.threads.caller
        if timeline := recorder.timeline:
            recorder.guarded("timing", timeline.pause)
        began_ns = perf_counter_ns() - lane.own_ns
        self._thread.is_compiling = True
        try:
            yield
        finally:
            if timeline:
                recorder.guarded("timing", timeline.resume)
            self._thread.is_compiling = False
            recorder.guarded("timing", recorder.meter.leave_out, lane, perf_counter_ns() - lane.own_ns - began_ns)
