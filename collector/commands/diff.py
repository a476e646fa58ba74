import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from collector.commands.terminal import DirOption, JsonOption, print_json, records, say


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A run's id or name.")],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help="The other run. [default: A, with --ranks]")] = None,
    dir: DirOption = None,
    dir_b: Annotated[Path | None, typer.Option(help="The directory that holds B. [default: the same as for A]")] = None,
    rtol: Annotated[
        str,
        typer.Option(
            metavar="R|auto",
            help="The tolerance, relative to the size of a tensor's values; auto chooses it from the dtype.",
        ),
    ] = "1e-5",
    atol: Annotated[float, typer.Option(help="Differences up to this size do not count.")] = 0.0,
    ranks: Annotated[
        tuple[int, int] | None, typer.Option(help="Compare one rank of A with one of B, as in --ranks 0 1.")
    ] = None,
    match: Annotated[
        str,
        typer.Option(
            metavar="names|values",
            help="Pair A's nodes with B's by their names, or by their values if the names differ.",
        ),
    ] = "names",
    name_map: Annotated[Path | None, typer.Option("--map", help="A TOML file that pairs A's nodes with B's.")] = None,
    save_map: Annotated[
        Path | None, typer.Option(help="Write the pairs to this file, to edit and give to --map.")
    ] = None,
    table: Annotated[bool, typer.Option("--table", help="Also print a row for every pair of nodes.")] = False,
    json: JsonOption = False,
) -> None:
    """Find where two runs or ranks begin to differ. Names the step and the node, and exits with 1 if they differ."""
    import pandas as pd

    import analysis
    from analysis.comparison.table import lines

    left, right = analysis.open_run(dir, a), analysis.open_run(dir_b or dir, b or a)
    if (left.dir, left.id) == (right.dir, right.id) and not ranks:
        raise ValueError(f"A and B are both {left.id}: name two runs (`collector runs` has their ids), or give --ranks")
    found = analysis.diff(left, right, _tolerance(rtol), atol=atol, ranks=ranks, match=match, name_map=name_map)
    if not (found.differs or found.growth.compared.any() or found.growth[["loss", "loss_b"]].notna().all(axis=1).any()):
        raise ValueError("nothing to compare: the runs share no step with a loss, or with values from level 1000")
    if save_map:
        found.save_map(save_map)
    if json:
        fields = {name: records(part) if isinstance(part, pd.DataFrame) else part for name, part in vars(found).items()}
        first = found.first and records(pd.DataFrame([dataclasses.asdict(found.first)]))[0]
        print_json(fields | dict(first=first, differs=found.differs))
    else:
        print(found)
        for line in ["", *lines(found.pairs)] if table else []:
            say(line)
    raise typer.Exit(int(found.differs))


def _tolerance(text: str) -> Any:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise ValueError(f"--rtol must be a number or auto, not {text!r}") from None
