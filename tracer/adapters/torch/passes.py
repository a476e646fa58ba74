"""The backward passes that are running."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import CodeType

from tracer.adapters.torch import internals
from tracer.adapters.torch.backward_timing import Stopwatch
from tracer.adapters.torch.node_threads import NodeThreads
from tracer.core.threads import ThreadState


class BackwardPasses:
    """The hook around the autograd engine keeps this up to date. The hooks that run inside a pass read it."""

    def __init__(self, node_threads: NodeThreads) -> None:
        self.running = 0
        """How many passes are running, on any thread."""
        self.entry_code: CodeType | None = None
        """The code of the function of ours that started the latest pass. Frames above it belong to the pass."""
        self.node_threads = node_threads
        self._stopwatches: dict[int, Stopwatch] = {}
        self._on_failure: list[Callable[[], None]] = []

    def enter(self, entry_code: CodeType) -> None:
        self.running += 1
        self.entry_code = entry_code

    def leave(self) -> None:
        self.running -= 1

    @contextlib.contextmanager
    def replaying(self, thread: ThreadState) -> Iterator[None]:
        """For checked mode's own pass through a compiled region's ops, which may come inside one of the program's."""
        entry_code = self.entry_code
        self.enter(internals.plain_grad.__code__)
        try:
            with self.node_threads.called_by(thread):
                yield
        finally:
            self.leave()
            self.entry_code = entry_code

    def time_with(self, stopwatch: Stopwatch) -> None:
        self._stopwatches[threading.get_ident()] = stopwatch

    def stopwatch(self) -> Stopwatch | None:
        """A device's backward pass runs on a thread of its own, which gets the stopwatch of any other."""
        return self._stopwatches.get(threading.get_ident()) or next(iter(self._stopwatches.values()), None)

    def stop_timing(self) -> None:
        stopwatch = self._stopwatches.pop(threading.get_ident(), None)
        if stopwatch:
            stopwatch.stop()

    def undo_on_failure(self, undo: Callable[[], None]) -> None:
        """For the work of a node's pre-hook, since its post-hook does not run if the pass raises."""
        self._on_failure.append(undo)

    def undo(self, undo: Callable[[], None]) -> None:
        self._on_failure.remove(undo)
        undo()

    def undo_all(self) -> None:
        while self._on_failure:
            self._on_failure.pop()()
