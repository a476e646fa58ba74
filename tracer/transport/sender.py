"""The thread that takes one process's rows to its collector, so that training never waits."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tracer.core import descriptors, provenance
from tracer.core.assembly import Core
from tracer.core.launch import Launch, attempt_facts, find_launch
from tracer.core.orders import Orders
from tracer.core.rows import Output, Row
from tracer.core.system import SystemSampler
from tracer.guard import guard
from tracer.protocol import paths
from tracer.protocol.messages import covers
from tracer.protocol.tables import LOST_ROWS, UNSTORED_ROWS
from tracer.transport import introduction
from tracer.transport.batcher import Batcher
from tracer.transport.delivery import describe_unstored, leave_spool
from tracer.transport.destination import AWAY_AFTER_S, Destination
from tracer.transport.link import Link, Stream
from tracer.transport.local_copy import LocalCopy
from tracer.transport.outbox import Outbox
from tracer.transport.spool import Spool
from tracer.transport.watched import Watcher

_DRAIN_EVERY_S = 0.25
_DRAIN_WHILE_SKIPPING_EVERY_S = 0.5
"""In steps that are passed over, where waking up is most of this thread's work."""
_SAMPLE_EVERY_S = 1.0
_LAST_CHANCE_S = 1.0
"""Even for a collector that seems away: it may be we who were suspended."""
_DRAIN_WHILE_AWAY_EVERY_S = 10.0
"""Or sooner, if rows pile up. Days of tiny batches would cost more memory and time than their rows."""
_LAST_NOTE_S = 5.0
"""How long a collector that fails to write gets for the note that says so. It tries again only every few seconds."""
_PAUSE_IN_SHORTAGE_S = 0.1


