import contextlib
from pathlib import Path
from typing import Annotated

import typer

from collector.commands.terminal import complain, say
from tracer.protocol.paths import DEFAULT_DIR


def serve(
    dir: Annotated[Path, typer.Option(envvar="TRACER_DIR", help="Where to write.")] = Path(DEFAULT_DIR),
    listen: Annotated[
        str | None, typer.Option(metavar="ENDPOINT", help="ipc:///PATH or tcp://HOST:PORT, beside your own socket.")
    ] = None,
) -> None:
    """Run the daemon, which writes every job's rows to Parquet."""
    from collector.listening import CannotListen
    from collector.server import Server
    from tracer.protocol import endpoints

    own = endpoints.daemon_endpoint()
    endpoint = own if listen is None else endpoints.parse_endpoint(listen)
    with Server(dir.expanduser().resolve(), log=complain) as server:
        bound = server.listen(endpoint)
        if endpoint != own:
            with contextlib.suppress(CannotListen):  # another daemon takes the jobs that name no collector
                server.listen(own)
        server.open_store()
        say(f"listening on {bound} and writing to {server.directory}")
        server.serve()
