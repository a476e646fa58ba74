"""What the collector knows of each sender, and the rule that takes each of its batches exactly once."""

import time
from collections.abc import Sequence
from typing import Any

from collector.decoding import decode_batch
from collector.refusals import Refusal
from collector.runs import OpenRun
from collector.store.table import seal_leftovers
from tracer.protocol import ranks
from tracer.protocol.control import RankStatus
from tracer.protocol.messages import Marks, Order

_ORDERS_AT_A_TIME = 8


class Stream:
    def __init__(self, run: OpenRun, stream_id: str, rank: int, is_fresh: bool) -> None:
        self.run = run
        self.id = stream_id
        self.rank = rank
        self.peer: Any = None
        self.heard_at = time.monotonic()
        self.wants_sealed: Marks = {}
        self.has_ended = False
        self.has_gap = False
        self.is_blocked = False
        """Whether its training waits for our next commit."""
        self.told: tuple[Marks, Marks] = ({}, {})
        """The committed and sealed marks in the last status that it was sent."""
        self._name: str | None = None
        self._taken = [0, 0]
        self._doubt: str | None = None
        self._ledger_key: str | None = None
        if not is_fresh:
            seal_leftovers(run.writer, run.id)
            for table in run.tables.values():
                table.recover(stream_id)

    def marks(self, stage: str) -> Marks:
        found = {name: getattr(table, stage).get(self.id) for name, table in self.run.tables.items()}
        return {name: seq for name, seq in found.items() if seq}

    def hear(self, ping: dict[str, Any]) -> None:
        self.wants_sealed = ping["seal"] or self.wants_sealed
        self._name, self._taken = ping.get("name"), ping.get("taken") or self._taken
        self._doubt, self._ledger_key, self.is_blocked = ping.get("doubt"), ping.get("seat"), bool(ping.get("blocked"))

    def end(self) -> None:
        if self._ledger_key and not self.has_ended:
            ranks.release_rank(self.run.writer.root, self._ledger_key, self.id)
        self.has_ended = True

    def _only_announces(self) -> bool:
        """A watcher sends a copy of its rank's first row while the rank cannot. That stream is no second rank."""
        has_only_runs = self.marks("received").keys() == {"runs"}
        return has_only_runs and any(
            other.rank == self.rank and other.marks("received").keys() - {"runs"} for other in self.run.streams.values()
        )

    def presence(self) -> RankStatus:
        return RankStatus(
            run=self.run.id,
            name=self._name,
            rank=self.rank,
            stream=self.id,
            has_ended=self.has_ended or self._only_announces(),
            taken=self._taken,
            doubt=self._doubt,
        )

    def open_orders(self) -> list[Order]:
        return [order for order in self.run.orders if order["number"] > self._taken[0]][:_ORDERS_AT_A_TIME]

    def take(self, header: dict[str, Any], frames: Sequence[memoryview]) -> None:
        """Ignores a batch that it has had, or that comes too early: the sender's next ping puts that right."""
        name, seq = header["table"], header["seq"]
        table = self.run.tables[name]
        last = table.received.get(self.id, 0)
        if seq <= last or (seq > last + 1 and header.get("oldest") is not True):
            return
        if seq > last + 1:
            self.has_gap = True
            message = (
                f"batches {last + 1} to {seq - 1} of `{name}` are not in this store, and the job no longer has them, "
                "so they are lost."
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
        if name == "runs" and set(rows["state"].to_pylist()) - {"live"}:
            self.end()
