"""Starts a private collector: a process that writes this job's rows to its own directory.

It is not the job's child, since a program may call `os.wait()` until it has no children left. A launcher starts it and
exits. The job holds one end of a pipe instead, and the other end closes when the collector ends.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from tracer.protocol import endpoints

# By its path, and with -P, so that a user's own collector.py is never taken for it.
_SCRIPT = Path(__file__).parents[2] / "collector" / "private.py"
_LAUNCHER = """
import os, sys
no_output = (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)
print(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[no_output]))
"""
_MAX_QUICK_DEATHS = 3


class PrivateCollector:
    def __init__(self, directory: Path, stream: str) -> None:
        self._socket = endpoints.runtime_dir() / stream
        self.endpoint = f"ipc://{self._socket}"
        self._command = [sys.executable, "-P", str(_SCRIPT), str(directory), self.endpoint, str(os.getpid())]
        self._quick_deaths = 0
        self._process: _Detached | None = _Detached(self._command)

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
            self._process = _Detached(self._command)

    def stop(self) -> None:
        if process := self._process:
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGCONT)  # a stopped one, too, seals what it has
            if not process.wait(5):
                process.send_signal(signal.SIGKILL)
                process.wait(5)
            process.close()
        self._socket.unlink(missing_ok=True)


class _Detached:
    """A process that is not our child. Its last argument is its end of the pipe, to which it writes if it fails."""

    def __init__(self, command: list[str]) -> None:
        self.started_at = time.monotonic()
        self.has_failed = False
        self._pipe, other_end = os.pipe()
        try:
            # A session of its own, so that Ctrl-C spares it until it has the job's last rows.
            launcher = subprocess.run(
                [sys.executable, "-P", "-S", "-c", _LAUNCHER, *command, str(other_end)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                pass_fds=[other_end],
                start_new_session=True,
                check=True,
            )
            self._pid = int(launcher.stdout)
        except BaseException:
            os.close(self._pipe)
            raise
        finally:
            os.close(other_end)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether it has ended."""
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        while poller.poll(timeout_s * 1000):
            if not os.read(self._pipe, 1):
                return True
            self.has_failed = True
        return False

    def send_signal(self, number: int) -> None:
        if not self.wait(0):  # or else another process may have its number by now
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def close(self) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, os.WNOHANG)  # process 1 of a container adopts every orphan
        os.close(self._pipe)
