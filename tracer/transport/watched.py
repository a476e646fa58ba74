"""The job's side of its watcher: starts it, tells it where the rows go, and ends it."""

import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from tracer.core import statistics
from tracer.core.place import CurrentPlace
from tracer.protocol import place_file as cell
from tracer.transport.detached import Detached

_SCRIPT = Path(__file__).with_name("watcher.py")


class Watcher:
    def __init__(self, place: CurrentPlace, label: dict[str, Any]) -> None:
        self._place = place
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        try:
            place.share(self._descriptor)
            self.relabel(**label)
            command = [sys.executable, "-P", "-S", str(_SCRIPT), str(os.getpid()), str(self._descriptor)]
            self._process = Detached(command, [self._descriptor])
        except BaseException:
            self._close_file()
            raise

    def relabel(self, **facts: Any) -> None:
        self._place.file.relabel(**facts)

    def stop(self, wants_exit_status: bool) -> None:
        """Python tells no exit handler its exit status, but the C library does. The watcher then stays to report it."""
        self._place.cells[cell.ENDING] = cell.ENDED
        if wants_exit_status and statistics.KERNEL != "numpy":
            from tracer.core import _kernel

            _kernel.report_exit_status(self._descriptor, 8 * cell.ENDING, self._process.pipe)
            self._place.unshare()
            return
        self._process.send_signal(signal.SIGKILL)
        self._process.wait(1)
        self._process.close()
        self._close_file()

    def leave_to_parent(self) -> None:
        """In a forked child, which must not keep the watcher from seeing the job's end."""
        self._place.unshare()
        with contextlib.suppress(OSError):
            os.close(self._process.pipe)

    def _close_file(self) -> None:
        self._place.unshare()
        os.close(self._descriptor)
