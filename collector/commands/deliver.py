from pathlib import Path
from typing import Annotated

import typer

from collector.commands.terminal import say


def deliver(
    spool: Annotated[Path, typer.Argument(help="The directory that the job named as it ended.")],
    collector: Annotated[
        str | None, typer.Option(metavar="ENDPOINT", help="Send to this collector. [default: the job's]")
    ] = None,
    dir: Annotated[Path | None, typer.Option(help="Write to this store instead, with no daemon.")] = None,
) -> None:
    """Send the rows that a job had to leave on its own disk."""
    from tracer.transport.delivery import deliver_spool

    run, store = deliver_spool(spool, collector, dir)
    say(f"delivered the rest of run {run} to {store}")
