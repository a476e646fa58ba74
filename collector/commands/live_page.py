"""Starts the live page in a process of its own, so that no reader can hold up or crash the collector's loop."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from collector.commands.terminal import complain


@contextlib.contextmanager
def serving(store: Path, port: int) -> Iterator[tuple[str, str]]:
    """Yields the pages' address, and the token that other users need."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise OSError(f"cannot serve the page on port {port}: {cause}. --http 0 takes a free one.") from None
    with listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "analysis.report.live", str(store), str(listener.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,  # closes even if we are killed
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # no progress bars among our messages; an error goes to the reader
            pass_fds=[listener.fileno()],
            process_group=0,  # Ctrl-C is for us
        )
    is_ending = threading.Event()

    def watch() -> None:
        status = process.wait()
        if not is_ending.is_set():
            complain(
                f"the pages' server ended with status {status}. Rows are still written. "
                "Restart `collector serve` to get the pages back."
            )

    with process:
        try:
            threading.Thread(target=watch, daemon=True).start()
            os.setpriority(os.PRIO_PROCESS, process.pid, 10)  # at 19, a busy machine would starve it
            assert process.stdin
            token = secrets.token_urlsafe(24)
            os.write(process.stdin.fileno(), f"{token}\n".encode())  # a command line would show in `ps`
            yield address, token
        finally:
            is_ending.set()
            process.kill()
