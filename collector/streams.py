"""What the collector knows of each sender, and the rule that takes each of its batches exactly once."""

import time
from collections.abc import Sequence
from typing import Any

from collector.decoding import Refusal, decode_batch
from collector.store.table import TableWriter
from collector.store.writers import Writer
from tracer.protocol import messages
from tracer.protocol.messages import Marks
from tracer.protocol.tables import FORMAT_VERSION, TABLES

_OWN_STREAM = "collector"


class OpenRun:
    def __init__(self, writer: Writer, run_id: str) -> None:
        self.id = run_id
        self.tables = {table: TableWriter(writer, run_id, table) for table in TABLES}
        self.streams: dict[str, Stream] = {}

    def add_own_row(self, table: str, rank: int, **row: Any) -> None:
        meta = messages.encode([dict(row, time_ns=time.time_ns(), format_version=FORMAT_VERSION)])
        self.tables[table].append(_OWN_STREAM, 0, decode_batch(table, rank, [memoryview(meta), memoryview(b"")]))


class Stream:
    def __init__(self, run: OpenRun, stream_id: str, rank: int, is_fresh: bool) -> None:
        self.run = run
        self.id = stream_id
        self.rank = rank
        self.peer: Any = None
        self.heard_at = time.monotonic()
        self.wants_sealed: Marks = {}
        self.has_ended = False
        self.told: tuple[Marks, Marks] = ({}, {})
        """The committed and sealed marks in the last status that it was sent."""
        if not is_fresh:
            for table in run.tables.values():
                table.recover(stream_id)

    def marks(self, stage: str) -> Marks:
        found = {name: getattr(table, stage).get(self.id) for name, table in self.run.tables.items()}
        return {name: seq for name, seq in found.items() if seq}

    def take(self, header: dict[str, Any], frames: Sequence[memoryview]) -> None:
        """Ignores a batch that it has had, or that comes too early: the sender's next ping puts that right."""
        name, seq = header["table"], header["seq"]
        table = self.run.tables[name]
        last = table.received.get(self.id, 0)
        if seq <= last or (seq > last + 1 and header.get("oldest") is not True):
            return
        if seq > last + 1:
            message = (
                f"batches {last + 1} to {seq - 1} of `{name}` are not in this store, and the sender has them no more."
            )
            self.run.add_own_row("notes", self.rank, topic="missing batches", message=message)
        try:
            rows = decode_batch(name, self.rank, frames)
        except Refusal as refusal:
            # The refusal is final: the batch counts as taken, or the stream would be stuck on it.
            table.append(self.id, seq, decode_batch(name, self.rank, [memoryview(b"[]"), memoryview(b"")]))
            self.run.add_own_row(
                "notes", self.rank, topic="refused batch", message=f"batch {seq} of `{name}`: {refusal}"
            )
            raise
        table.append(self.id, seq, rows)
        if name == "runs":
            self.has_ended = rows["state"].to_pylist()[-1:] != ["live"]
