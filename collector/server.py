"""The collector's loop: receive, commit, and only then acknowledge."""

import contextlib
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from collector.decoding import decode_header, plain_place
from collector.listening import Listeners, Peer
from collector.places import LivePlaces
from collector.refusals import Refusal, Refusals
from collector.runs import OpenRun
from collector.store import writers
from collector.store.table import seal_leftovers
from collector.streams import Stream
from collector.troubles import Troubles
from tracer.protocol import control, messages, paths, ranks

MAX_STREAMS = 4096
FORGET_AFTER_S = 10.0
_MAX_PENDING_BYTES = 192 << 20
_ALL_WINDOWS_BYTES = 384 << 20
"""Shared among the senders, as what each may have on its way. This is what bounds our memory."""
_TICK_S = 0.1
_WRITE_FOR_S = 0.2
"""Between two looks at the sockets, so that hundreds of runs cannot make us seem away."""


class Server:
    def __init__(self, directory: Path, log: Callable[[str], None]) -> None:
        paths.check_writable(directory)
        self.directory = directory
        self.refusals = Refusals(log)
        self._log = log
        self._cleanup = contextlib.ExitStack()
        self._listeners = Listeners(self._cleanup.enter_context(zmq.Context()), self._cleanup, self.refusals)
        self._host = socket.gethostname()
        self._store: writers.OpenStore | None = None
        """None until it is opened, and again from when it is deleted until a sender needs it."""
        self._places: LivePlaces | None = None
        self._runs: dict[str, OpenRun] = {}
        self._stream_count = 0
        self._troubles = Troubles(directory, log)
        self._stopping = False
        self._cleanup.callback(self._close_store)

    def __enter__(self) -> "Server":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                signal.signal(number, self._stop)
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def listen(self, endpoint: str) -> str:
        """Returns the endpoint with its port filled in."""
        return self._listeners.listen(endpoint)

    def open_store(self) -> writers.OpenStore:
        self._store = writers.OpenStore(self.directory)
        self._places = LivePlaces(self.directory, self._store.writer.number)
        for error in seal_leftovers(self._store.writer):
            self._troubles.failed(error)
        return self._store

    def serve(self, is_orphaned: Callable[[], bool] = lambda: False) -> None:
        """Until a signal comes, or the only job that it serves is gone."""
        while not self._stopping and not is_orphaned():
            self._receive(_TICK_S)
            self._tend()
        give_up_at = time.monotonic() + 1
        while self._receive(0.01) and time.monotonic() < give_up_at:
            self._tend()
        for run in self._runs.values():
            for stream in run.streams.values():
                if is_orphaned() and not stream.has_ended:
                    run.add_own_row("runs", stream.rank, state="crashed", reason="killed")
                    stream.end()
            self._close(run)
        if self._places:
            self._places.write(everything=True)

    def _stop(self, number: int, frame: object) -> None:
        self._stopping = True

    # Messages

    def _receive(self, timeout_s: float) -> bool:
        """Takes messages until the time is over, or something has to be written. Returns whether any came."""
        until, size_bytes = time.monotonic() + timeout_s, 0
        is_urgent = False
        while size_bytes < 8 << 20 and (left_s := until - time.monotonic()) > 0:
            # When a sender waits for a seal, we take only what is here already: one seal then serves many ranks.
            if not (received := self._listeners.receive(0 if is_urgent else left_s)) and is_urgent:
                break
            for peer, frames in received:
                size_bytes += 1 + sum(map(len, frames))
                is_urgent |= self._handle(peer, frames)
        return size_bytes > 0

    def _handle(self, peer: Peer, frames: list[memoryview]) -> bool:
        """Returns whether a sender is now waiting for a seal."""
        try:
            header = decode_header(frames[0])
            if header["type"] not in ("batch", "ping"):
                self._send(peer, header["type"], **self._answer(header))
                return False
            stream = self._stream(header)
            stream.peer, stream.heard_at = peer, time.monotonic()
            if header["type"] == "batch":
                stream.take(header, frames[1:])
                self._log_gap(stream)
                if stream.has_ended and self._places:
                    self._places.drop(stream.run.id, stream.rank)
                return False
            stream.hear(header)
            if header.get("place") and self._places and not stream.has_ended:
                self._places.take(stream.run.id, stream.rank, plain_place(header["place"]))
            self._send_status(stream, echo=header.get("echo"))
            return bool(header["seal"])
        except Refusal as refusal:
            self.refusals.count(refusal)
            self._send(peer, "refusal", refusal=str(refusal))
        except OSError as error:
            self._send(peer, "refusal", trouble=self._troubles.failed(error))
        return False

    def _log_gap(self, stream: Stream) -> None:
        if stream.has_gap and not stream.run.is_gap_logged:
            stream.run.is_gap_logged = True
            self._log(
                f"run {stream.run.id} has earlier rows that are not in {self.directory}: "
                "they went to another store, or were lost with their job"
            )

    def _answer(self, question: dict[str, Any]) -> dict[str, Any]:
        if question["type"] == "join":
            proposed = ranks.Assignment(question["run"], question["rank"], question["stream"])
            return ranks.assign_rank(self.directory, question["join"], proposed)._asdict()
        if question["type"] == "place":
            return dict(places=self._take_place(question))
        if question["type"] == "ranks":
            return dict(ranks=control.heard_ranks(self.directory))
        if question["type"] == "set":
            if all(rank["run"] != question["run"] for rank in control.heard_ranks(self.directory)):
                raise Refusal("that run is not live")
            order = {name: question[name] for name in ("run", "changes", "steps", "reset")}
            return dict(number=control.post_order(self.directory, **order))
        counts = dict(runs=len(self._runs), senders=self._stream_count, refusals=self.refusals.counts)
        return dict(counts, trouble=self._troubles.current)

    def _take_place(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """From a rank's watcher, which may ask for the places of all ranks."""
        run = message["run"]
        if not (self._places and (run in self._runs or paths.table_files(self.directory, "runs", run))):
            return []
        self._places.take(run, message["rank"], plain_place(message["place"]))
        return self._places.of_all_ranks(run) if message["wants_all"] else []

    def _stream(self, header: dict[str, Any]) -> Stream:
        run = self._runs.get(header["run"])
        if run and (stream := run.streams.get(header["stream"])):
            return stream
        if self._stream_count >= MAX_STREAMS:
            raise Refusal(f"this collector has {MAX_STREAMS} senders already", "busy")
        self._leave_deleted_store()  # or a new sender would join a store that is gone
        store, run = self._store or self.open_store(), self._runs.get(header["run"])
        if not store.claims.claim(header["stream"]):
            raise Refusal(
                "another collector for this directory still has unwritten rows of this job: "
                "resume that collector, or stop it",
                "busy",
            )
        try:
            run = run or OpenRun(store.writer, header["run"], self._troubles)
            stream = Stream(run, header["stream"], header["rank"], header.get("fresh") is True)
        except OSError:
            store.claims.release(header["stream"])
            raise
        self._runs[run.id], run.streams[stream.id] = run, stream
        self._stream_count += 1
        return stream

    def _acknowledge(self, run: OpenRun, everyone: bool = False) -> None:
        for stream in run.streams.values():
            if everyone or stream.told != (stream.marks("committed"), stream.marks("sealed")):
                self._send_status(stream)

    def _send_status(self, stream: Stream, **fields: Any) -> None:
        committed, sealed = stream.told = stream.marks("committed"), stream.marks("sealed")
        marks = dict(received=stream.marks("received"), committed=committed, sealed=sealed)
        terms = dict(window_bytes=_ALL_WINDOWS_BYTES // self._stream_count, orders=stream.open_orders())
        fields |= dict(alarm=stream.run.drift_alarm) if stream.run.drift_alarm else {}
        self._send(stream.peer, "status", **marks, **terms, trouble=stream.run.trouble, **fields)

    def _send(self, peer: Peer, kind: str, **fields: Any) -> None:
        # If the peer is gone or slow, ROUTER drops this. Each status says everything, so the next one makes up for it.
        listener, identity = peer
        listener.send_multipart([identity, messages.header(kind, dir=str(self.directory), host=self._host, **fields)])

    # Between messages

    def _tend(self) -> None:
        began_at = time.monotonic()
        self._leave_deleted_store()
        if self._places:
            self._places.write()
        is_full = sum(run.pending_bytes for run in self._runs.values()) > _MAX_PENDING_BYTES
        for run in sorted(self._runs.values(), key=_turn):
            if (now := time.monotonic()) - began_at > _WRITE_FOR_S:
                break
            if run.is_deleted():
                self._forget_deleted(run)
                continue
            run.tended_at = now
            has_order = run.sync_control_files(now)
            has_written = run.may_write(now) and run.write(now, is_full)
            if has_order or has_written:
                self._acknowledge(run, everyone=has_order)
            self._forget_silent(run, now)

    def _forget_silent(self, run: OpenRun, now: float) -> None:
        """A sender that returns is found again in the store."""
        silent = [stream for stream in run.streams.values() if now - stream.heard_at > FORGET_AFTER_S]
        if len(silent) == len(run.streams):
            if not (run.may_write(now) and self._close(run)):
                return
            del self._runs[run.id]
        for stream in silent:
            if stream.marks("received") == stream.marks("committed"):
                self._forget(stream)

    def _forget(self, stream: Stream) -> None:
        assert self._store
        del stream.run.streams[stream.id]
        self._store.claims.release(stream.id)
        self._stream_count -= 1

    def _forget_deleted(self, run: OpenRun) -> None:
        """Its senders then find the store as they would after a restart, and send again what it lacks."""
        if not all(stream.has_ended for stream in run.streams.values()):
            self._log(f"files of run {run.id} were deleted from {self.directory}; its later rows are still stored")
        for stream in list(run.streams.values()):
            self._forget(stream)
        del self._runs[run.id]

    def _leave_deleted_store(self) -> None:
        """It is not made again at once, which would make an `rm -r` that is still at work fail."""
        if self._store and self._store.writer.is_deleted():
            for run in list(self._runs.values()):
                self._forget_deleted(run)
            self._close_store()

    def _close_store(self) -> None:
        if self._store:
            self._store.close()
        self._store = self._places = None

    def _close(self, run: OpenRun) -> bool:
        is_closed = run.close()
        self._acknowledge(run)
        return is_closed


def _turn(run: OpenRun) -> float:
    """The run that has waited longest comes first, and one that is being flushed has a head start."""
    return run.tended_at - 5 * any(stream.wants_sealed for stream in run.streams.values())