class Sender(Output):
    """Opens a run at its collector, and sends it the row buffer's contents from a thread. The session makes it."""

    def __init__(
        self, core: Core, orders: Orders, is_terminating: Callable[[], bool], on_turn: Callable[[], None]
    ) -> None:
        """`is_terminating` tells whether a signal is waiting to end the process.

        The thread calls `on_turn` a few times a second.
        """
        descriptors.check_spare()
        self._is_terminating = is_terminating
        self._on_turn = on_turn
        self._core = core
        self._orders = orders
        settings = core.settings
        self._launch = launch = find_launch()
        self._name = settings.run or launch.name
        ledger_key = launch.join["key"] if launch.join and launch.join["named"] else None
        self.stream = Stream(launch.run, os.urandom(8).hex(), launch.rank, launch.join, ledger_key)
        self._opened_at = time.monotonic()
        self._is_blocked = self._is_broken = self._is_sampler_broken = False
        self._blocked_s = 0.0
        self._splits = 0
        self._first_row = provenance.first_row(self._name, core.writer.kernels[-1])
        self._sampler = SystemSampler()
        self._watcher: Watcher | None = None
        self._destination = Destination(settings, core.notes, self.stream, self._name)
        label = vars(self.stream) | self._destination.label()
        self._home = settings.home
        """As it is now: by default it lies in the working directory, which the program may change."""
        spool = Spool(paths.spool_dir(self._home) / self.stream.stream, label)
        self._first_row |= attempt_facts() | dict(spool=str(spool.directory))
        self._outbox = Outbox(spool, settings.memory_limit, settings.spool_limit)
        try:
            self._link = Link(self._destination.endpoint, self.stream, self._outbox, self._on_status)
        except BaseException:
            self._destination.close()
            raise
        self._link.report = lambda: dict(name=self._name, blocked=self._is_blocked, **orders.report)
        self._link.place = lambda: core.threads.place.file.place()
        self._batcher = Batcher(core.rows, core.notes, self._outbox, self._link.wake)
        self._workers = 0
        self._local_copy: LocalCopy | None = None
        core.rows.add("runs", self._first_row)
        self._watcher = self._start_watcher(label | dict(spool=str(spool.directory), first_row=self._first_row))
        self.apply()
        if self._destination.dir:
            self._destination.announce()
        self._ending = self._stopping = False
        self._drain_at, self._drained_at, self._sample_at = 0.0, 0.0, time.monotonic() + _SAMPLE_EVERY_S
        self._standing_in = threading.Lock()
        # A daemon thread, since Python joins any other before `atexit` could stop it.
        self._thread = threading.Thread(target=self._run, name="tracer-sender", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts none once the main thread has ended
            self._thread.start()

    def _start_watcher(self, label: dict[str, Any]) -> Watcher | None:
        reach = dict(endpoint=self._destination.endpoint, dir_flag=self._destination.dir_flag())
        try:
            return Watcher(self._core.threads.place, label | reach)
        except (OSError, subprocess.SubprocessError) as error:
            message = f"cannot start the process that reports a hang or a kill of this job: {error}"
            self._core.notes.once("no watcher", message)
            return None

    def leave_to_parent(self) -> None:
        """In a forked child."""
        if self._watcher:
            self._watcher.leave_to_parent()

    def whereabouts(self) -> tuple[str, Path | None]:
        """The run's id and its store. A daemon tells the store, and a shared run's id, so it gets a moment."""
        self._wait(lambda: self._destination.is_announced, lambda: time.monotonic() - self._opened_at > AWAY_AFTER_S)
        return self.stream.run, self._destination.dir

    def place_for_worker(self) -> Launch:
        """The next rank above the launch's own that no other rank's worker gets."""
        self._workers += 1
        size = max(self._launch.size, self.stream.rank + 1)
        return Launch(self.whereabouts()[0], self.stream.rank + size * self._workers, size, None, self._name)

    def apply(self) -> None:
        settings = self._core.settings
        self._batcher.tensor_limit = settings.tensor_limit // self._launch.size
        self._outbox.memory_limit, self._outbox.spool_limit = settings.memory_limit, settings.spool_limit
        self._batcher.wait_for_room = self._wait_for_room if settings.when_full == "block" else None

    def identity(self) -> tuple[str, int]:
        return self.stream.run + self._destination.dir_flag(), self.stream.rank

    def add_tensor(self, table: str, row: Row, array: NDArray[Any]) -> None:
        self._batcher.add_tensor(table, row, array)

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
            if timeout_s is not None and waited_s >= timeout_s:
                return True
            is_ending = timeout_s is None or self._is_terminating()
            return is_ending and waited_s >= _LAST_CHANCE_S and self._is_away()

        while True:
            splits = self._splits
            self._batcher.drain(wait=True)
            self._link.seal = dict(self._outbox.last)
            self._link.wake()
            is_sealed = self._wait(lambda: covers(self._link.sealed, self._link.seal), give_up)
            if not is_sealed or splits == self._splits:  # a split adds rows
                return is_sealed

    def close(self, ending: provenance.Ending, timeout_s: float | None) -> bool:
        # Each of these runs whatever came before it, a second Ctrl-C too. A socket that is left open would hang the
        # process, once ZeroMQ's context is collected.
        with contextlib.ExitStack() as last_to_first:
            if self._watcher:
                last_to_first.callback(self._watcher.stop, ending.awaits_status)
            last_to_first.callback(lambda: leave_spool(self._outbox, self._batcher.introduction, self.stream.run))
            last_to_first.callback(self._destination.close)
            last_to_first.callback(self.drain)
            last_to_first.callback(self._stop_sending)
            with guard(core=self._core):
                self._add_totals()
                if self._local_copy:
                    self.keep_record(dict(runs=[provenance.last_row(ending)]))
            self.drain()  # so that the outbox has all that the last row must wait for
            self._outbox.has_last_row = True
            last_row = provenance.last_row(ending)
            self._outbox.spool.relabel(ending=last_row)  # where a reader can learn the outcome, if the spool is left
            self._core.rows.add("runs", last_row)
            if not (is_stored := self.flush(timeout_s)):
                self._note_unstored()
        return is_stored

    def _add_totals(self) -> None:
        self._ending = True
        self._sample()
        if dropped := self._batcher.dropped:
            counts = ", ".join(f"{count:,} of `{table}`" for table, count in dropped.most_common())
            self._core.notes.once("dropped in all", f"rank {self.stream.rank} dropped rows: {counts}.")
        if self._blocked_s >= 1:
            message = f"rank {self.stream.rank} waited {self._blocked_s:,.0f} s in all for its collector."
            self._core.notes.once("blocked in all", message)

    def _note_unstored(self) -> None:
        """If writes have failed, tells the store what it lacks. A note is small, and may fit where rows did not."""
        lost, trouble = self._outbox.spill_all(), self._destination.trouble
        if self._outbox.is_empty or not (lost or trouble):
            return
        message = describe_unstored(self._outbox, lost, trouble)
        self._core.notes.once(UNSTORED_ROWS, f"rank {self.stream.rank} {message}")
        self.drain()
        self._link.seal = dict(notes=self._outbox.last["notes"])
        self._link.wake()
        give_up_at = time.monotonic() + _LAST_NOTE_S
        if trouble:
            self._wait(lambda: covers(self._link.sealed, self._link.seal), lambda: time.monotonic() > give_up_at)

    def _stop_sending(self) -> None:
        self._stopping = True
        self._link.wake()
        if self._thread.is_alive():
            self._thread.join(5)
        if not self._thread.is_alive():
            self._link.close()

    def name_kernel(self, name: str) -> None:
        """A GPU's kernel is chosen after the run has opened, so the first row comes again, a nanosecond later."""
        self._first_row = self._first_row | dict(kernel=name, time_ns=self._first_row["time_ns"] + 1)
        self._core.rows.add("runs", self._first_row)

    def keep_record(self, tables: dict[str, list[Row]]) -> None:
        run, home = self.whereabouts()[0], self._home
        if self._destination.is_at(home) and not self._local_copy:
            return
        try:
            if not self._local_copy:
                self._local_copy = LocalCopy(home, run, self.stream.rank)
                tables = dict(runs=[self._first_row]) | tables
            for table, rows in tables.items():
                self._local_copy.add(table, rows)
        except OSError as error:
            self._core.notes.once("local records", f"cannot keep a copy of the graph records in {home}: {error}")

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._turn(_DRAIN_WHILE_SKIPPING_EVERY_S)
                self._core.tick(time.thread_time_ns())
                self._on_turn()
        except Exception as error:
            self._core.faults.report("tracing", error)

    def _stand_in(self, timeout_s: float) -> bool:
        """Takes a turn for a thread that could not start, or has died of a fault. Returns whether it did."""
        if self._is_broken or self._stopping or not self._standing_in.acquire(blocking=False):
            return False
        try:
            self._turn(timeout_s)
        except Exception as error:
            self._is_broken = True
            self._core.faults.report("tracing", error)
        finally:
            self._standing_in.release()
        return True

    def _turn(self, timeout_s: float) -> None:
        try:
            self._prepare_batches()
            self._link.exchange(min(max(self._drain_at - time.monotonic(), 0), timeout_s))
        except Exception as error:
            if not descriptors.is_shortage(error):
                raise
            time.sleep(min(_PAUSE_IN_SHORTAGE_S, timeout_s))
        if lost := self._outbox.deleted_tables:
            tables = ", ".join(f"`{table}`" for table in sorted(lost))
            self._core.notes.once(
                LOST_ROWS, f"rows of {tables} are lost: their spool, {self._outbox.spool.directory}, was deleted."
            )

    def _prepare_batches(self) -> None:
        now = time.monotonic()
        if now >= self._sample_at and not self._ending:
            self._sample_at = now + _SAMPLE_EVERY_S
            self._sample()
        if now >= self._drain_at:
            self._drain_at = now + (_DRAIN_WHILE_SKIPPING_EVERY_S if self._core.sampler.is_skipping else _DRAIN_EVERY_S)
            if not self._is_away() or now - self._drained_at > _DRAIN_WHILE_AWAY_EVERY_S or self._has_piled_up():
                self._drained_at = now
                self._batcher.drain(wait=False)
            self._destination.check(self._link, self._ending)

    def _has_piled_up(self) -> bool:
        return self._core.rows.estimated_bytes() > min(1 << 20, self._outbox.memory_limit // 16)

    def _sample(self) -> None:
        if self._is_sampler_broken:
            return
        step = self._core.steps.current
        try:
            self._core.rows.add("system", self._sampler.sample(step.number if step else 0))
        except Exception as error:
            if descriptors.is_shortage(error):
                message = "the program has no file descriptor left, so `system` has no rows until it frees some."
                self._core.notes.once("no descriptors", message)
            else:
                self._is_sampler_broken = True
                self._core.faults.report("system metrics", error)

    def _is_away(self) -> bool:
        return self._destination.is_away(self._link)

    def _on_status(self, status: dict[str, Any]) -> None:
        if status["type"] == "status" and not covers(status["committed"], self._link.committed):
            self._split(status)
        self._destination.hear(status, self._relabel)
        self._orders.receive(status.get("orders", []))
        if self._watcher and status.get("committed", {}).get("runs") and not self._link.committed.get("runs"):
            self._watcher.relabel(has_first_row=True)

    def _relabel(self, store: str, host: str | None) -> None:
        with self._outbox.changed:
            self._outbox.spool.relabel(**vars(self.stream), store=store, host=host)
        if self._watcher:
            self._watcher.relabel(**vars(self.stream), store=store, dir_flag=self._destination.dir_flag())

    def _split(self, status: dict[str, Any]) -> None:
        """The collector has come back with a store that lacks what was acknowledged."""
        earlier = self._destination.dir
        self._core.notes.once(
            f"split {self._splits + 1}",
            f"run {self.stream.run} is split: its collector now writes to {status['dir']}, and its earlier rows "
            + (f"stay in {earlier}." if Path(status["dir"]) != earlier else "are no longer there."),
        )
        lacking = self._batcher.introduction.between(status["committed"], self._outbox.acknowledged)
        introduction.repeat(lacking, self._outbox)
        self._splits += 1

    def _wait_for_room(self, table: str, size_bytes: int) -> None:
        def has_room() -> bool:
            return self._outbox.is_empty or self._outbox.has_room(table, size_bytes + self._batcher.pending_bytes)

        if has_room():
            return
        self._core.notes.once(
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


class SenderOutput(Output):
    """Stands for a run's sender from the start. The sender exists only once the first step has opened the run."""

    def __init__(self) -> None:
        self._target = Output()

    def connect(self, sender: Sender) -> None:
        self._target = sender

    def add_tensor(self, table: str, row: Row, array: NDArray[Any]) -> None:
        self._target.add_tensor(table, row, array)

    def keep_record(self, tables: dict[str, list[Row]]) -> None:
        self._target.keep_record(tables)

    def name_kernel(self, name: str) -> None:
        self._target.name_kernel(name)

    def identity(self) -> tuple[str, int]:
        return self._target.identity()
