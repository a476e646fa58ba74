"""Replaces what the statistics say of a matched pair with what its full tensors say, where both runs have them."""

import contextlib
import itertools
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis import progress
from analysis.comparison import curves, gaps, tensors
from analysis.comparison.matching import Matches
from analysis.comparison.pairing import Pairing
from analysis.errors import NotFound

Stored = tuple[set[tuple[Any, ...]], set[tuple[Any, ...]]]
_KEYS = "SELECT DISTINCT step, rank, node, phase, output FROM tensors"
_MOST_AXES = 5


def stored(pairing: Pairing) -> Stored | None:
    """The step, rank, node, phase and output of each run's full tensors, if both runs have some."""
    if not (pairing.a.files("tensors") and pairing.b.files("tensors")):
        return None
    a, b = (set(source.sql(_KEYS).itertuples(index=False, name=None)) for source in (pairing.a, pairing.b))
    return a, b


def refine(step: pd.DataFrame, keys: Stored, matches: Matches, is_auto: bool, atol: float) -> pd.DataFrame:
    rows = step.to_dict("records")
    for row in progress.each(rows, "comparing tensors"):
        key = row["step"], row["rank"], row["node"], row["phase"], row["output"]
        key_b = row["step_b"], row["rank_b"], row["node_b"], row["phase"], row["output_b"]
        if key in keys[0] and key_b in keys[1] and np.isfinite(row["difference"]):
            with contextlib.suppress(NotFound):  # a chunk is still on its way, or was dropped: the statistics must do
                row.update(_compare(row, matches, is_auto, atol))
    return pd.DataFrame(rows, step.index)


def _compare(row: dict[Any, Any], matches: Matches, is_auto: bool, atol: float) -> dict[str, Any]:
    a, b = tensors.read(matches.a.source, row, ""), tensors.read(matches.b.source, row, "_b")
    if a.size != b.size or not a.size:
        return {}
    laid_out = b.reshape(a.shape) if row["is_ordered"] else _closest_layout(a, b, row)
    if laid_out is None:
        return {}
    largest, evidence = tensors.distance(a, laid_out, atol)
    if not largest:
        return dict(difference=0.0, rms_change=0.0)
    # One element of a gradient, or of a weight that Adam has updated, may be far off by rounding alone.
    counts_each = not is_auto or (row["phase"] == "forward" and not row["moved"])
    largest *= min(max(row["rms"], row["rms_b"]) / row["size"], 1) * counts_each if np.isfinite(largest) else 1
    found = dict(difference=max(_distance(a, laid_out) / row["size"], largest), evidence=evidence)
    if is_auto and row["phase"] == "forward" and row["precision"] > gaps.epsilon("float32"):
        found |= _as_functions(row | found, a, b, matches, atol)
    return found


def _closest_layout(a: NDArray[Any], b: NDArray[Any], row: dict[Any, Any]) -> NDArray[Any] | None:
    """`b` with its axes in `a`'s order, or None if no order of its axes brings it close."""
    b, shape = b.squeeze(), a.squeeze().shape
    orders = itertools.permutations(range(b.ndim)) if b.ndim <= _MOST_AXES else []
    views = [view.reshape(a.shape) for order in orders if (view := b.transpose(order)).shape == shape]
    closest = min(views, key=lambda view: _distance(a, view), default=None)
    return closest if closest is not None and _distance(a, closest) < row["size"] / 2 else None


def _distance(a: NDArray[Any], b: NDArray[Any]) -> float:
    """The rms of the difference, over the finite elements."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.nan_to_num(np.asarray(a - b), copy=False, posinf=0, neginf=0)
    return float(np.linalg.norm(gap.ravel()) / np.sqrt(gap.size))


def _as_functions(
    row: dict[Any, Any], a: NDArray[Any], b: NDArray[Any], matches: Matches, atol: float
) -> dict[str, Any]:
    """For a node with one input in each run: whether the runs apply different functions to each element."""
    inputs, inputs_b = list(matches.a.nodes.inputs[row["node"]]), list(matches.b.nodes.inputs[row["node_b"]])
    if len(inputs) != 1 or len(inputs_b) != 1 or np.iscomplexobj(a) or np.iscomplexobj(b):
        return {}
    of_inputs = row | dict(node=inputs[0], output=0, node_b=inputs_b[0], output_b=0)
    try:
        x, x_b = tensors.read(matches.a.source, of_inputs, ""), tensors.read(matches.b.source, of_inputs, "_b")
    except NotFound:
        return {}
    if (x.shape, x_b.shape) != (a.shape, b.shape) or np.iscomplexobj(x) or np.iscomplexobj(x_b):
        return {}
    rtol = max(2 * row["precision"], 3 * row["difference"])
    parting = curves.find_parting(curves.Curve.of(x, a), curves.Curve.of(x_b, b), row["precision"], rtol)
    if parting is None or abs(parting.y - parting.y_b) <= atol:
        return {}
    evidence = f"For the input {parting.x:.4g}, it gives {parting.y:.4g} in A and {parting.y_b:.4g} in B."
    return dict(difference=parting.difference, own_tolerance=parting.tolerance, evidence=evidence)
