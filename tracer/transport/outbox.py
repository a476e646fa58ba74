"""Holds each batch until a collector has committed it: in bounded memory, then in a bounded spool."""

import threading
from collections import Counter, deque
from dataclasses import dataclass

from tracer.protocol.messages import Marks
from tracer.protocol.tables import TABLES, Priority
from tracer.transport.spool import Place, Spool

_SHARE_BY_PRIORITY = {Priority.TENSORS: 0.75, Priority.MEASUREMENTS: 0.9, Priority.FACTS: 0.95}
_SHARE = {name: _SHARE_BY_PRIORITY[table.priority] for name, table in TABLES.items()} | {"alarms": 1.0}
"""How much of each limit a batch may fill. The rest is kept for what matters more."""
WINDOW_BYTES = 64 << 20
"""What one table may have on its way at a time, unless the collector asks for less."""
MAX_SPOOLED_BATCHES = 500_000
"""Each also takes a little memory."""
_SPARE_DISK_BYTES = 256 << 20
"""The spool leaves this much free, for the job's own checkpoints and logs."""
_BATCH_OVERHEAD_BYTES = 300


@dataclass(slots=True)
class Batch:
    table: str
    seq: int
    size_bytes: int
    content: tuple[bytes, bytes] | Place
    is_deleted: bool = False
    """Whether its file was gone from the spool. It is then sent without rows, so that later batches can follow."""

    def frames(self) -> tuple[bytes, bytes]:
        if not isinstance(self.content, Place):
            return self.content
        try:
            return self.content.read()
        except FileNotFoundError:
            self.is_deleted = True
            return b"[]", b""


class Outbox:
    def __init__(self, spool: Spool, memory_limit: int, spool_limit: int) -> None:
        self.spool = spool
        self.memory_limit = memory_limit
        self.spool_limit = spool_limit
        self.window_bytes = WINDOW_BYTES
        self._spare_disk_bytes = _SPARE_DISK_BYTES
        self._max_spooled_batches = MAX_SPOOLED_BATCHES
        self.changed = threading.Condition()
        self.last: Marks = {}
        self.acknowledged: Marks = {}
        self.has_last_row = False
        """Whether the last batch of `runs` ends the run."""
        self.deleted_tables: set[str] = set()
        """The tables that lost batches because someone deleted the spool."""
        self.spool_error: OSError | None = None
        """Why the spool last refused a write."""
        self._memory_bytes = 0
        self._unsent: dict[str, deque[Batch]] = {table: deque() for table in TABLES}
        self._sent: dict[str, deque[Batch]] = {table: deque() for table in TABLES}
        self._sent_bytes = dict.fromkeys(TABLES, 0)

    @property
    def is_empty(self) -> bool:
        return not any(self._unsent.values()) and not any(self._sent.values())

    @property
    def held(self) -> Marks:
        """The last batch of each table that has any left to be acknowledged."""
        return {table: self.last[table] for table in TABLES if self._sent[table] or self._unsent[table]}

    @property
    def holds_back_last_row(self) -> bool:
        """A run must not read as finished until the store has all its other rows."""
        is_unsent = self.has_last_row and bool(self._unsent["runs"]) and self.last["runs"] > 1
        return is_unsent and any(self._sent[table] or self._unsent[table] for table in TABLES if table != "runs")

    def has_room(self, table: str, size_bytes: int) -> bool:
        return size_bytes <= self._memory_room(table) or size_bytes <= self._spool_room(table)

    def put(self, table: str, meta: bytes, data: bytes, force: bool = False) -> bool:
        """False if there was no room. A batch that is put by `force` may exceed the memory limit."""
        size_bytes = len(meta) + len(data) + _BATCH_OVERHEAD_BYTES
        with self.changed:
            batch = Batch(table, self.last.get(table, 0) + 1, size_bytes, (meta, data))
            if size_bytes <= self._memory_room(table) or not self._spill(batch):
                if size_bytes > self._memory_room(table) and not force:
                    return False
                self._memory_bytes += size_bytes
            self.last[table] = batch.seq
            self._unsent[table].append(batch)
        return True

    def adopt_spool(self) -> None:
        for table, seq, place in sorted(self.spool.scan(), key=lambda found: found[:2]):
            self._unsent[table].append(Batch(table, seq, place.meta_bytes + place.data_bytes, place))
            self.last[table] = seq

    def spill_all(self) -> Counter[str]:
        """Moves what is in memory to the spool. Returns how many batches of each table could not be written."""
        with self.changed:
            # The job is over, so the limits no longer protect it.
            self.spool_limit = self._max_spooled_batches = 1 << 62
            self._spare_disk_bytes = 0
            batches = [batch for table in _SENDING_ORDER for batch in (*self._sent[table], *self._unsent[table])]
            in_memory = [batch for batch in batches if not isinstance(batch.content, Place)]
            return Counter(batch.table for batch in in_memory if not self._spill(batch))

    def next_batch(self) -> tuple[Batch, bool] | None:
        """What to send next, and whether it is the oldest of its table that is still held."""
        for table in _SENDING_ORDER:
            if self._unsent[table] and self._sent_bytes[table] < self.window_bytes and not self._must_be_last(table):
                return self._unsent[table][0], not self._sent[table]
        return None

    def mark_sent(self, batch: Batch) -> None:
        if batch.is_deleted:
            self.deleted_tables.add(batch.table)
        with self.changed:  # `spill_all` may be going through the queues
            self._sent[batch.table].append(batch)
            self._unsent[batch.table].popleft()
        self._sent_bytes[batch.table] += batch.size_bytes

    def sent_marks(self) -> Marks:
        return {table: batches[-1].seq for table, batches in self._sent.items() if batches}

    def rewind(self, table: str) -> None:
        with self.changed:
            self._unsent[table].extendleft(reversed(self._sent[table]))
            self._sent[table].clear()
        self._sent_bytes[table] = 0

    def acknowledge(self, committed: Marks) -> None:
        with self.changed:
            for table in TABLES:
                for queue in (self._sent[table], self._unsent[table]):
                    while queue and queue[0].seq <= committed.get(table, 0):
                        batch = queue.popleft()
                        self.acknowledged[table] = batch.seq
                        if queue is self._sent[table]:
                            self._sent_bytes[table] -= batch.size_bytes
                        if isinstance(batch.content, Place):
                            self.spool.release(batch.content)
                        else:
                            self._memory_bytes -= batch.size_bytes
            self.changed.notify_all()

    def _must_be_last(self, table: str) -> bool:
        return table == "runs" and self._unsent[table][0].seq == self.last[table] and self.holds_back_last_row

    def _memory_room(self, table: str) -> float:
        return self.memory_limit * _SHARE[table] - self._memory_bytes

    def _spool_room(self, table: str) -> float:
        allowed = self.spool_limit * _SHARE[table] - self.spool.size_bytes
        if allowed <= 0 or self.spool.batches >= self._max_spooled_batches * _SHARE[table]:
            return 0
        try:
            return min(allowed, self.spool.free_bytes() - self._spare_disk_bytes / _SHARE[table])
        except OSError:
            return 0

    def _spill(self, batch: Batch) -> bool:
        if batch.size_bytes > self._spool_room(batch.table):
            return False
        try:
            batch.content = self.spool.write(batch.table, batch.seq, *batch.frames())
        except OSError as error:
            self.spool_error = error
            return False
        return True


_SENDING_ORDER = sorted(TABLES, key=lambda table: -TABLES[table].priority)
