"""A spool that outlasts its job: how it is left, and how it is sent later."""

import contextlib
import shlex
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tracer.core.notes import say
from tracer.protocol import endpoints, keys, paths
from tracer.protocol.messages import Marks, covers, encode
from tracer.protocol.tables import LOST_ROWS
from tracer.transport import introduction
from tracer.transport.link import Link, Stream
from tracer.transport.outbox import Outbox
from tracer.transport.private import PrivateCollector
from tracer.transport.spool import Spool

_PATIENCE_S = 15.0  # longer than a collector holds on to a silent stream


def describe_unstored(outbox: Outbox, lost: Iterable[str], trouble: str | None) -> str:
    """Says which rows a job ends with, and why. The spool did not take all those of the tables in `lost`."""
    cause = f"the collector {trouble.partition('. Senders keep')[0]}" if trouble else "no collector answered"
    text = f"ended before its last rows of {_listed(outbox.held)} were stored, as {cause}."
    if lost := list(lost):
        text += f" Rows of {_listed(lost)} are lost, as its spool failed too: {_spool_trouble(outbox)}."
    if outbox.spool.size_bytes:
        text += f" It left {'the others' if lost else 'them'} in {outbox.spool.directory}, for `collector deliver`."
    return text


def leave_spool(outbox: Outbox, introduced: introduction.Introduction, run: str) -> None:
    """As the job ends. What no collector has taken stays on its disk."""
    spool = outbox.spool
    if outbox.is_empty:
        spool.remove()
        return
    if lost := outbox.spill_all():
        say(
            f"{lost.total()} batches of run {run} are lost: no collector took them, "
            f"nor did {spool.directory}: {_spool_trouble(outbox)}"
        )
    if spool.size_bytes:
        spool.label["introduction"] = introduced.between({}, outbox.acknowledged)
        spool.label["last"] = outbox.held
        spool.sync()
        say(
            f"no collector has the last rows of run {run} yet. To deliver them later:\n"
            f"  collector deliver {shlex.quote(str(spool.directory))}"
        )
    spool.close()


def deliver_spool(directory: Path, endpoint: str | None, store: Path | None, force: bool = False) -> tuple[str, str]:
    """Returns the run, and the store that has it now. The spool is removed only then."""
    spool = Spool.load(directory.absolute())
    outbox = Outbox(spool, 0, 0)
    outbox.adopt_spool()
    return deliver(outbox, endpoint, store, force)


def deliver(
    outbox: Outbox, endpoint: str | None, store: Path | None, force: bool, patience_s: float | None = None
) -> tuple[str, str]:
    """Sends the last rows of a stream. The label of the outbox's spool says whose they are, and where they go."""
    spool, label = outbox.spool, outbox.spool.label
    outbox.has_last_row = True
    stream = Stream(label["run"], label["stream"], label["rank"], label.get("join"), label.get("seat"))
    if stream.join:
        stream.join.pop("process", None)  # a rank that has ended by now may have run beside this one
    endpoint = endpoints.parse_endpoint(endpoint) if endpoint else label.get("collector")
    heard: dict[str, Any] = {}

    def hear(status: dict[str, Any]) -> None:
        if status["type"] == "status" and "sealed" not in heard and not status["committed"]:
            if not (store or force):
                _check_store(label, Path(status["dir"]))
            introduction.repeat(label.get("introduction", []), outbox)
        if status["type"] == "status" and "sealed" not in heard:
            _note_lost(outbox, status["committed"])
            link.seal = dict(outbox.last)
        heard.update(status)

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(spool.close)
        if store or not endpoint:
            force = force or not store  # the job's own directory, wherever that has moved
            store = store.absolute() if store else spool.directory.parents[1]
            if not (force or paths.table_files(store, "runs", stream.run)):
                _check_store(label, store)
            paths.check_writable(store)
            private = PrivateCollector(store, stream.stream)
            cleanup.callback(private.stop)
            endpoint = private.endpoint
        link = cleanup.enter_context(contextlib.closing(Link(endpoint, stream, outbox, hear)))
        link.seal = dict(outbox.last)
        while not ("sealed" in heard and covers(link.sealed, link.seal)):
            link.exchange(0.2)
            is_turned_away = link.connection.is_turned_away
            if is_turned_away or time.monotonic() - link.heard_at > (patience_s or _PATIENCE_S):
                cause = heard.get("trouble") or heard.get("refusal") or "does not answer"
                cause = f"{keys.TOKEN_VARIABLE} is missing or wrong" if is_turned_away else cause.rstrip(".")
                own = f" Its run went to {_own_store(label)}." if label.get("store") else ""
                raise ConnectionError(
                    f"the collector at {endpoint}: {cause}. The spool is kept. "
                    f"To store it without a collector, give --dir.{own}"
                )
        spool.remove()
    return stream.run, heard["dir"]


def _note_lost(outbox: Outbox, committed: Marks) -> None:
    """The label lists the job's last batches. Without them, the run must not read as if it were whole."""
    last: Marks = outbox.spool.label.get("last", {})
    if lost := [table for table, seq in last.items() if max(outbox.last.get(table, 0), committed.get(table, 0)) < seq]:
        message = (
            f"the last rows of {_listed(lost)} are lost: {outbox.spool.directory} does not have them. "
            "The job could not write them, or its files were cut short."
        )
        say(message)
        # A number that the job has not used, or the collector would take this batch for one that it has.
        outbox.last["notes"] = max(marks.get("notes", 0) for marks in (outbox.last, last, committed))
        row = dict(step=0, time_ns=time.time_ns(), topic=LOST_ROWS, message=message)
        outbox.put("notes", encode([row]), b"", force=True)


def _listed(tables: Iterable[str]) -> str:
    return ", ".join(f"`{table}`" for table in tables)


def _spool_trouble(outbox: Outbox) -> str:
    return (outbox.spool_error and outbox.spool_error.strerror) or "its disk is full"


def _check_store(label: dict[str, Any], store: Path) -> None:
    """For a `store` that has none of the stream's rows."""
    if label.get("store") and Path(label["store"]).resolve() != store.resolve():
        raise ValueError(
            f"run {label['run']} went to {_own_store(label)}, and {store} has none of it. The spool is kept: "
            "deliver it there, or split the run with --force."
        )


def _own_store(label: dict[str, Any]) -> str:
    return f"{label['store']} on {label['host']}" if label.get("host") else str(label["store"])
