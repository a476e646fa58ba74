"""Starts the process that posts notices. It only reads the store, so a slow webhook cannot hold up the collector."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from collector.commands.terminal import complain
from tracer.protocol import control, paths

_WAIT_AT_EXIT_S = 10


def check_url(url: str) -> str:
    """Returns the part of the URL that may be shown. The rest is a secret, which no error quotes either."""
    if not re.fullmatch(r"[!-~]+", url):
        raise ValueError("the URL of --notify is empty, or has a space or a character that needs percent-encoding")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("--notify takes a URL of the form https://HOST[:PORT]/PATH, or the same with http")
    if "@" in parts.netloc:
        raise ValueError("the URL of --notify cannot have a user and a password. Put a token in its path or its query.")
    return f"{parts.scheme}://{parts.netloc}/..."


@contextlib.contextmanager
def posting(store: Path, url: str) -> Iterator[None]:
    """Enter this before the collector takes its first row. What the store has by then gets no notice."""
    setup = dict(store=str(store), url=url, shown=check_url(url), began_ns=_file_time_ns(store), stalls=_stalls(store))
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "analysis.notices"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,  # keeps the URL out of `ps`, and closes even if we are killed
        stdout=subprocess.DEVNULL,
        process_group=0,  # Ctrl-C is for us
    )
    is_ending = threading.Event()

    def watch() -> None:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError, ValueError):
            process.stdin.write(json.dumps(setup).encode() + b"\n")
            process.stdin.flush()
        status = process.wait()
        if not is_ending.is_set():
            complain(
                f"the process that posts notices ended with status {status}. "
                "Restart `collector serve` to get notices again."
            )

    try:
        threading.Thread(target=watch, daemon=True).start()
        yield
    finally:
        is_ending.set()
        _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """It takes a last look at the store, and posts or prints what it still has."""
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()
    try:
        process.wait(_WAIT_AT_EXIT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        complain("the process that posts notices did not end in time, so its last notices may be lost")


def _file_time_ns(store: Path) -> int:
    """The time by the clock of the store's file system, which may be another machine's."""
    with tempfile.TemporaryFile(dir=store) as file:
        return os.fstat(file.fileno()).st_mtime_ns


def _stalls(store: Path) -> dict[str, list[tuple[int, int]]]:
    """For each run, the ranks that are stalled already, with their steps. The collector soon overwrites this."""
    places = {run: control.live_places(store, run) for run in paths.names_in(paths.control_dir(store))}
    return {
        run: [(rank, place["step"]) for rank, place in own.items() if place["is_stalled"]]
        for run, own in places.items()
    }
