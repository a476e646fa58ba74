import contextlib
import resource
import shlex
import socket
from pathlib import Path
from typing import Annotated

import typer

from collector.commands.terminal import complain, say
from tracer.protocol.paths import DEFAULT_DIR, local_directory


def serve(
    dir: Annotated[Path, typer.Option(envvar="TRACER_DIR", help="The directory to store the runs in.")] = Path(
        DEFAULT_DIR
    ),
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="ENDPOINT", help="Also listen at tcp://HOST:PORT or ipc:///PATH, as for jobs on other hosts."
        ),
    ] = None,
    http: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="PORT", help="Serve live reports on this port of localhost; 0 picks a free port."
        ),
    ] = None,
    notify: Annotated[
        str | None,
        typer.Option(envvar="TRACER_NOTIFY", metavar="URL", help="Post alarms, hangs and failures to this webhook."),
    ] = None,
) -> None:
    """Run the daemon, which stores the runs of many jobs."""
    from collector.commands import live_page, notifying
    from collector.listening import CannotListen
    from collector.server import Server
    from tracer.protocol import endpoints, keys

    with contextlib.suppress(ValueError, OSError):  # each sender takes a descriptor
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    webhook = None if notify is None else notifying.check_url(notify)
    own = endpoints.daemon_endpoint()
    endpoint = own if listen is None else endpoints.parse_endpoint(listen)
    with Server(local_directory(dir).resolve(), log=complain) as server, contextlib.ExitStack() as stack:
        bound = server.listen(endpoint)
        if endpoint != own:
            with contextlib.suppress(CannotListen):  # another daemon takes the jobs that name no collector
                server.listen(own)
        server.open_store()
        page = None if http is None else stack.enter_context(live_page.serving(server.directory, http))
        say(f"listening on {bound} and writing to {server.directory}")
        if bound.startswith("tcp://"):
            address, token = shlex.quote(_reachable(bound)), keys.own_keys().token.spell()
            say(f"export TRACER_COLLECTOR={address} {keys.TOKEN_VARIABLE}={token}")
        if page:
            say(f"the runs' pages are at {page[0]}")
            say(f"other users of this machine need the token: {page[0]}?token={page[1]}")
        if notify:
            stack.enter_context(notifying.posting(server.directory, notify))
            say(f"notices go to {webhook}")
        server.serve()
        if counts := server.refusals.counts:
            complain("refused in all: " + ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common()))


def _reachable(endpoint: str) -> str:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return f"tcp://{socket.gethostname() if host in ('0.0.0.0', '[::]') else host}:{port}"
