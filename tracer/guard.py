"""Keeps a fault of our own from reaching the program through a public call, or an exit, signal or fork callback."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tracer.protocol.text import printable

if TYPE_CHECKING:
    from tracer.core.assembly import Core
    from tracer.session import Session


def current_session() -> "Session | None":
    """Does not import `tracer.session`, which loads NumPy and ZeroMQ."""
    return getattr(sys.modules.get("tracer.session"), "current", None)


@contextlib.contextmanager
def guard(
    feature: str = "tracing", core: "Core | None" = None, passing: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """An exception ends the block, switches `feature` off, and is said once and stored. Strict mode lets it through.

    `core` is that of the current session unless one is given. `passing` lists the types that the block raises for
    the program's own mistakes. Check arguments before the block where that is possible.
    """
    try:
        yield
    except passing:
        raise
    except Exception as error:
        if core is None and (session := current_session()):
            core = session.core
        if _is_strict(core) or _came_from_signal_handler(error):
            raise
        _report(core, feature, error)


def _is_strict(core: "Core | None") -> bool:
    if core:
        return core.settings.strict
    return os.environ.get("TRACER_STRICT", "").strip().lower() in ("1", "true")


def _came_from_signal_handler(error: Exception) -> bool:
    """Python runs the program's handlers inside whatever code is running, and a timeout is often one that raises."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def _report(core: "Core | None", feature: str, error: Exception) -> None:
    if core:
        with contextlib.suppress(Exception):  # the fault may lie in the core itself
            core.faults.report(feature, error)
            return
    message = printable(f"{feature} failed: {type(error).__name__}: {error}")
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed or None
        sys.stderr.write(f"tracer: {message}. Training goes on; TRACER_STRICT=1 shows the traceback.\n")
