"""Keeps compiling out of the time of the module, the region or the backward pass in which it happens."""

import contextlib
import threading
from collections.abc import Callable, Iterator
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
        faults = self._core.faults
        resume = None if self._now.is_compiling else faults.call("timing", self._pause)
        try:
            yield
        finally:
            if resume:
                self._now.is_compiling = False
                faults.call("timing", resume)

    def _pause(self) -> Callable[[], None] | None:
        """Returns the function that starts the clocks again, if any were running."""
        core = self._core
        if not core.settings.timing:
            return None
        # A device's backward pass runs on a thread of its own, and is timed for the thread that called it.
        thread = core.threads.current if internals.running_graph_node() is None else self._passes.node_threads.caller
        timeline = core.steps.current.device_clock if core.steps.current else None
        if timeline:
            timeline.pause()
        paused_ns = thread.program_ns()
        self._now.is_compiling = True

        def resume() -> None:
            if timeline:
                timeline.resume()
            thread.leave_out(paused_ns)

        return resume
