"""Names the likely cause of the first difference, where the statistics show one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from analysis.comparison import gaps, tolerance
from analysis.comparison.gaps import Statistics
from analysis.comparison.matching import Matches
from analysis.comparison.result import Divergence
from analysis.comparison.side import dimensions


def find(first: Divergence, step: pd.DataFrame, matches: Matches, first_pairs: list[int], rtol: Any) -> str | None:
    """`step` has the paired tensors of the divergence's step, and `first_pairs` the first step that was compared."""
    at = step[(step.node == first.node) & (step.phase == first.phase) & (step.output == first.output)][:1]
    if at.empty:
        return None
    row = at.iloc[0]
    if row.is_missing:
        return "one run freezes this parameter, or detaches what it feeds."
    before = step[(step.index < at.index[0]) & (step.phase == first.phase) & (step.difference <= step.tolerance)]
    noise = float(before.difference[~before.is_parameter].to_numpy().max(initial=0))
    if row.is_parameter and first.phase == "forward":
        causes = [*_transposed(at), *_rearranged(at, 0), *_not_loaded(at, row.pair in first_pairs)]
    elif first.phase == "forward":
        weights = step[(step.phase == "forward") & step.is_parameter & (step.user == first.node)]
        causes = [*_transposed(weights), *_rearranged(at, noise), *_other_weights(weights)]
        if row.is_norm and row.difference < min(5 * row.rms_change, 0.05):
            causes.insert(
                0, "another epsilon, since this layer norm's output is slightly larger or smaller as a whole."
            )
        if matches.is_port and not causes:
            causes = [*_swapped(row.node, matches), *_unpaired_code(at, matches)]
    else:
        causes = list(_rearranged(at, noise))
    if (
        row.precision > gaps.epsilon("float32")
        and rtol != "auto"
        and first.difference < tolerance.rounding(row.precision)
    ):
        causes.insert(0, 'rounding in half precision, which rtol="auto" allows for.')
    if rtol == "auto" and first.tolerance >= tolerance.LARGEST and first.difference < 4 * noise:
        causes.append("rounding that has built up, since the difference does not jump here.")
    return causes[0] if causes else None


def _transposed(weights: pd.DataFrame) -> Iterator[str]:
    """A weight with the right values, whose layout is not the one that its kind of layer needs."""
    a, b = Statistics.of(weights), Statistics.of(weights, "_b")
    is_moved = gaps.in_order(a, b) > 3e-6 + np.maximum(a.eps, b.eps)
    rows = weights.assign(is_moved=is_moved)[gaps.same_values(a, b) & (a.low < a.high)]
    for row in rows.to_dict("records"):
        shape, shape_b = dimensions(row["shape"]), dimensions(row["shape_b"])
        is_square = shape == shape_b and len(shape) > 1 and len(set(shape)) < len(shape)
        if is_square and row["is_transposed"] and not row["is_moved"]:
            yield (
                f"{row['node_b']} is transposed. It was copied as it is, "
                "but the runs store the weights of such layers in different layouts."
            )
        elif row["is_moved"] and not row["is_transposed"]:
            is_likely = is_square or (shape != shape_b and shape == shape_b[::-1])
            yield f"{row['node_b']} {'is transposed: it ' * is_likely}has the same values in another order."


def _rearranged(at: pd.DataFrame, noise: float) -> Iterator[str]:
    """A constant factor, a flipped sign, or the same values in another order."""
    a, b, row = Statistics.of(at), Statistics.of(at, "_b"), at.iloc[0]
    rounding = max(float(tolerance.rounding(row.precision)), 3 * noise)
    (factor,) = gaps.factor(a, b, bool(row.is_ordered), rounding)
    if abs(factor + 1) <= rounding:
        yield "a flipped sign. B's values are the negatives of A's."
    elif np.isfinite(factor):
        digits = max(4, 2 - int(np.log10(abs(factor - 1))))
        inverse = f", or 1/{1 / factor:.3g}" * bool(0 < factor < 0.9)
        yield f"a constant factor. B's values are {factor:.{digits}g} times A's{inverse}."
    elif row.is_ordered and row.numel == row.numel_b and _is_permutation(a, b, row.precision, noise):
        yield "the same values in another order, as after a wrong transpose or reshape."


