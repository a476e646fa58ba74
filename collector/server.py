"""The collector's loop: receive, commit, and only then acknowledge."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from collector.decoding import Refusal, decode_header
from collector.listening import listen
from collector.store import writers
from collector.store.table import seal_leftovers
from collector.streams import OpenRun, Stream
from tracer.protocol import messages, paths
from tracer.protocol.messages import covers

MAX_STREAMS = 4096
_MAX_PENDING_BYTES = 192 << 20
_FORGET_AFTER_S = 10.0
_TICK_S = 0.1

Peer = tuple[zmq.Socket[bytes], bytes]


class Server:
    def __init__(self, directory: Path, log: Callable[[str], None]) -> None:
        paths.check_writable(directory)
        self.directory = directory
        self.refused = 0
        self._log = log
        self._cleanup = contextlib.ExitStack()
        self._context = self._cleanup.enter_context(zmq.Context())
        self._poller = zmq.Poller()
        self._runs: dict[str, OpenRun] = {}
        self._trouble: str | None = None
        self._stopping = False

    def __enter__(self) -> "Server":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                signal.signal(number, self._stop)
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def listen(self, endpoint: str) -> str:
        """Returns the endpoint with its port filled in."""
        listener = listen(self._context, endpoint, self._cleanup)
        self._poller.register(listener, zmq.POLLIN)
        return listener.getsockopt_string(zmq.LAST_ENDPOINT)

    def open_store(self) -> None:
        self._writer = writers.claim_lowest(self.directory)
        self._cleanup.enter_context(self._writer.lock)
        self._attempt(lambda: seal_leftovers(self._writer))

    def serve(self, is_orphaned: Callable[[], bool] = lambda: False) -> None:
        """Until a signal comes, or the only job that it serves is gone."""
        while not self._stopping and not is_orphaned():
            self._receive(_TICK_S)
            self._tend()
        give_up_at = time.monotonic() + 1
        while self._receive(0.01) and time.monotonic() < give_up_at:
            self._tend()
        for run in list(self._runs.values()):
            for stream in run.streams.values():
                if is_orphaned() and not stream.has_ended:
                    run.add_own_row("runs", stream.rank, state="crashed", reason="killed")
            self._close(run)

    def _stop(self, number: int, frame: object) -> None:
        self._stopping = True

    def _receive(self, timeout_s: float) -> bool:
        """Takes messages until the time is over, or something has to be written. Returns whether any came."""
        until, size_bytes, is_urgent = time.monotonic() + timeout_s, 0, False
        while size_bytes < 8 << 20 and not is_urgent and (left_s := until - time.monotonic()) > 0:
            for listener, _ in self._poller.poll(int(left_s * 1000) + 1):
                identity, *frames = listener.recv_multipart(copy=False)
                size_bytes += 1 + sum(map(len, frames))
                is_urgent |= self._handle((listener, identity.bytes), [frame.buffer for frame in frames])
        return size_bytes > 0

    def _handle(self, peer: Peer, frames: list[memoryview]) -> bool:
        """Returns whether a sender is now waiting for a seal."""
        try:
            header = decode_header(frames[0])
            if header["type"] == "info":
                self._send(peer, "info", refused=self.refused)
                return False
            stream = self._stream(header)
            stream.peer, stream.heard_at = peer, time.monotonic()
            if header["type"] == "batch":
                stream.take(header, frames[1:])
            else:
                stream.wants_sealed = header["seal"] or stream.wants_sealed
                self._send_status(stream, echo=header.get("echo"))
            return header["type"] == "ping" and bool(header["seal"])
        except Refusal as refusal:
            self._refuse(str(refusal))
            self._send(peer, "refusal", refusal=str(refusal))
        except OSError as error:
            self._fail(error)
            self._send(peer, "refusal", trouble=self._trouble)
        return False

    def _refuse(self, reason: str) -> None:
        self.refused += 1
        if self.refused.bit_count() == 1:
            self._log(f"refused a message ({self.refused} so far): {reason}")

    def _stream(self, header: dict[str, Any]) -> Stream:
        run = self._runs.get(header["run"])
        if run and (stream := run.streams.get(header["stream"])):
            return stream
        if sum(len(run.streams) for run in self._runs.values()) >= MAX_STREAMS:
            raise Refusal(f"this collector has {MAX_STREAMS} senders already")
        if run is None:
            run = self._runs[header["run"]] = OpenRun(self._writer, header["run"])
        stream = run.streams[header["stream"]] = Stream(
            run, header["stream"], header["rank"], header.get("fresh") is True
        )
        return stream

    def _tend(self) -> None:
        now = time.monotonic()
        tables = [table for run in self._runs.values() for table in run.tables.values()]
        is_full = sum(table.pending_bytes for table in tables) > _MAX_PENDING_BYTES
        for run in list(self._runs.values()):
            wanted, has_written = self._wanted_seals(run), False
            for name, table in run.tables.items():
                if name in wanted or table.is_seal_due(now):
                    has_written |= self._attempt(table.seal)
                elif table.is_commit_due(now) or (is_full and table.pending_bytes):
                    has_written |= self._attempt(table.commit)
            if has_written:
                self._acknowledge(run)
            # A sender that returns is found again in the store.
            silent = [stream for stream in run.streams.values() if now - stream.heard_at > _FORGET_AFTER_S]
            if len(silent) == len(run.streams):
                self._close(run)

    def _wanted_seals(self, run: OpenRun) -> set[str]:
        wanted: set[str] = set()
        for stream in run.streams.values():
            if stream.wants_sealed and covers(stream.marks("received"), stream.wants_sealed):
                wanted.update(stream.wants_sealed, ["notes"])
                stream.wants_sealed = {}
        return wanted

    def _close(self, run: OpenRun) -> None:
        closed = [self._attempt(table.close) for table in run.tables.values()]
        if all(closed):
            del self._runs[run.id]
        else:
            for stream in run.streams.values():
                stream.heard_at = time.monotonic()  # try again later
        self._acknowledge(run)

    def _attempt(self, write: Callable[[], None]) -> bool:
        try:
            write()
        except OSError as error:
            self._fail(error)
            return False
        if self._trouble and time.monotonic() - self._failed_at > 5:
            self._trouble = None
            self._log(f"can write to {self.directory} again")
        return True

    def _fail(self, error: OSError) -> None:
        self._failed_at = time.monotonic()
        if not self._trouble:
            cause = os.strerror(error.errno) if error.errno else error
            self._trouble = f"cannot write to {self.directory}: {cause}. Senders keep their rows until it can."
            self._log(self._trouble)

    def _acknowledge(self, run: OpenRun) -> None:
        for stream in run.streams.values():
            if stream.told != (stream.marks("committed"), stream.marks("sealed")):
                self._send_status(stream)

    def _send_status(self, stream: Stream, **fields: Any) -> None:
        committed, sealed = stream.told = stream.marks("committed"), stream.marks("sealed")
        marks = dict(received=stream.marks("received"), committed=committed, sealed=sealed)
        self._send(stream.peer, "status", **marks, trouble=self._trouble, **fields)

    def _send(self, peer: Peer, kind: str, **fields: Any) -> None:
        # If the peer is gone or slow, ROUTER drops this. Each status says everything, so the next one makes up for it.
        listener, identity = peer
        header = messages.header(kind, dir=str(self.directory), host=socket.gethostname(), **fields)
        listener.send_multipart([identity, header])
