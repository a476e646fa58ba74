"""The thread that takes one process's rows to its collector, so that training never waits."""

import os
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tracer.core import provenance
from tracer.core.notes import say
from tracer.core.recorder import Recorder
from tracer.core.system import SystemSampler
from tracer.protocol import endpoints, paths
from tracer.protocol.messages import CHUNK_BYTES, covers
from tracer.transport.batcher import Batcher
from tracer.transport.link import Link, Stream
from tracer.transport.outbox import Outbox
from tracer.transport.private import PrivateCollector
from tracer.transport.spool import Spool

_DRAIN_EVERY_S = 0.25
_SAMPLE_EVERY_S = 1.0
_AWAY_AFTER_S = 3.0
_PRIVATE_AWAY_AFTER_S = 30.0  # it may still be starting, on a busy machine


class Sender:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        settings = recorder.settings
        self.stream = Stream(provenance.new_run_id(), os.urandom(8).hex(), 0)
        self.dir: Path | None = None
        """The store, which only a remote collector's answer can tell."""
        self._private: PrivateCollector | None = None
        self._endpoint = self._choose_collector()
        self._away_after_s = _PRIVATE_AWAY_AFTER_S if self._private else _AWAY_AFTER_S

        label = dict(vars(self.stream), collector=None if self._private else self._endpoint)
        spool = Spool(paths.spool_dir(settings.home) / self.stream.stream, label)
        self._outbox = Outbox(spool, settings.memory_limit, settings.spool_limit)
        self._link = Link(self._endpoint, self.stream, self._outbox, self._on_status)
        self._batcher = Batcher(recorder.rows, recorder.notes, self._outbox, self._link.wake)
        recorder.rows.add_tensor = self._batcher.add_tensor
        recorder.rows.add("runs", provenance.first_row(settings.run))
        self.apply()
        if self.dir:
            self._announce()
        self._ending = self._stopping = False
        self._sampler = SystemSampler()
        # A daemon thread, since Python joins any other before `atexit` could stop it.
        self._thread = threading.Thread(target=self._run, name="tracer-sender", daemon=True)
        self._thread.start()

    def apply(self) -> None:
        settings = self._recorder.settings
        self._outbox.memory_limit, self._outbox.spool_limit = settings.memory_limit, settings.spool_limit
        self._batcher.wait_for_room = self._wait_for_room if settings.when_full == "block" else None

    def identity(self) -> tuple[str, int]:
        is_found_by_itself = not self._recorder.settings.dir and not self._recorder.settings.collector
        where = "" if is_found_by_itself or not self.dir else f" --dir {shlex.quote(str(self.dir))}"
        return self.stream.run + where, self.stream.rank

    def at_step(self) -> None:
        if self._batcher.wait_for_room:
            self._wait_for_room("values")

    def flush(self, timeout_s: float | None) -> bool:
        """With no timeout, waits for as long as a collector is at work."""
        self._batcher.drain(wait=True)
        wanted = self._link.seal = dict(self._outbox.last)
        self._link.wake()
        started_at = time.monotonic()
        if timeout_s is None:
            return self._wait(lambda: covers(self._link.sealed, wanted), self._is_away)
        return self._wait(lambda: covers(self._link.sealed, wanted), lambda: time.monotonic() - started_at >= timeout_s)

    def close(self, state: str, reason: str | None, timeout_s: float | None) -> bool:
        self._recorder.rows.add("runs", provenance.last_row(state, reason))
        self._ending = True
        self._sample()
        try:
            return self.flush(timeout_s)
        finally:  # also after a second Ctrl-C
            self._stopping = True
            self._link.wake()
            self._thread.join(5)
            self._batcher.drain(wait=True)
            if not self._thread.is_alive():
                self._link.close()
            if self._private:
                self._private.stop()
            self._leave_spool()

    def _choose_collector(self) -> str:
        settings = self._recorder.settings
        if settings.collector:
            return settings.collector
        if not settings.dir and (directory := endpoints.daemon_dir()):
            self.dir = directory
            return endpoints.daemon_endpoint()
        self.dir = settings.home
        paths.check_writable(self.dir)
        self._private = PrivateCollector(self.dir, self.stream.stream)
        return self._private.endpoint

    def _announce(self, host: str | None = None) -> None:
        name = f" ({self._recorder.settings.run})" if self._recorder.settings.run else ""
        say(f"run {self.stream.run}{name} goes to {self.dir}" + (f" on {host}" if host else ""))

    def _run(self) -> None:
        try:
            drain_at, sample_at = 0.0, time.monotonic() + _SAMPLE_EVERY_S
            while not self._stopping:
                now = time.monotonic()
                if now >= sample_at and not self._ending:
                    sample_at = now + _SAMPLE_EVERY_S
                    self._sample()
                if now >= drain_at:
                    drain_at = now + _DRAIN_EVERY_S
                    self._check_collector()
                    self._batcher.drain(wait=False)
                self._link.exchange(max(drain_at - time.monotonic(), 0))
        except Exception as error:
            self._recorder.fault("tracing", error)

    def _sample(self) -> None:
        step = self._recorder.steps.current
        self._recorder.rows.add("system", self._sampler.sample(step.number if step else 0))

    def _check_collector(self) -> None:
        if self._private:
            self._private.revive()
        if self._is_away() and not self._ending:
            where = "the private collector" if self._private else f"the collector at {self._endpoint}"
            self._recorder.notes.once(
                "away", f"{where} takes no rows just now; run {self.stream.run} keeps them for it."
            )

    def _is_away(self) -> bool:
        if self._private and self._private.has_failed:
            return True
        return time.monotonic() - self._link.heard_at > self._away_after_s

    def _on_status(self, status: dict[str, Any]) -> None:
        if self.dir is None and "dir" in status:
            self.dir = Path(status["dir"])
            self._announce(status["host"] if self._endpoint.startswith("tcp") else None)
        if trouble := status.get("trouble"):
            self._recorder.notes.once("collector in trouble", f"the collector {trouble}")
            self._away_after_s = _AWAY_AFTER_S
        if refusal := status.get("refusal"):
            self._recorder.notes.once("refused", f"the collector refused a message: {refusal}")

    def _wait_for_room(self, table: str) -> None:
        outbox = self._outbox
        self._wait(lambda: outbox.is_empty or outbox.has_room(table, CHUNK_BYTES), lambda: False)

    def _wait(self, is_done: Callable[[], bool], give_up: Callable[[], bool]) -> bool:
        with self._outbox.changed:
            while not is_done() and not give_up() and self._thread.is_alive():
                self._outbox.changed.wait(0.05)
        return is_done()

    def _leave_spool(self) -> None:
        spool = self._outbox.spool
        if self._outbox.is_empty:
            spool.remove()
            return
        if lost := self._outbox.spill_all():
            say(f"{lost} batches of run {self.stream.run} are lost: no collector took them, nor did {spool.directory}")
        if spool.size_bytes:
            say(
                f"no collector has the last rows of run {self.stream.run} yet. To deliver them later:\n"
                f"  collector deliver {shlex.quote(str(spool.directory))}"
            )
