"""The `collector` command. Each subcommand imports what it needs only when it runs, so that help is quick."""

import sys
from typing import Annotated

import typer

from collector.commands import (
    audit,
    check,
    deliver,
    diff,
    export,
    graph,
    prune,
    replay,
    report,
    runs,
    serve,
    set,
    show,
    status,
    where,
)
from collector.commands.terminal import complain

app = typer.Typer(
    help="Shows, compares and manages the runs that nodetrace records. "
    "Record one with `python -m tracer train.py`, and then try `collector show`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(serve.serve, runs.runs, show.show, diff.diff, report.report, export.export, graph.graph, replay.replay),
    *(where.where, audit.audit, set.set, status.status, prune.prune, deliver.deliver),
):
    app.command()(command)
app.command(context_settings=dict(allow_interspersed_args=False, ignore_unknown_options=True))(check.check)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(f"nodetrace {version('nodetrace')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _expected_errors() -> tuple[type[Exception], ...]:
    """DuckDB's are what a damaged file gives. Only a command that reads has imported it."""
    return (OSError, ValueError, *([sys.modules["duckdb"].Error] if "duckdb" in sys.modules else []))


def main() -> None:
    try:
        app()
    except _expected_errors() as error:
        complain(str(error))
        sys.exit(2)
