"""Keeps compiling out of the time of the module, the region or the backward pass in which it happens."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from tracer.adapters.torch import internals
from tracer.adapters.torch.compiled import internals as dynamo
from tracer.adapters.torch.passes import BackwardPasses
from tracer.core.assembly import Core
from tracer.core.patch import Patch


class _Compiling(threading.local):
    is_compiling = False


class CompileTime:
    """Wraps the context in which Dynamo compiles, and stops the clocks for its length."""

    def __init__(self, core: Core, passes: BackwardPasses) -> None:
        self._core = core
        self._passes = passes
        self._now = _Compiling()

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
        core = self._core
        if self._now.is_compiling or not core.settings.timing:
            yield
            return
        # A device's backward pass runs on a thread of its own, and is timed for the thread that called it.
        thread = core.threads.current if internals.running_graph_node() is None else self._passes.node_threads.caller
        timeline = core.steps.current.device_clock if core.steps.current else None
        if timeline:
            core.faults.call("timing", timeline.pause)
        paused_ns = core.faults.call("timing", thread.program_ns)
        self._now.is_compiling = True
        try:
            yield
        finally:
            if timeline:
                core.faults.call("timing", timeline.resume)
            self._now.is_compiling = False
            core.faults.call("timing", thread.leave_out, paused_ns or 0)
