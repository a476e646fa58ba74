"""The table with a row for each pair of nodes, as a DataFrame and as text."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.comparison import tolerance
from analysis.comparison.matching import Matches

_NUMBERS = ["forward", "forward_new", "backward", "backward_new", "tolerance"]
_SHOWN = 8


def build(step: pd.DataFrame, matches: Matches) -> pd.DataFrame:
    """`step` has the paired tensors of one step. A pair that did not run in it has no numbers."""
    rows = step.assign(new=_new_shares(step))
    order = rows.node[rows.phase == "forward"].drop_duplicates()
    pairs = matches.tensors.drop_duplicates("node").set_index("node")[["node_b"]]
    others = matches.a.nodes.index.intersection(pairs.index).difference(list(order), sort=False)
    pairs = pairs.reindex([*order, *others]).join(matches.a.nodes.kind)
    for phase in ("forward", "backward"):
        worst = rows[rows.phase == phase].sort_values("difference").drop_duplicates("node", keep="last")
        worst = worst.set_index("node").reindex(pairs.index)
        pairs[phase], pairs[f"{phase}_new"] = worst.difference, worst.new
        if phase == "forward":
            pairs["tolerance"] = worst.tolerance
    pairs = pairs.astype(dict.fromkeys(_NUMBERS, float)).reset_index(names="node")
    return pairs[["node", "node_b", "kind", *_NUMBERS]]


def _new_shares(step: pd.DataFrame) -> "pd.Series[float]":
    """The share of each difference that neither an earlier tensor of its pass nor the dtype's rounding has reached."""
    difference = step.difference.clip(upper=1e9)
    earlier = difference.mask(step.is_parameter & (step.phase == "backward"), 0).groupby(step.phase).cummax()
    known = np.maximum(
        earlier.groupby(step.phase).shift(fill_value=0), tolerance.rounding(step.precision.to_numpy()) / 4
    )
    # The backward pass starts with all that the forward pass has got wrong.
    inherited = difference[step.phase == "forward"].to_numpy().max(initial=0)
    known = np.maximum(known, inherited * (step.phase == "backward"))
    return pd.Series((1 - known / difference.where(difference > 0)).clip(lower=0).fillna(0))


def excerpt(pairs: pd.DataFrame, node: str | None) -> pd.DataFrame:
    """The rows around `node`, or else evenly spaced ones. Of the parameters, it keeps only `node`."""
    rows = pairs[((pairs.kind != "parameter") & pairs.forward.notna()) | (pairs.node == node)]
    if len(at := np.flatnonzero(rows.node == node)):
        return rows[max(at[0] - _SHOWN // 2, 0) :][:_SHOWN]
    return rows.iloc[np.linspace(0, len(rows) - 1, min(_SHOWN, len(rows))).round().astype(int)]


def lines(pairs: pd.DataFrame) -> Iterator[str]:
    yield f"  {'forward':>8}  {'new':>4}  {'tolerance':>9}  {'backward':>8}  {'new':>4}  node in A, and in B"
    for row in pairs.to_dict("records"):
        forward, limit, backward = (_number(row[name], ".2g") for name in ("forward", "tolerance", "backward"))
        new, new_backward = (_number(row[name], ".0%") for name in ("forward_new", "backward_new"))
        names = row["node"] if row["node"] == row["node_b"] else f"{row['node']}, {row['node_b']}"
        yield f"  {forward:>8}  {new:>4}  {limit:>9}  {backward:>8}  {new_backward:>4}  {names}"


def _number(value: float, form: str) -> str:
    return "-" if np.isnan(value) else format(value, form)