def _is_permutation(a: Statistics, b: Statistics, eps: float, noise: float) -> bool:
    error = 3e-6 + eps + 3 * noise
    bulk = np.maximum(abs(a.mean - b.mean), abs(a.rms - b.rms)) / gaps.size(a, b)
    is_same = (gaps.order_free(a, b) <= error) & (bulk <= 3e-6 + error * min(8 / np.sqrt(a.numel[0] or 1), 1))
    return bool((is_same & (gaps.in_order(a, b) > 10 * error))[0])


def _not_loaded(at: pd.DataFrame, is_first_step: bool) -> Iterator[str]:
    row, a, b = at.iloc[0], Statistics.of(at), Statistics.of(at, "_b")
    if not is_first_step:
        yield "an update. The weight agreed in the steps before, so compare the optimizers and what else writes to it."
    elif row.numel == row.numel_b and gaps.difference(a, b)[0] > 0.01 and abs(a.rms - b.rms)[0] > 1e-6 * a.rms[0]:
        constant = f" All its elements are {row.low_b:g}." * bool(row.low_b == row.high_b)
        yield f"{row.node_b} was not loaded, or was loaded from another tensor.{constant}"


def _other_weights(weights: pd.DataFrame) -> Iterator[str]:
    """In half precision, another draw of one distribution can pass the tolerance, and only its output does not."""
    is_copy = gaps.same_values(Statistics.of(weights), Statistics.of(weights, "_b"))
    for name in weights.node_b[~is_copy & ~weights.is_vector & (weights.moved == 0)]:
        yield f"{name} was not loaded, or was loaded from another tensor."


def _swapped(node: str, matches: Matches) -> Iterator[str]:
    """Two layers beside this node that each computed what the other's namesake did, as q and k may."""
    nodes, nodes_b = matches.a.nodes, matches.b.nodes
    pairs = matches.tensors.join(nodes[["parent", "leaf"]], on="node").join(nodes_b.leaf.rename("leaf_b"), on="node_b")
    pairs = pairs[(pairs.parent == nodes.parent[node]) & (pairs.leaf != pairs.leaf_b) & ~pairs.leaf.str.isdigit()]
    by_leaves = dict(zip(zip(pairs.leaf, pairs.leaf_b, strict=True), pairs.node_b, strict=True))
    for (leaf, leaf_b), name in by_leaves.items():
        if other := by_leaves.get((leaf_b, leaf)):
            yield f"{name} and {other} have each other's weights."


def _unpaired_code(at: pd.DataFrame, matches: Matches) -> Iterator[str]:
    """Says if the fault may lie before this node, in a fused layer or in code that is no node."""
    row, nodes, nodes_b = at.iloc[0], matches.a.nodes, matches.b.nodes
    alone, alone_b = _between(row.node, nodes, matches.only_a), _between(row.node_b, nodes_b, matches.only_b)
    if not (alone or alone_b):
        return
    listed = " and ".join(f"{', '.join(names[-4:])} in {run}" for names, run in ((alone, "A"), (alone_b, "B")) if names)
    rows, rows_b = matches.a.tensors([row.pair]), matches.b.tensors([row.pair])
    parts, parts_b = (
        Statistics.of(side[side.node.isin(names) & (side.phase == "forward")])
        for side, names in ((rows, alone), (rows_b, alone_b))
    )
    if not (alone and alone_b and parts.numel.sum() == parts_b.numel.sum() > 0):
        yield f"this node, the code just before it, or an earlier node that has no partner: {listed}."
        return
    whole, whole_b = (gaps.joined([side[[at]] for at in range(len(side.numel))]) for side in (parts, parts_b))
    if gaps.order_free(whole, whole_b)[0] > row.tolerance:
        yield f"the nodes before it that have no partner, which differ when taken together: {listed}."
    else:
        yield f"this node, or the code just before it. The unpaired nodes there agree when taken together: {listed}."


def _between(node: str, nodes: pd.DataFrame, unpaired: list[str]) -> list[str]:
    """The nodes with no partner that ran right before this one."""
    calls, alone = list(nodes.index[nodes.kind != "parameter"]), set(unpaired)
    end = start = calls.index(node)
    while start and calls[start - 1] in alone and nodes.parent[calls[start - 1]] == nodes.parent[node]:
        start -= 1
    return calls[start:end]
