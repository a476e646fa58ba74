"""What the tracer keeps for each thread: the calls in progress, and a clock that leaves the tracer's time out."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from time import perf_counter_ns
from types import FrameType
from typing import Any, Protocol

from tracer.core.calls import Call
from tracer.core.makers import Makers
from tracer.core.place import CurrentPlace


class Log(Protocol):
    """An `EventLog`."""

    state: tuple[object, ...]

    def close(self) -> None: ...


class ThreadState:
    """One thread's state. `Threads` keeps one for each thread.

    Its program clock stands still while the tracer works. A hook begins with `paused_ns = thread.program_ns()` and ends
    with `thread.resume(paused_ns)`. One such pair inside another counts once.
    """

    __slots__ = (
        "__weakref__",
        "_counted_ns",
        "ignores_hooks",
        "log",
        "makers",
        "ops",
        "place",
        "running_call",
        "tracer_ns",
    )

    def __init__(self, place: CurrentPlace) -> None:
        self.place = place
        """The process has one, which shows the latest event of any thread."""
        self.running_call: Call | None = None
        self.log: Log | None = None
        """While it is open, the step does not yet know of the calls in it."""
        self.ignores_hooks = False
        """True while code runs whose calls are no nodes: an observer's, or the inside of a compiled function."""
        self.tracer_ns = 0
        """How far the program clock is behind the real one."""
        self.makers = Makers[Call]()
        self.ops: Any = None
        """An adapter's own state of this thread's ops."""
        self._counted_ns = 0

    def program_ns(self) -> int:
        return perf_counter_ns() - self.tracer_ns

    def resume(self, paused_ns: int) -> None:
        """Sets the program clock back to `paused_ns`. The time since then was the tracer's."""
        self.tracer_ns = perf_counter_ns() - paused_ns

    def leave_out(self, paused_ns: int) -> None:
        """Like `resume`, for time that is neither a node's nor the tracer's, such as that of compiling."""
        elapsed_ns = self.program_ns() - paused_ns
        self.tracer_ns += elapsed_ns
        self._counted_ns += elapsed_ns

    def take_cost_ns(self) -> int:
        before_ns, self._counted_ns = self._counted_ns, self.tracer_ns
        return self._counted_ns - before_ns

    def close_log(self) -> None:
        log, self.log = self.log, None
        if log:
            log.close()

    def innermost(self, frame: FrameType | None) -> Call | None:
        """The call that `frame` runs in, for code that is about to add one of its own. Forgets calls that a
        KeyboardInterrupt ended, since no hook reports it."""
        if self.log:
            self.close_log()
        call = self.running_call
        while call and call.frame:
            wanted, seen = call.frame, frame
            while seen and seen is not wanted:
                seen = seen.f_back
            if seen:
                break
            call.frame = None
            call = self.running_call = call.parent
        return call


class _Local(threading.local):
    def __init__(self, everyone: set[weakref.ref[ThreadState]], place: CurrentPlace) -> None:
        self.state = ThreadState(place)
        everyone.add(weakref.ref(self.state, everyone.discard))


class Threads:
    """Gives each thread its `ThreadState`."""

    def __init__(self) -> None:
        self.place = CurrentPlace()
        self._everyone: set[weakref.ref[ThreadState]] = set()
        self.local = _Local(self._everyone, self.place)
        """`local.state` is `current` without the cost of a property, for code that runs for each node."""

    @property
    def current(self) -> ThreadState:
        return self.local.state

    def take_cost_ns(self) -> int:
        """The time that the tracer has taken from all threads since the last call."""
        cost_ns = 0
        for reference in tuple(self._everyone):
            state = reference()
            cost_ns += state.take_cost_ns() if state else 0
        return max(cost_ns, 0)

    def forget_calls(self) -> None:
        """For when the hooks are removed, so that the calls in progress will not report their end."""
        self.local = _Local(self._everyone, self.place)

    @contextlib.contextmanager
    def hiding_calls(self) -> Iterator[None]:
        local = self.local
        self.forget_calls()
        try:
            yield
        finally:
            self.local = local
