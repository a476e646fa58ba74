"""The thread that takes one process's rows to its collector, so that training never waits."""

import contextlib
import os
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tracer.core import provenance
from tracer.core.launch import Launch, find_launch
from tracer.core.notes import say
from tracer.core.orders import Orders
from tracer.core.recorder import Recorder
from tracer.core.rows import Row
from tracer.core.system import SystemSampler
from tracer.protocol import endpoints, keys, paths, seats
from tracer.protocol.messages import covers
from tracer.transport import introduction
from tracer.transport.batcher import Batcher
from tracer.transport.link import Link, Stream
from tracer.transport.local_copy import LocalCopy
from tracer.transport.outbox import Outbox
from tracer.transport.private import PrivateCollector
from tracer.transport.spool import Spool

_DRAIN_EVERY_S = 0.25
_SAMPLE_EVERY_S = 1.0
_AWAY_AFTER_S = 3.0
_PRIVATE_AWAY_AFTER_S = 10.0
_PRIVATE_START_S = 30.0  # on a busy machine
_LAST_CHANCE_S = 1.0
"""Even for a collector that seems away: it may be we who were suspended."""
_DRAIN_WHILE_AWAY_EVERY_S = 10.0
"""Or sooner, if rows pile up. Days of tiny batches would cost more memory and time than their rows."""


