"""A run that has senders at this collector: when its tables are written, and its orders and the list of its ranks."""

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from collector import replicas
from collector.decoding import decode_batch
from collector.store.table import TableWriter
from collector.store.writers import Writer
from collector.troubles import RECOVERED_AFTER_S, Troubles
from tracer.protocol import control, messages
from tracer.protocol.messages import Order
from tracer.protocol.tables import FORMAT_VERSION, TABLES

if TYPE_CHECKING:
    from collector.streams import Stream

_OWN_STREAM = "collector"
_SENT_ONCE = ("runs", "nodes", "shapes")
"""Later rows cannot be read without these tables."""
_RETRY_AFTER_S = 1.0
_READ_ORDERS_EVERY_S = 0.2
_LIST_RANKS_EVERY_S = 4.0


class OpenRun:
    def __init__(self, writer: Writer, run_id: str, troubles: Troubles) -> None:
        self.id = run_id
        self.writer = writer
        self.tables = {table: TableWriter(writer, run_id, table) for table in TABLES}
        self.streams: dict[str, Stream] = {}
        self.orders: list[Order] = control.read_orders(writer.root, run_id, 0)
        self.trouble: str | None = None
        self.drift_alarm: str | None = None
        """The text of the run's `replica_drift` alarm, for its senders to print."""
        self.is_gap_logged = False
        self.tended_at = 0.0
        self._troubles = troubles
        self._failed_at = 0.0
        self._has_missed_a_file = False
        self._compared_marks: dict[str, int] = {}
        self._read_orders_at = self._list_ranks_at = 0.0
        self._listed: list[control.RankStatus] = []

    @property
    def pending_bytes(self) -> int:
        return sum(table.pending_bytes for table in self.tables.values())

    def is_deleted(self) -> bool:
        """True if someone has deleted files of the run, so that its tables' marks no longer describe the store."""
        return self._has_missed_a_file or any(self.tables[name].is_deleted() for name in _SENT_ONCE)

    def add_own_row(self, table: str, rank: int, **row: Any) -> None:
        meta = messages.encode([dict(row, time_ns=time.time_ns(), format_version=FORMAT_VERSION)])
        self.tables[table].append(_OWN_STREAM, 0, decode_batch(table, rank, [memoryview(meta), memoryview(b"")]))

    def may_write(self, now: float) -> bool:
        return now - self._failed_at > _RETRY_AFTER_S

    def write(self, now: float, is_full: bool) -> bool:
        """Commits and seals what is due. Returns whether anything was written."""
        wanted, has_written = self._wanted_seals(), False
        if "replicas" in wanted or self.tables["replicas"].is_commit_due(now):
            has_written = self._attempt(self._compare_replicas)
        is_full = is_full or any(stream.is_blocked for stream in self.streams.values())
        for name, table in self.tables.items():
            if (name in wanted and table.has_unsealed) or table.is_seal_due(now):
                has_written |= self._attempt(table.seal)
            elif table.is_commit_due(now) or (is_full and table.pending_bytes):
                has_written |= self._attempt(table.commit)
        if has_written:
            self._troubles.wrote()
            if time.monotonic() - self._failed_at > RECOVERED_AFTER_S:
                self.trouble = None
        return has_written

    def close(self) -> bool:
        """Returns whether every table is sealed."""
        self._attempt(self._compare_replicas)
        closed = [self._attempt(table.close) for table in self.tables.values()]
        with contextlib.suppress(OSError):
            self._unlist_ranks()
        return all(closed)

    def _compare_replicas(self) -> None:
        """Each collector writes before it reads. So of two that share a run, at least one sees the other's rows."""
        table, root = self.tables["replicas"], self.writer.root
        table.commit()
        if self.drift_alarm or table.committed == self._compared_marks:
            return
        self._compared_marks = dict(table.committed)
        alarm = replicas.find_drift(root, self.id)
        if alarm:
            if all(row["kind"] != alarm["kind"] for row in replicas.read_rows(root, self.id, "alarms")):
                self.add_own_row("alarms", **alarm)
                self.tables["alarms"].seal()
            self.drift_alarm = alarm["message"]

    def _attempt(self, write: Callable[[], None]) -> bool:
        try:
            write()
        except FileNotFoundError:
            self._has_missed_a_file = True
            return False
        except OSError as error:
            self.trouble, self._failed_at = self._troubles.failed(error), time.monotonic()
            return False
        return True

    def _wanted_seals(self) -> set[str]:
        """The tables that a sender is waiting for, once all that it waits for has come."""
        wanted: set[str] = set()
        for stream in self.streams.values():
            if stream.wants_sealed and messages.covers(stream.marks("received"), stream.wants_sealed):
                wanted.update(stream.wants_sealed, ["notes"])
                stream.wants_sealed = {}
        return wanted

    def sync_control_files(self, now: float) -> bool:
        """Returns whether there is a new order."""
        if now < self._read_orders_at:
            return False
        self._read_orders_at = now + _READ_ORDERS_EVERY_S
        with contextlib.suppress(OSError):  # the tables' writes report a full disk
            ranks = [stream.presence() for stream in self.streams.values()]
            is_going = not all(rank["has_ended"] for rank in ranks)
            if ranks != self._listed or (now >= self._list_ranks_at and is_going):
                self._listed, self._list_ranks_at = ranks, now + _LIST_RANKS_EVERY_S
                control.list_ranks(self.writer.root, self.id, self.writer.number, ranks)
        with contextlib.suppress(OSError):
            new = control.read_orders(self.writer.root, self.id, self.orders[-1]["number"] if self.orders else 0)
            self.orders += new
            return bool(new)
        return False

    def _unlist_ranks(self) -> None:
        control.unlist_ranks(self.writer.root, self.id, self.writer.number)
        # `collector set` may still be waiting to hear who took its order, also one that it posted just now.
        if self.streams and control.read_orders(self.writer.root, self.id, 0):
            self._read_orders_at, self._listed = 0.0, []
            self.sync_control_files(time.monotonic())
