"""One stream's side of the conversation with a collector: sends the outbox, and resends what did not arrive."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import zmq

from tracer.protocol import messages
from tracer.protocol.messages import Marks
from tracer.protocol.ranks import Join
from tracer.transport.connection import Connection
from tracer.transport.outbox import WINDOW_BYTES, Outbox

_PING_EVERY_S = 0.5
_PAUSE_IN_TROUBLE_S = 2.0


@dataclass
class Stream:
    run: str
    stream: str
    rank: int
    join: Join | None = None
    """Until a collector has assigned it a rank, `run` and `rank` are only what it proposes."""
    seat: str | None = None
    """The key of a ledger in which a later process may take its rank."""

    def address(self) -> dict[str, Any]:
        return dict(run=self.run, stream=self.stream, rank=self.rank)


class Link:
    """Belongs to one thread; others may only `wake` it, set `seal`, and read."""

    def __init__(self, endpoint: str, stream: Stream, outbox: Outbox, on_status: Callable[[dict[str, Any]], None]):
        self.stream = stream
        self.seal: Marks = {}
        """What someone is waiting to see in sealed files."""
        self.sealed: Marks = {}
        self.committed: Marks = {}
        """As of the status before the one that `on_status` is given."""
        self.heard_at = time.monotonic()
        """When a collector that can write last answered."""
        self.is_fresh = outbox.is_empty
        """True until a batch goes out, so that a collector need not search the store for this stream."""
        self.report: Callable[[], dict[str, Any]] = dict
        """What else each ping says."""
        self.place: Callable[[], dict[str, Any] | None] = lambda: None
        """Where the job is. Unlike a change in `report`, one in this does not bring the next ping forward."""
        self.connection = Connection(endpoint)
        self._outbox = outbox
        self._on_status = on_status
        self._reported: dict[str, Any] = {}
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._epoch = 0
        self._ping_at = 0.0
        self._asked_to_seal: Marks = {}
        self._send_from = math.inf  # nothing is sent before the first answer

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def exchange(self, timeout_s: float) -> None:
        """Sends what it can, waits up to `timeout_s` for something to happen, and handles the answers."""
        self.connection.tend()
        poller = zmq.Poller()
        poller.register(self._woken, zmq.POLLIN)
        try:
            self._transmit()
            poller.register(self.connection.socket, zmq.POLLIN)
        except zmq.Again:
            poller.register(self.connection.socket, zmq.POLLIN | zmq.POLLOUT)
        if self._woken in dict(poller.poll(math.ceil(timeout_s * 1000))):
            os.read(self._woken, 4096)
        while self.connection.socket.poll(0):
            self._handle(json.loads(self.connection.socket.recv()))

    def close(self) -> None:
        self.connection.close()
        os.close(self._woken)
        os.close(self._waker)

    def _transmit(self) -> None:
        now = time.monotonic()
        if self.stream.join:
            if now >= self._ping_at:
                header = messages.header("join", **self.stream.address(), join=self.stream.join)
                self.connection.socket.send(header, zmq.NOBLOCK)
                self._ping_at = now + _PING_EVERY_S
            return
        if now >= self._ping_at or self.report() != self._reported:
            self._ping({})
        if now < self._send_from:
            return
        wanted = dict(self.seal)  # before sending, so that all that it names has been sent when we ask
        while found := self._outbox.next_batch():
            batch, is_oldest = found
            place = dict(table=batch.table, seq=batch.seq, oldest=is_oldest)
            header = messages.header("batch", **self.stream.address(), **place)
            # Copied: a zero-copy send needs a thread of pyzmq's, which is gone, or cannot start, as Python exits.
            self.connection.socket.send_multipart([header, *batch.frames()], zmq.NOBLOCK)
            self._outbox.mark_sent(batch)
            self.is_fresh = False
        if "runs" in wanted and self._outbox.holds_back_last_row:  # a collector seals only once all of it has come
            wanted["runs"] = min(wanted["runs"], self._outbox.last["runs"] - 1)
        seal = {table: seq for table, seq in wanted.items() if seq > self.sealed.get(table, 0)}
        if seal and seal != self._asked_to_seal:
            self._ping(seal)

    def _ping(self, seal: Marks) -> None:
        echo = dict(epoch=self._epoch, sent=self._outbox.sent_marks())
        report = self.report()
        facts = dict(fresh=self.is_fresh, seat=self.stream.seat, seal=seal, echo=echo, place=self.place())
        header = messages.header("ping", **self.stream.address(), **facts, **report)
        self.connection.socket.send(header, zmq.NOBLOCK)
        self._reported = report
        self._ping_at = time.monotonic() + _PING_EVERY_S
        self._asked_to_seal = seal

    def _handle(self, status: dict[str, Any]) -> None:
        if status["type"] == "join" and self.stream.join:
            self.stream.run, self.stream.rank, self.stream.join = status["run"], status["rank"], None
            self._ping_at = 0.0
        self._on_status(status)
        if status["type"] != "status":
            return
        now = time.monotonic()
        if self._send_from == math.inf:
            self._send_from = now
        if not status.get("trouble") or status["committed"] != self.committed:
            self.heard_at = now
        self.committed = status["committed"]
        self._outbox.window_bytes = min(status.get("window_bytes", WINDOW_BYTES), WINDOW_BYTES)
        # What another store acknowledged will never be sealed in this one, so nobody may wait for that.
        acknowledged = self._outbox.acknowledged.items()
        self.sealed = status["sealed"] | {name: seq for name, seq in acknowledged if seq > self.committed.get(name, 0)}
        self._outbox.acknowledge(status["committed"])
        # A connection keeps order, so what was sent before the ping and has not been received never will be.
        if (echo := status.get("echo")) and echo["epoch"] == self._epoch:
            for table, seq in echo["sent"].items():
                if status["received"].get(table, 0) < seq:
                    self._outbox.rewind(table)
                    self._epoch += 1
                    self._send_from = now + _PAUSE_IN_TROUBLE_S * bool(status.get("trouble"))
