"""The rows that a stream sends once, and that a store needs before it can show the later ones."""

from typing import Any

from tracer.core.rows import Row
from tracer.protocol.messages import Marks, encode
from tracer.transport.outbox import Outbox

_KEYS = {"runs": ("state",), "nodes": ("node",), "shapes": ("node", "phase", "output")}
_BATCH_ROWS = 1000

Entry = tuple[str, int, Row]
"""A table, the batch that first held the row, and the row."""


class Introduction:
    """Kept in case the collector comes back with another store."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Any, ...], Entry] = {}

    def remember(self, table: str, seq: int, rows: list[Row]) -> None:
        for row in rows if table in _KEYS else ():
            self._latest[table, *(row[column] for column in _KEYS[table])] = table, seq, row

    def between(self, stored: Marks, acknowledged: Marks) -> list[Entry]:
        """What the outbox holds no more, and the store has not got."""
        entries = list(self._latest.values())
        return [entry for entry in entries if stored.get(entry[0], 0) < entry[1] <= acknowledged.get(entry[0], 0)]


def repeat(entries: list[Entry], outbox: Outbox) -> None:
    for table in _KEYS:
        rows = [row for name, _, row in entries if name == table]
        for start in range(0, len(rows), _BATCH_ROWS):
            outbox.put(table, encode(rows[start : start + _BATCH_ROWS]), b"", force=True)
