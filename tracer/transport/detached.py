"""Starts a process that is not the job's child, since a program may call `os.wait()` until it has no children left.

A launcher starts it and exits. The job holds one end of a pipe instead, and the other end closes when the process ends.
"""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence

_LAUNCHER = """
import os, sys
no_output = (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)
print(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[no_output]))
"""


class Detached:
    """A process that is not our child. Its last argument is its end of the pipe, to which it writes if it fails."""

    def __init__(self, command: list[str], descriptors: Sequence[int] = ()) -> None:
        self.started_at = time.monotonic()
        self.has_failed = False
        self.pipe, other_end = os.pipe()
        try:
            # A session of its own, so that Ctrl-C spares it until it has the job's last rows.
            launcher = subprocess.run(
                [sys.executable, "-P", "-S", "-c", _LAUNCHER, *command, str(other_end)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                pass_fds=[other_end, *descriptors],
                start_new_session=True,
                check=True,
            )
            self._pid = int(launcher.stdout)
        except BaseException:
            os.close(self.pipe)
            raise
        finally:
            os.close(other_end)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether it has ended."""
        poller = select.poll()
        poller.register(self.pipe, select.POLLIN)
        while poller.poll(timeout_s * 1000):
            if not os.read(self.pipe, 1):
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
        os.close(self.pipe)