class Sender:
    def __init__(self, recorder: Recorder, orders: Orders) -> None:
        self._recorder = recorder
        self._orders = orders
        settings = recorder.settings
        self._launch = launch = find_launch()
        self._name = settings.run or launch.name
        seat = launch.join["key"] if launch.join and launch.join["named"] else None
        self.stream = Stream(launch.run, os.urandom(8).hex(), launch.rank, launch.join, seat)
        self._opened_at = time.monotonic()
        self._is_announced = self._is_in_trouble = self._is_blocked = self._is_broken = False
        self._blocked_s = 0.0
        self._splits = 0
        self.dir: Path | None = None
        """The store, which only a daemon's answer can tell."""
        self._private: PrivateCollector | None = None
        self._endpoint = self._choose_collector()
        self._away_after_s = _PRIVATE_START_S if self._private else _AWAY_AFTER_S

        label = dict(vars(self.stream), collector=None if self._private else self._endpoint)
        label.update(store=self.dir and str(self.dir))
        spool = Spool(paths.spool_dir(settings.home) / self.stream.stream, label)
        self._outbox = Outbox(spool, settings.memory_limit, settings.spool_limit)
        self._link = Link(self._endpoint, self.stream, self._outbox, self._on_status)
        self._link.report = lambda: dict(name=self._name, blocked=self._is_blocked, **orders.report)
        self._batcher = Batcher(recorder.rows, recorder.notes, self._outbox, self._link.wake)
        recorder.rows.add_tensor = self._batcher.add_tensor
        recorder.keep_record = self._keep_record
        self._workers = 0
        self._local_copy: LocalCopy | None = None
        self._first_row = provenance.first_row(self._name)
        recorder.rows.add("runs", self._first_row)
        self.apply()
        if self.dir:
            self._announce()
        self._ending = self._stopping = False
        self._sampler = SystemSampler()
        self._drain_at, self._drained_at, self._sample_at = 0.0, 0.0, time.monotonic() + _SAMPLE_EVERY_S
        self._standing_in = threading.Lock()
        # A daemon thread, since Python joins any other before `atexit` could stop it.
        self._thread = threading.Thread(target=self._run, name="tracer-sender", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts none once the main thread has ended
            self._thread.start()

    def whereabouts(self) -> tuple[str, Path | None]:
        """The run's id and its store. A daemon tells the store, and a shared run's id, so it gets a moment."""
        self._wait(lambda: self._is_announced, lambda: time.monotonic() - self._opened_at > _AWAY_AFTER_S)
        return self.stream.run, self.dir

    def place_for_worker(self) -> Launch:
        """The next rank above the launch's own that no other rank's worker gets."""
        self._workers += 1
        size = max(self._launch.size, self.stream.rank + 1)
        return Launch(self.whereabouts()[0], self.stream.rank + size * self._workers, size, None, self._name)

    def apply(self) -> None:
        settings = self._recorder.settings
        self._batcher.tensor_limit = settings.tensor_limit // self._launch.size
        self._outbox.memory_limit, self._outbox.spool_limit = settings.memory_limit, settings.spool_limit
        self._batcher.wait_for_room = self._wait_for_room if settings.when_full == "block" else None

    def identity(self) -> tuple[str, int]:
        is_found_by_itself = not self._recorder.settings.dir and not self._recorder.settings.collector
        where = "" if is_found_by_itself or not self.dir else f" --dir {shlex.quote(str(self.dir))}"
        return self.stream.run + where, self.stream.rank

    def at_step(self) -> None:
        if self._batcher.wait_for_room:
            self._wait_for_room("values", 0)
        if not self._thread.is_alive():
            self._stand_in(0)

    def drain(self) -> None:
        self._batcher.drain(wait=True)

    def stop_dropping(self) -> None:
        """Before the last row of `steps` is written, so that it counts every drop."""
        self.drain()
        self._batcher.keeps_all = True

    def flush(self, timeout_s: float | None) -> bool:
        """With no timeout, waits for as long as a collector is at work."""
        started_at = time.monotonic()

        def give_up() -> bool:
            waited_s = time.monotonic() - started_at
            return waited_s >= _LAST_CHANCE_S and self._is_away() if timeout_s is None else waited_s >= timeout_s

        while True:
            splits = self._splits
            self._batcher.drain(wait=True)
            self._link.seal = dict(self._outbox.last)
            self._link.wake()
            is_sealed = self._wait(lambda: covers(self._link.sealed, self._link.seal), give_up)
            if not is_sealed or splits == self._splits:  # a split adds rows
                return is_sealed

    def close(self, state: str, reason: str | None, timeout_s: float | None) -> bool:
        self._recorder.rows.add("runs", provenance.last_row(state, reason))
        if self._local_copy:
            self._keep_record(dict(runs=[provenance.last_row(state, reason)]))
        self._ending = self._outbox.has_last_row = True
        self._sample()
        if dropped := self._batcher.dropped:
            counts = ", ".join(f"{count:,} of `{table}`" for table, count in dropped.most_common())
            self._recorder.notes.once("dropped in all", f"rank {self.stream.rank} dropped rows: {counts}.")
        if self._blocked_s >= 1:
            message = f"rank {self.stream.rank} waited {self._blocked_s:,.0f} s in all for its collector."
            self._recorder.notes.once("blocked in all", message)
        try:
            return self.flush(timeout_s)
        finally:  # also after a second Ctrl-C
            self._stopping = True
            self._link.wake()
            if self._thread.is_alive():
                self._thread.join(5)
            self._batcher.drain(wait=True)
            if not self._thread.is_alive():
                self._link.close()
            if self._private:
                self._private.stop()
            self._leave_spool()

    def _keep_record(self, tables: dict[str, list[Row]]) -> None:
        (run, store), home = self.whereabouts(), self._recorder.settings.home
        # On another host, the same path is the same directory only if the run shows in it.
        is_home = store and store.resolve() == home.resolve()
        if is_home and (not self._endpoint.startswith("tcp") or (home / "_live").is_dir()) and not self._local_copy:
            return
        try:
            if not self._local_copy:
                self._local_copy = LocalCopy(home, run, self.stream.rank)
                tables = dict(runs=[self._first_row]) | tables
            for table, rows in tables.items():
                self._local_copy.add(table, rows)
        except OSError as error:
            self._recorder.notes.once("local records", f"cannot keep a copy of the graph records in {home}: {error}")

    def _choose_collector(self) -> str:
        settings = self._recorder.settings
        if settings.collector:
            return settings.collector
        if not settings.dir and endpoints.is_daemon_running():
            return endpoints.daemon_endpoint()
        self.dir = settings.home
        paths.check_writable(self.dir)
        if (stream := self.stream).join:
            stream.run, stream.rank, _ = seats.take_seat(self.dir, stream.join, seats.Seat(**stream.address()))
            stream.join = None
        self._private = PrivateCollector(self.dir, self.stream.stream)
        return self._private.endpoint

    def _announce(self, host: str | None = None) -> None:
        name = f" ({self._name})" if self._name else ""
        rank = f"rank {self.stream.rank} of " if self._launch.join else ""
        say(f"{rank}run {self.stream.run}{name} goes to {self.dir}" + (f" on {host}" if host else ""))
        self._is_announced = True

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._turn(_DRAIN_EVERY_S)
                self._recorder.tick(time.thread_time_ns())
        except Exception as error:
            self._recorder.fault("tracing", error)

    def _stand_in(self, timeout_s: float) -> bool:
        """Takes a turn for a thread that could not start, or has died of a fault. Returns whether it did."""
        if self._is_broken or self._stopping or not self._standing_in.acquire(blocking=False):
            return False
        try:
            self._turn(timeout_s)
        except Exception as error:
            self._is_broken = True
            self._recorder.fault("tracing", error)
        finally:
            self._standing_in.release()
        return True

    def _turn(self, timeout_s: float) -> None:
        now = time.monotonic()
        if now >= self._sample_at and not self._ending:
            self._sample_at = now + _SAMPLE_EVERY_S
            self._sample()
        if now >= self._drain_at:
            self._drain_at = now + _DRAIN_EVERY_S
            self._check_collector()
            if not self._is_away() or now - self._drained_at > _DRAIN_WHILE_AWAY_EVERY_S or self._has_piled_up():
                self._drained_at = now
                self._batcher.drain(wait=False)
        self._link.exchange(min(max(self._drain_at - time.monotonic(), 0), timeout_s))

    def _has_piled_up(self) -> bool:
        return self._recorder.rows.estimated_bytes() > min(1 << 20, self._outbox.memory_limit // 16)

    def _sample(self) -> None:
        step = self._recorder.steps.current
        self._recorder.rows.add("system", self._sampler.sample(step.number if step else 0))

    def _check_collector(self) -> None:
        if self._private:
            self._private.revive()
        if self._link.connection.is_turned_away:
            self._recorder.notes.once(
                "turned away",
                f"the collector at {self._endpoint} turns this job away: {keys.TOKEN_VARIABLE} is missing or wrong. "
                "Paste the line that `collector serve --listen` printed. The rows are kept.",
            )
        elif self._is_away() and not self._ending and not self._is_in_trouble:
            where = "the private collector" if self._private else f"the collector at {self._endpoint}"
            self._recorder.notes.once(
                "away", f"{where} takes no rows just now; run {self.stream.run} keeps them for it."
            )

    def _is_away(self) -> bool:
        if self._private and self._private.has_failed:
            return True
        return time.monotonic() - self._link.heard_at > self._away_after_s

    def _on_status(self, status: dict[str, Any]) -> None:
        if status["type"] == "status" and not covers(status["committed"], self._link.committed):
            self._split(status)
        # A refusal may come from a collector that never gets a row.
        is_news = not self._is_announced or (status["type"] == "status" and Path(status["dir"]) != self.dir)
        if is_news and not self.stream.join and "dir" in status:
            self.dir = Path(status["dir"])
            host = status["host"] if self._endpoint.startswith("tcp") else None
            with self._outbox.changed:
                self._outbox.spool.relabel(**vars(self.stream), store=status["dir"], host=host)
            self._announce(host)
        self._orders.receive(status.get("orders", []))
        self._is_in_trouble = bool(status.get("trouble"))
        self._away_after_s = min(self._away_after_s, _PRIVATE_AWAY_AFTER_S)
        if trouble := status.get("trouble"):
            self._recorder.notes.once("collector in trouble", f"the collector {trouble}")
            self._away_after_s = _AWAY_AFTER_S
        if refusal := status.get("refusal"):
            self._recorder.notes.once("refused", f"the collector refused a message: {refusal}")

    def _split(self, status: dict[str, Any]) -> None:
        """The collector has come back with a store that lacks what was acknowledged."""
        is_elsewhere = Path(status["dir"]) != self.dir
        self._recorder.notes.once(
            f"split {self._splits + 1}",
            f"run {self.stream.run} is split: its collector now writes to {status['dir']}, and its earlier rows "
            + (f"stay in {self.dir}." if is_elsewhere else "are no longer there."),
        )
        lacking = self._batcher.introduction.between(status["committed"], self._outbox.acknowledged)
        introduction.repeat(lacking, self._outbox)
        self._splits += 1

    def _wait_for_room(self, table: str, size_bytes: int) -> None:
        def has_room() -> bool:
            return self._outbox.is_empty or self._outbox.has_room(table, size_bytes + self._batcher.pending_bytes)

        if has_room():
            return
        self._recorder.notes.once(
            "blocked",
            'memory and spool are full, so training waits for the collector, as when_full="block" asks. '
            "To wait less, raise memory_limit or spool_limit, or record less.",
        )
        started_at, self._is_blocked = time.monotonic(), True
        try:
            self._batcher.drain(wait=True)
            self._link.wake()
            self._wait(has_room, lambda: False)
        finally:
            self._is_blocked = False
            self._blocked_s += time.monotonic() - started_at

    def _wait(self, is_done: Callable[[], bool], give_up: Callable[[], bool]) -> bool:
        while not is_done() and not give_up() and not self._is_broken and not self._stopping:
            if self._thread.is_alive() or not self._stand_in(0.05):
                with self._outbox.changed:
                    self._outbox.changed.wait_for(is_done, 0.05)
        return is_done()

    def _leave_spool(self) -> None:
        spool = self._outbox.spool
        if self._outbox.is_empty:
            spool.remove()
            return
        if lost := self._outbox.spill_all():
            say(f"{lost} batches of run {self.stream.run} are lost: no collector took them, nor did {spool.directory}")
        if spool.size_bytes:
            spool.label["introduction"] = self._batcher.introduction.between({}, self._outbox.acknowledged)
            spool.sync()
            say(
                f"no collector has the last rows of run {self.stream.run} yet. To deliver them later:\n"
                f"  collector deliver {shlex.quote(str(spool.directory))}"
            )
        spool.close()
