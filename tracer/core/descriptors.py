"""A program can run out of file descriptors for a while. That is no fault of ours, and it passes."""

import contextlib
import errno
import os

_SPARE = 24
"""A little more than a sender, its watcher and the start of a private collector take together."""


def is_shortage(error: BaseException) -> bool:
    """Also takes ZeroMQ's errors, which have an `errno` and are no OSError."""
    return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)


def check_spare() -> None:
    """Raises OSError unless some descriptors are free. ZeroMQ aborts the process if it runs out as it starts."""
    with contextlib.ExitStack() as opened:
        for _ in range(_SPARE):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
