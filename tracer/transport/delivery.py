"""Sends a spool that its job left behind."""

import contextlib
import time
from pathlib import Path
from typing import Any

from tracer.protocol import endpoints, keys, paths
from tracer.protocol.messages import covers
from tracer.transport.link import Link, Stream
from tracer.transport.outbox import Outbox
from tracer.transport.private import PrivateCollector
from tracer.transport.spool import Spool

_PATIENCE_S = 15.0  # longer than a collector holds on to a silent stream


def deliver_spool(directory: Path, endpoint: str | None, store: Path | None) -> tuple[str, str]:
    """Returns the run, and the store that has it now. The spool is removed only then."""
    spool = Spool.load(directory.absolute())
    outbox = Outbox(spool, 0, 0)
    outbox.adopt_spool()
    stream = Stream(spool.label["run"], spool.label["stream"], spool.label["rank"], spool.label.get("join"))
    endpoint = endpoints.parse_endpoint(endpoint) if endpoint else spool.label.get("collector")
    heard: dict[str, Any] = {}
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(spool.close)
        if store or not endpoint:
            store = store.absolute() if store else spool.directory.parents[1]
            paths.check_writable(store)
            private = PrivateCollector(store, stream.stream)
            cleanup.callback(private.stop)
            endpoint = private.endpoint
        link = cleanup.enter_context(contextlib.closing(Link(endpoint, stream, outbox, heard.update)))
        link.seal = dict(outbox.last)
        while not ("sealed" in heard and covers(link.sealed, link.seal)):
            link.exchange(0.2)
            is_turned_away = link.connection.is_turned_away
            if is_turned_away or time.monotonic() - link.heard_at > _PATIENCE_S:
                cause = heard.get("trouble") or heard.get("refusal") or "does not answer"
                cause = f"{keys.TOKEN_VARIABLE} is missing or wrong" if is_turned_away else cause.rstrip(".")
                raise ConnectionError(
                    f"the collector at {endpoint}: {cause}. The spool is kept; --dir needs no daemon."
                )
        spool.remove()
    return stream.run, heard["dir"]
