import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from collector.commands.terminal import DirOption, JsonOption, print_json, records


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A run's id or name.")],
    b: Annotated[str | None, typer.Argument(metavar="[B]", help="The other run. [default: A, with --ranks]")] = None,
    dir: DirOption = None,
    dir_b: Annotated[Path | None, typer.Option(help="B's store, if it is another.")] = None,
    rtol: Annotated[float, typer.Option(help="The tolerance, relative to a tensor's size.")] = 1e-5,
    atol: Annotated[float, typer.Option(help="Differences up to this size do not count.")] = 0.0,
    ranks: Annotated[tuple[int, int] | None, typer.Option(help="Compare this rank of A with that of B.")] = None,
    json: JsonOption = False,
) -> None:
    """Find the first step and node where two runs, or two ranks, part. Exits with 1 if they do."""
    import pandas as pd

    import analysis

    left, right = analysis.open_run(dir, a), analysis.open_run(dir_b or dir, b or a)
    if (left.dir, left.id) == (right.dir, right.id) and not ranks:
        raise ValueError(f"A and B are both {left.id}: name two runs (`collector runs` has their ids), or give --ranks")
    found = analysis.diff(left, right, rtol, atol=atol, ranks=ranks)
    if not (found.differs or found.growth.compared.any() or found.growth[["loss", "loss_b"]].notna().all(axis=1).any()):
        raise ValueError("nothing to compare: the runs share no step with a loss, or with values from level 1000")
    if json:
        fields = {name: records(part) if isinstance(part, pd.DataFrame) else part for name, part in vars(found).items()}
        first = found.first and records(pd.DataFrame([dataclasses.asdict(found.first)]))[0]
        print_json(fields | dict(first=first, differs=found.differs))
    else:
        print(found)
    raise typer.Exit(int(found.differs))
