"""Turns the row buffer into batches that a collector can read with no other knowledge, and counts what is dropped."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.core.notes import Notes
from tracer.core.rows import Row, RowBuffer
from tracer.protocol.messages import CHUNK_BYTES, MAX_FRAME_BYTES, encode
from tracer.protocol.tables import TABLES
from tracer.transport.introduction import Introduction
from tracer.transport.outbox import Outbox

_MAX_JSON_ROWS = 10_000
_ALWAYS_KEPT = ("runs", "notes", "nodes", "places", "graphs", "rewrites")
"""They are few, and without them nobody could open the run, or learn what it lacks."""
_RECORDS = {name: np.dtype(table.record_dtype()) for name, table in TABLES.items() if table.packed}


class Batcher:
    def __init__(self, rows: RowBuffer, notes: Notes, outbox: Outbox, wake: Callable[[], None]) -> None:
        self._rows = rows
        self._notes = notes
        self._outbox = outbox
        self._wake = wake
        self.wait_for_room: Callable[[str, int], None] | None = None
        """Set under when_full="block", where nothing is dropped."""
        self.keeps_all = False
        """Set as the run ends, when no row of `steps` is left to count a drop."""
        self.tensor_limit = 0
        self.dropped: Counter[str] = Counter()
        self.introduction = Introduction()
        self._tensor_bytes = 0
        self._lock = threading.RLock()
        self._chunks: list[tuple[Row, bytes]] = []
        self._chunk_bytes = 0
        self._chunk_table = "tensors"

    @property
    def pending_bytes(self) -> int:
        """About what the next `drain` will put in the outbox."""
        return self._rows.estimated_bytes() + self._chunk_bytes

    def drain(self, wait: bool) -> None:
        """The sender's thread must not `wait`: the holder of the lock may be waiting for it."""
        if not self._lock.acquire(blocking=wait):
            return
        try:
            for name, table in TABLES.items():
                if table.packed:
                    if self._rows.packed[name]:
                        self._put_packed(name)
                elif rows := self._rows.take(name):
                    self._put_json(name, rows)
            self._put_chunks()
        finally:
            self._lock.release()

    def add_tensor(self, table: str, row: Row, array: NDArray[Any]) -> None:
        """A tensor is taken whole or not at all."""
        chunks = max(-(-array.nbytes // CHUNK_BYTES), 1)
        if table == "tensors" and self._tensor_bytes + array.nbytes > self.tensor_limit:
            self._count_drop(table, chunks)
            self._notes.once(
                "tensor limit",
                f"this rank has used its {self.tensor_limit:,} bytes of the run's tensor_limit, so full tensors are "
                "being dropped; steps.dropped_rows counts them. Statistics go on. Raise tensor_limit, or use include.",
            )
            return
        if not self.wait_for_room and not self._outbox.has_room(table, array.nbytes + self._chunk_bytes):
            self._drop(table, chunks)
            return
        self._tensor_bytes += array.nbytes * (table == "tensors")
        elements = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        for offset in range(0, max(elements.size, 1), CHUNK_BYTES):
            if self.wait_for_room:
                self.wait_for_room(table, min(elements.size - offset, CHUNK_BYTES))
            data = elements[offset : offset + CHUNK_BYTES].tobytes()
            with self._lock:
                is_full = self._chunk_bytes + len(data) > CHUNK_BYTES or len(self._chunks) >= _MAX_JSON_ROWS
                if is_full or table != self._chunk_table:
                    self._put_chunks()
                    self._chunk_table = table
                    self._wake()
                self._chunks.append((dict(row, offset_bytes=offset, size_bytes=len(data)), data))
                self._chunk_bytes += len(data)

    def _put_chunks(self) -> None:
        chunks, self._chunks, self._chunk_bytes = self._chunks, [], 0
        if chunks:
            rows, data = zip(*chunks, strict=True)
            # There was room when their tensors were taken, and a tensor with a hole is of no use.
            self._put(self._chunk_table, len(rows), encode(rows), b"".join(data), force=True)

    def _put_packed(self, table: str) -> None:
        records = np.frombuffer(self._rows.take_packed(table), _RECORDS[table])
        step = CHUNK_BYTES // records.itemsize
        for start in range(0, len(records), step):
            part = records[start : start + step]
            used = np.bincount(part["node"]) > 0
            part["node"] = (np.cumsum(used) - 1)[part["node"]]
            names = [self._rows.names[index] for index in np.flatnonzero(used).tolist()]
            self._put(table, len(part), encode(names), part.tobytes())

    def _put_json(self, table: str, rows: list[Row]) -> None:
        if len(rows) <= _MAX_JSON_ROWS and (len(meta := encode(rows)) <= CHUNK_BYTES or len(rows) == 1):
            if self._put(table, len(rows), meta, b""):
                self.introduction.remember(table, self._outbox.last[table], rows)
            elif table == "steps":
                self._rows.dropped += sum(row["dropped_rows"] for row in rows)  # a later step reports them instead
        else:
            self._put_json(table, rows[: len(rows) // 2])
            self._put_json(table, rows[len(rows) // 2 :])

    def _put(self, table: str, count: int, meta: bytes, data: bytes, force: bool = False) -> bool:
        if len(meta) > MAX_FRAME_BYTES:
            self._count_drop(table, count)
            self._notes.once(f"oversized {table}", f"rows of `{table}` were too large to send, and are dropped.")
            return False
        force = force or self.keeps_all or bool(self.wait_for_room) or table in _ALWAYS_KEPT
        if not (is_kept := self._outbox.put(table, meta, data, force)):
            self._drop(table, count)
        return is_kept

    def _count_drop(self, table: str, count: int) -> None:
        with self._lock:
            self._rows.dropped += count
            self.dropped[table] += count

    def _drop(self, table: str, count: int) -> None:
        self._count_drop(table, count)
        self._notes.once(
            f"dropped {table}",
            f"memory and spool are full, so rows of `{table}` are being dropped; steps.dropped_rows counts them. "
            'Raise spool_limit, record less, or set when_full="block".',
        )
