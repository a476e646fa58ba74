"""The row buffer: hooks append to it without a lock, and the sender empties it."""

from collections import deque
from typing import Any

from numpy.typing import NDArray

from tracer.protocol.tables import TABLES

Row = dict[str, Any]


class Output:
    """Takes what cannot wait in the row buffer. An armed run hands it to its sender; this base class drops it."""

    def add_tensor(self, table: str, row: Row, array: NDArray[Any]) -> None:
        """A full tensor must be copied before the program overwrites it."""

    def keep_record(self, tables: dict[str, list[Row]]) -> None:
        """Rows of a graph record, for the copy in the job's own directory."""

    def name_kernel(self, name: str) -> None:
        """Another kernel has begun to compute statistics."""

    def identity(self) -> tuple[str, int]:
        """How the `collector` command is told of this run, and this process's rank."""
        return "", 0


class RowBuffer:
    """Holds each table's rows until the sender takes them. Those of the largest tables are packed bytes."""

    def __init__(self) -> None:
        self.packed = {name: bytearray() for name, table in TABLES.items() if table.packed}
        self.add_value = self.packed["values"].extend
        self.add_timing = self.packed["timings"].extend
        self.names: list[str] = []
        """What the `node` field of a packed row indexes."""
        self._rows: dict[str, deque[Row]] = {name: deque() for name, table in TABLES.items() if not table.packed}
        self.dropped = 0

    def add(self, table: str, row: Row) -> None:
        self._rows[table].append(row)

    def estimated_bytes(self) -> int:
        return sum(map(len, self.packed.values())) + 200 * sum(map(len, self._rows.values()))

    def discard(self) -> None:
        for rows in self._rows.values():
            rows.clear()

    def take_packed(self, table: str) -> bytearray:
        buffer = self.packed[table]
        taken = buffer[:]
        del buffer[: len(taken)]  # what another thread appended meanwhile stays
        return taken

    def take(self, table: str) -> list[Row]:
        rows = self._rows[table]
        return [rows.popleft() for _ in range(len(rows))]
