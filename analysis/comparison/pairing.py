"""Which step and rank of one run stands against which of the other."""

from dataclasses import dataclass

import pandas as pd

from analysis.info import read_info
from analysis.selection import check_rank
from analysis.source import Source

_COLUMNS = ["step", "rank", "train_step", "loss", "loss_scale", "level"]


@dataclass(frozen=True)
class Pairing:
    a: Source
    b: Source
    ranks: list[tuple[int, int]]
    steps: pd.DataFrame
    """A row for each pair, in order: the columns of `steps`, and the same again with `_b`."""


def pair(a: Source, b: Source, ranks: tuple[int, int] | None) -> Pairing:
    for source, rank in zip((a, b), ranks or (), strict=False):
        check_rank(source, rank)
    known_a, known_b = read_info(a).ranks, read_info(b).ranks
    pairs = [ranks] if ranks else [(rank, rank) for rank in known_a if rank in known_b] or [(known_a[0], known_b[0])]
    left, right = (source.read("steps", columns=_COLUMNS).to_pandas() for source in (a, b))
    # Validation shifts the numbers of the steps, but not of those that train.
    key = "train_step" if left.train_step.notna().any() and right.train_step.notna().any() else "step"
    left, right = (rows[rows[key].notna()].assign(key=rows[key]) for rows in (left, right))
    left = left.merge(pd.DataFrame(pairs, columns=["rank", "rank_b"]))
    steps = left.merge(right.add_suffix("_b"), left_on=["key", "rank_b"], right_on=["key_b", "rank_b"])
    steps = steps.drop(columns=["key", "key_b"]).astype({"train_step": "Int64"})
    return Pairing(a, b, pairs, steps.sort_values(["step", "rank"], ignore_index=True))
