"""Starts a private collector: a process that writes this job's rows to its own directory."""

import os
import signal
import sys
import time
from pathlib import Path

from tracer.protocol import endpoints
from tracer.transport.detached import Detached

# By its path, and with -P, so that a user's own collector.py is never taken for it.
_SCRIPT = Path(__file__).parents[2] / "collector" / "private.py"
_MAX_QUICK_DEATHS = 3


class PrivateCollector:
    def __init__(self, directory: Path, stream: str) -> None:
        self._socket = endpoints.runtime_dir() / stream
        self.endpoint = f"ipc://{self._socket}"
        self._command = [sys.executable, "-P", str(_SCRIPT), str(directory), self.endpoint, str(os.getpid())]
        self._quick_deaths = 0
        self._process: Detached | None = Detached(self._command)

    @property
    def has_failed(self) -> bool:
        return self._quick_deaths >= _MAX_QUICK_DEATHS

    def revive(self) -> None:
        if (process := self._process) and process.wait(0):
            is_quick_death = process.has_failed and time.monotonic() - process.started_at < 10
            self._quick_deaths = self._quick_deaths + 1 if is_quick_death else 0
            self._process = None
            process.close()
        if not self._process and not self.has_failed:
            self._process = Detached(self._command)

    def stop(self) -> None:
        if process := self._process:
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGCONT)  # a stopped one, too, seals what it has
            if not process.wait(5):
                process.send_signal(signal.SIGKILL)
                process.wait(5)
            process.close()
        self._socket.unlink(missing_ok=True)
