from pathlib import Path
from typing import Annotated

import typer

from collector.commands.terminal import complain, say
from tracer.protocol.paths import local_directory


def deliver(
    spool: Annotated[
        Path,
        typer.Argument(help="The directory that the job printed when it ended, or one that contains several of those."),
    ],
    collector: Annotated[
        str | None, typer.Option(metavar="ENDPOINT", help="Send to this collector. [default: the job's]")
    ] = None,
    dir: Annotated[
        Path | None, typer.Option(help="Write the rows to this directory of runs instead. Needs no `collector serve`.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Deliver even if the rest of the run is in another directory.")
    ] = False,
) -> None:
    """Send the rows that a job had to leave on its own disk."""
    from tracer.transport.delivery import deliver_spool
    from tracer.transport.spool import Spool

    found, failures = Spool.find(local_directory(spool)), 0
    for directory in found:
        try:
            run, store = deliver_spool(directory, collector, dir and local_directory(dir), force)
        except (OSError, ValueError) as error:
            if len(found) == 1:
                raise
            complain(f"{directory.name}: {error}")
            failures += 1
        else:
            say(f"delivered the rest of run {run} to {store}")
    if failures:
        raise ValueError(f"{failures} of the {len(found)} spools in {spool} were not delivered")
