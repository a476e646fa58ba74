"""Ends the run however the process ends."""

import atexit
import contextlib
import multiprocessing.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tracer.core import statistics
from tracer.core.provenance import Ending

if _HAS_KERNEL := statistics.KERNEL != "numpy":
    from tracer.core import _kernel

_TERMINATED = Ending(reason="terminated", outcome="stopped")
_WAIT_FOR_MAIN_THREAD_S = 1.0
_SAVE_FOR_S = 5.0


class _Held(threading.local):
    """For each thread, though Python runs signal handlers only on the main one."""

    depth = 0
    signal: int | None = None


_held = _Held()
_is_terminating = False


@contextlib.contextmanager
def holding_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP wait for the end of the block. Our handler could not save a run that is half open or closed.

    A `multiprocessing.Pool` sends SIGTERM just as its workers are ending their runs.
    """
    _held.depth += 1
    try:
        yield
    finally:
        _held.depth -= 1
        if not _held.depth and (number := _held.signal):
            _held.signal = None
            signal.raise_signal(number)


def is_terminating() -> bool:
    """True once a signal is waiting to end the process."""
    return _is_terminating


def ending_as_asked() -> Ending:
    """For `tracer.finish()`, which a `finally` block also calls while an exception is on its way out."""
    error = sys.exception()
    if isinstance(error, KeyboardInterrupt):
        return _interrupted(error)
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return Ending(reason=type(error).__name__, outcome="failed", error=error)
    return Ending()


def _interrupted(error: KeyboardInterrupt) -> Ending:
    return Ending(reason="interrupted", outcome="stopped", error=error)


class Exits:
    def __init__(self, finish: Callable[[float | None, Ending], object], flush: Callable[[], object]) -> None:
        """Both callbacks guard against their own faults. `finish` takes a timeout."""
        self._finish = finish
        self._flush = flush
        self._was_signalled = False
        atexit.register(self._at_exit)
        # A multiprocessing child leaves by os._exit, and runs only these.
        self._finalizer: multiprocessing.util.Finalize | None = None
        self._pid: int | None = os.getpid()
        self._add_finalizer()
        # A fork server's child is armed while it starts, before it knows that it is a child.
        multiprocessing.util.register_after_fork(self, Exits._add_finalizer)
        for number in _replace_handlers(signal.SIG_DFL, self._on_signal):
            if _HAS_KERNEL:
                _kernel.notice_signal(number)

    def remove(self) -> None:
        self._pid = None
        atexit.unregister(self._at_exit)
        if self._finalizer:
            self._finalizer.cancel()
        _replace_handlers(self._on_signal, signal.SIG_DFL)

    def end_if_signal_waits(self) -> None:
        """The sender's thread calls this a few times a second.

        A main thread that is blocked in C code, as in a collective, runs no handler. Another thread then ends the run
        and the process, which would have ended at once if we had no handler.
        """
        if _HAS_KERNEL and (number := _kernel.take_signal(_WAIT_FOR_MAIN_THREAD_S)):
            threading.Thread(target=self._end_from_thread, args=(number,), name="tracer-ending", daemon=True).start()

    def _end_from_thread(self, number: int) -> None:
        global _is_terminating
        _is_terminating = True
        try:
            self._finish(_SAVE_FOR_S, _TERMINATED)
        finally:
            _kernel.end_by_signal(number)

    def _end(self, ending: Ending) -> None:
        self._finish(None, ending)

    def _add_finalizer(self) -> None:
        if multiprocessing.parent_process() is not None and self._pid == os.getpid():
            self._finalizer = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def _at_exit(self) -> None:
        # At a prompt, an uncaught exception did not end the program.
        error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        if isinstance(error, Exception):
            self._end(Ending("crashed", type(error).__name__, "stopped" if self._was_signalled else "failed", error))
        elif isinstance(error, KeyboardInterrupt):
            self._end(_interrupted(error))
        elif self._was_signalled:
            self._end(Ending(outcome="stopped"))
        elif isinstance(error, SystemExit) and error.code:  # only a multiprocessing child's exit handler sees it
            status = error.code if isinstance(error.code, int) else 1
            self._end(Ending(reason=f"exit status {status}", outcome="failed", error=error))
        else:
            self._end(Ending(awaits_status=True))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        global _is_terminating
        if _HAS_KERNEL:
            _kernel.take_signal(0)
        if signal.getsignal(number) != self._on_signal:
            self._was_signalled = True
            if not _held.depth:
                self._flush()  # a later handler (Lightning's) calls ours, and ends the program in its own way
            return
        _is_terminating = True
        if _held.depth:
            _held.signal = number
            return
        with holding_signals():  # a launcher and a scheduler may each send one
            try:
                self._end(_TERMINATED)
            finally:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)


def _replace_handlers(old: Any, new: Any) -> list[int]:
    """Returns the signals whose handler was `old`. Only the main thread can replace one."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers: list[int] = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(number) == old
    ]
    for number in numbers:
        signal.signal(number, new)
    return numbers
