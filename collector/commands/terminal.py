"""Options that commands share, and output in which users' text stays text."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracer.protocol.text import printable

if TYPE_CHECKING:
    import pandas as pd

RunArgument = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="A run's id or name. [default: the latest run]")
]
DirOption = Annotated[
    Path | None,
    typer.Option(
        "--dir",
        help="The directory that holds the runs. [default: TRACER_DIR, or ./traces and that of your `collector serve`]",
    ),
]
CollectorOption = Annotated[
    str | None,
    typer.Option(
        envvar="TRACER_COLLECTOR",
        metavar="ENDPOINT",
        help="The address of a `collector serve`. [default: yours on this machine]",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(f"collector: {printable(text)}", file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def records(frame: "pd.DataFrame") -> list[dict[str, Any]]:
    return list(json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15)))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[str]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    headers = (Column(name, justify="left" if name in left else "right", overflow="fold") for name in columns)
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    # A pipe has no width, and what reads it needs each name in one piece.
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000).print(table)


def size(size_bytes: float) -> str:
    from rich.filesize import decimal

    return decimal(int(size_bytes))
