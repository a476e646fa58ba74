"""Where a run's rows go: chooses the collector, and tells the user how it is doing."""

import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tracer.core.notes import Notes, say
from tracer.core.settings import Settings
from tracer.protocol import endpoints, keys, paths, ranks
from tracer.transport.link import Link, Stream
from tracer.transport.private import PrivateCollector

AWAY_AFTER_S = 3.0
_PRIVATE_AWAY_AFTER_S = 10.0
_PRIVATE_START_S = 30.0  # on a busy machine
_STALL_S = 1.5
"""A longer gap between two checks means that this process was suspended, or that the program held the GIL."""


class Destination:
    def __init__(self, settings: Settings, notes: Notes, stream: Stream, name: str | None) -> None:
        self._notes, self._stream, self._name = notes, stream, name
        self._is_shared = stream.join is not None
        self._is_chosen = bool(settings.dir or settings.collector)
        self.trouble: str | None = None
        """Why the collector could not write, as of its last answer."""
        self.is_announced = self._has_said_alarm = False
        self.dir: Path | None = None
        """The store, which only a daemon's answer can tell."""
        self._private: PrivateCollector | None = None
        self.endpoint = self._choose(settings)
        self._away_after_s = _PRIVATE_START_S if self._private else AWAY_AFTER_S
        self._checked_at = time.monotonic()
        self._stalled_until = -AWAY_AFTER_S

    def label(self) -> dict[str, Any]:
        """For a spool, so that `collector deliver` finds the way."""
        return dict(collector=None if self._private else self.endpoint, store=self.dir and str(self.dir))

    def dir_flag(self) -> str:
        """What a command needs to find the store."""
        return f" --dir {shlex.quote(str(self.dir))}" if self._is_chosen and self.dir else ""

    def is_at(self, directory: Path) -> bool:
        # On another host, the same path is the same directory only if the run shows in it.
        is_same_path = self.dir is not None and self.dir.resolve() == directory.resolve()
        return is_same_path and (not self.endpoint.startswith("tcp") or (directory / "_live").is_dir())

    def announce(self, host: str | None = None) -> None:
        name = f" ({self._name})" if self._name else ""
        rank = f"rank {self._stream.rank} of " if self._is_shared else ""
        say(f"{rank}run {self._stream.run}{name} goes to {self.dir}" + (f" on {host}" if host else ""))
        self.is_announced = True

    def is_away(self, link: Link) -> bool:
        if self._private and self._private.has_failed:
            return True
        return time.monotonic() - link.heard_at > self._away_after_s

    def check(self, link: Link, is_ending: bool) -> None:
        if self._private:
            self._private.revive()
        now = time.monotonic()
        if now - self._checked_at > _STALL_S:
            self._stalled_until = now
        self._checked_at = now
        has_had_time_to_answer = now - self._stalled_until > AWAY_AFTER_S  # it answers only when we ask
        if link.connection.is_turned_away:
            self._notes.once(
                "turned away",
                f"the collector at {self.endpoint} refuses this job: {keys.TOKEN_VARIABLE} is missing or wrong. "
                "Paste the line that `collector serve --listen` printed. The rows are kept.",
            )
        elif self.is_away(link) and has_had_time_to_answer and not is_ending and not self.trouble:
            where = "the private collector" if self._private else f"the collector at {self.endpoint}"
            self._notes.once(
                "away",
                f"{where} is not accepting rows. "
                f"The job keeps the rows of run {self._stream.run}, and will send them when it can.",
            )

    def hear(self, status: dict[str, Any], on_store: Callable[[str, str | None], None]) -> None:
        """`on_store` gets the store and its host, when they are first heard of and when they change."""
        # A refusal may come from a collector that never gets a row.
        is_news = not self.is_announced or (status["type"] == "status" and Path(status["dir"]) != self.dir)
        if is_news and not self._stream.join and "dir" in status:
            self.dir = Path(status["dir"])
            host = status["host"] if self.endpoint.startswith("tcp") else None
            on_store(status["dir"], host)
            self.announce(host)
        self.trouble = status.get("trouble")
        self._away_after_s = min(self._away_after_s, _PRIVATE_AWAY_AFTER_S)
        if self.trouble:
            self._notes.once("collector in trouble", f"the collector {self.trouble}")
            self._away_after_s = AWAY_AFTER_S
        if status.get("alarm") and not self._has_said_alarm:  # one that the collector has found, and stored
            self._has_said_alarm = True
            say(status["alarm"])
        if refusal := status.get("refusal"):
            self._notes.once("refused", f"the collector refused a message: {refusal}")

    def close(self) -> None:
        if self._private:
            self._private.stop()

    def _choose(self, settings: Settings) -> str:
        if settings.collector:
            return settings.collector
        if not settings.dir and endpoints.is_daemon_running():
            return endpoints.daemon_endpoint()
        self.dir = settings.home
        paths.check_writable(self.dir)
        if (stream := self._stream).join:
            stream.run, stream.rank, _ = ranks.assign_rank(self.dir, stream.join, ranks.Assignment(**stream.address()))
            stream.join = None
        self._private = PrivateCollector(self.dir, stream.stream)
        return self._private.endpoint
