"""A spool that outlasts its job: how it is left, and how it is sent later."""

import contextlib
import shlex
import time
from pathlib import Path
from typing import Any

from tracer.core.notes import say
from tracer.protocol import endpoints, keys, paths
from tracer.protocol.messages import covers
from tracer.transport import introduction
from tracer.transport.link import Link, Stream
from tracer.transport.outbox import Outbox
from tracer.transport.private import PrivateCollector
from tracer.transport.spool import Spool

_PATIENCE_S = 15.0  # longer than a collector holds on to a silent stream


def leave_spool(outbox: Outbox, introduced: introduction.Introduction, run: str) -> None:
    """As the job ends. What no collector has taken stays on its disk."""
    spool = outbox.spool
    if outbox.is_empty:
        spool.remove()
        return
    if lost := outbox.spill_all():
        say(f"{lost} batches of run {run} are lost: no collector took them, nor did {spool.directory}")
    if spool.size_bytes:
        spool.label["introduction"] = introduced.between({}, outbox.acknowledged)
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
    outbox.has_last_row = True
    label = spool.label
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
            if is_turned_away or time.monotonic() - link.heard_at > _PATIENCE_S:
                cause = heard.get("trouble") or heard.get("refusal") or "does not answer"
                cause = f"{keys.TOKEN_VARIABLE} is missing or wrong" if is_turned_away else cause.rstrip(".")
                own = f" Its run went to {_own_store(label)}." if label.get("store") else ""
                raise ConnectionError(
                    f"the collector at {endpoint}: {cause}. The spool is kept; --dir needs no daemon.{own}"
                )
        spool.remove()
    return stream.run, heard["dir"]


def _check_store(label: dict[str, Any], store: Path) -> None:
    """For a `store` that has none of the stream's rows."""
    if label.get("store") and Path(label["store"]).resolve() != store.resolve():
        raise ValueError(
            f"run {label['run']} went to {_own_store(label)}, and {store} has none of it. The spool is kept: "
            "deliver it there, or split the run with --force."
        )


def _own_store(label: dict[str, Any]) -> str:
    return f"{label['store']} on {label['host']}" if label.get("host") else str(label["store"])
