"""Starts a private collector: a child process that writes this job's rows to its own directory."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tracer.protocol import endpoints

# By its path, and with -P, so that a user's own collector.py is never taken for it.
_SCRIPT = Path(__file__).parents[2] / "collector" / "private.py"
_MAX_QUICK_DEATHS = 3


class PrivateCollector:
    def __init__(self, directory: Path, stream: str) -> None:
        self._socket = endpoints.runtime_dir() / stream
        self.endpoint = f"ipc://{self._socket}"
        self._command = [sys.executable, "-P", str(_SCRIPT), str(directory), self.endpoint, str(os.getpid())]
        self._quick_deaths = 0
        self._start()

    @property
    def has_failed(self) -> bool:
        return self._quick_deaths >= _MAX_QUICK_DEATHS

    def revive(self) -> None:
        if not self.has_failed and self._process.poll() is not None:
            failed_by_itself = self._process.returncode > 0 and time.monotonic() - self._started_at < 10
            self._quick_deaths = self._quick_deaths + 1 if failed_by_itself else 0
            if not self.has_failed:
                self._start()

    def stop(self) -> None:
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # a stopped one, too, seals what it has
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._socket.unlink(missing_ok=True)

    def _start(self) -> None:
        self._started_at = time.monotonic()
        # A session of its own, so that Ctrl-C spares it until it has the job's last rows.
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
        )
