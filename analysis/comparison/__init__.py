"""Where two runs, or two ranks, part."""

import dataclasses
import math
import operator
import os
from typing import Literal

import pandas as pd

from analysis.comparison import causes, facts, matching, paired, table, values
from analysis.comparison.name_map import NameMap, load
from analysis.comparison.pairing import Pairing, pair
from analysis.comparison.result import Diff, Divergence
from analysis.comparison.side import Side
from analysis.run import Run
from analysis.sql import one_database


@one_database()
def diff(
    a: Run,
    b: Run,
    rtol: float | Literal["auto"] = 1e-5,
    *,
    atol: float = 0.0,
    ranks: tuple[int, int] | None = None,
    match: str = "names",
    name_map: NameMap | str | os.PathLike[str] | None = None,
) -> Diff:
    """Finds the first step and node at which two runs differ. Print the result, or read its `first` and `differs`.

    It compares steps that have the same `train_step`, and ranks that have the same number. With `ranks=(0, 1)`, it
    compares rank 0 of `a` with rank 1 of `b`.

    Two tensors differ where they are further apart than both `rtol` of their size and `atol`. With `rtol="auto"`, each
    tensor's tolerance follows from its dtype and from the rounding before it.

    `match` pairs the nodes by their "names", or by their "values" and order. `name_map`, a dict of globs or the path of
    a file, gives pairs that hold in either case.

    Example:

        found = analysis.diff(reference, port, rtol="auto", match="values")
        print(found.first.node, found.first.node_b, found.first.cause)
    """
    if not (isinstance(a, Run) and isinstance(b, Run)):
        raise TypeError(f"diff takes two runs from analysis.open_run(), not {a!r} and {b!r}")
    _check_options(rtol, atol, match)
    entries = None if name_map is None else load(name_map)
    if ranks is not None:
        try:
            rank_a, rank_b = map(operator.index, ranks)
        except (TypeError, ValueError):
            raise TypeError(f"ranks must be two integers, one for each run, not {ranks!r}") from None
        ranks = rank_a, rank_b
    pairing = pair(a._source, b._source, ranks)
    sides = Side(pairing, ""), Side(pairing, "_b")
    steps = sorted(sides[0].pairs_with_values() & sides[1].pairs_with_values())
    names = None
    if match == "names" and entries is None:
        matches = matching.by_name(*sides)
        only_a, only_b, shared, changed = facts.structure(pairing)
        changed = changed[~changed.what.str.startswith("dtype")].reset_index(drop=True) if rtol == "auto" else changed
    else:
        matches = matching.find(*sides, steps, match == "values", entries or {})
        names = dict(zip(matches.tensors.node_b, matches.tensors.node, strict=True))
        only_a, only_b, shared = matches.only_a, matches.only_b, len(names)
        changed = pd.DataFrame(columns=facts.CHANGED)
    if names is None and rtol != "auto":
        first, growth = values.compare(pairing, rtol, atol)
        shown = paired.one_step(pairing, matches, _pair_of(pairing, first) or steps[:1], rtol, atol)
    else:
        first, growth, shown = paired.compare(pairing, matches, steps, rtol, atol)
    if first and first.node:
        first = dataclasses.replace(first, cause=causes.find(first, shown, matches, steps[:1], rtol))
    suffixes = [f", rank {rank}" for rank in ranks] if ranks else ["", ""]
    return Diff(
        labels=(_label(a) + suffixes[0], _label(b) + suffixes[1]),
        rtol=rtol,
        first=first,
        growth=growth,
        only_a=only_a,
        only_b=only_b,
        shared=shared,
        changed=changed,
        slower=facts.slower(pairing, names),
        setup=facts.setup(pairing),
        match="map" if match == "names" and entries is not None else match,
        pairs=table.build(shown, matches),
    )


def _check_options(rtol: float | str, atol: float, match: str) -> None:
    if match not in ("names", "values"):
        raise ValueError(f"match must be 'names' or 'values', not {match!r:.100}")
    if isinstance(rtol, str) and rtol != "auto":
        raise ValueError(f"rtol must be a number or 'auto', not {rtol!r}")
    for name, tolerance in dict(rtol=0 if isinstance(rtol, str) else rtol, atol=atol).items():
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"{name} must be 0 or more, and finite, not {tolerance!r}")


def _pair_of(pairing: Pairing, first: Divergence | None) -> list[int]:
    if not (first and first.node):
        return []
    return list(pairing.steps.index[(pairing.steps.step == first.step) & (pairing.steps["rank"] == first.rank)][:1])


def _label(run: Run) -> str:
    return f"{run.id} ({run.name})" if run.name else run.id
