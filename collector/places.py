"""Keeps the latest place of each live rank in the store's control files, for `collector where`."""

import contextlib
import time
from pathlib import Path
from typing import Any

from tracer.protocol import control
from tracer.protocol.places import Place

_WRITE_EVERY_S = 0.5
_FORGET_AFTER_S = 60.0


class LivePlaces:
    """A rank's sender tells its place with each ping. While the program holds the GIL, its watcher does."""

    def __init__(self, root: Path, writer: int) -> None:
        self._root = root
        self._writer = writer
        self._runs: dict[str, dict[int, Place]] = {}
        self._changed: set[str] = set()
        self._written_at: dict[str, float] = {}

    def take(self, run: str, rank: int, place: dict[str, Any]) -> None:
        self._of(run)[rank] = place | dict(rank=rank, heard_ns=time.time_ns())
        self._changed.add(run)

    def drop(self, run: str, rank: int) -> None:
        """The rank has ended, and the table `places` has its last one."""
        if self._of(run).pop(rank, None):
            self._changed.add(run)

    def of_all_ranks(self, run: str) -> list[Place]:
        self._write(run)
        return list(control.live_places(self._root, run).values())

    def write(self, everything: bool = False) -> None:
        now = time.monotonic()
        for run in list(self._runs):
            age_s = now - self._written_at[run]
            if run in self._changed and (everything or age_s > _WRITE_EVERY_S or not self._runs[run]):
                self._write(run)
            elif age_s > _FORGET_AFTER_S:
                del self._runs[run], self._written_at[run]

    def _of(self, run: str) -> dict[int, Place]:
        if run not in self._runs:  # a rank that has fallen silent keeps its place, also when we are started again
            self._runs[run] = {place["rank"]: place for place in control.read_places(self._root, run, self._writer)}
            self._written_at[run] = time.monotonic() - _WRITE_EVERY_S
        return self._runs[run]

    def _write(self, run: str) -> None:
        places = list(self._of(run).values())
        self._changed.discard(run)
        self._written_at[run] = time.monotonic()
        with contextlib.suppress(OSError):  # the tables' writes report a full disk
            control.write_places(self._root, run, self._writer, places)
