"""Tells a port's faults from its other ways of computing the same thing, such as another layout or a folded scale."""

import re
from collections import defaultdict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analysis.comparison import gaps, tolerance
from analysis.comparison.gaps import Flags, Floats, Statistics
from analysis.comparison.side import dimensions


def settle(both: pd.DataFrame, nodes: pd.DataFrame, nodes_b: pd.DataFrame, is_fixed: "pd.Series[bool]") -> pd.DataFrame:
    """Takes the first rows of the paired tensors, and returns `Matches.tensors`.

    A pair whose difference reaches no later node is not of one quantity, and is left out unless it `is_fixed`.
    """
    traits = ["op", "parent", "leaf", "user"]
    both = both.assign(is_fixed=is_fixed).join(nodes[traits], on="node")
    both = both.join(nodes_b[traits].add_suffix("_b"), on="node_b")
    both["precision"] = np.maximum(both.precision, both.precision_b)
    forward = both[both.phase == "forward"]
    weights = _lay_out_weights(forward[forward.is_parameter], nodes, nodes_b)
    outputs = _without_harmless(_lay_out_outputs(forward[~forward.is_parameter]), weights, nodes)
    weights = weights[weights.is_fixed | ~_is_reparametrized(weights, outputs)]
    columns = ["node", "output", "node_b", "output_b", "is_ordered", "is_transposed"]
    tensors = pd.concat([weights[columns], outputs.assign(is_transposed=False)[columns]], ignore_index=True)
    backward = both[both.phase == "backward"].merge(tensors)
    return tensors.assign(has_backward=~tensors.node.isin(_unlike_gradients(backward)))


def _lay_out_outputs(rows: pd.DataFrame) -> pd.DataFrame:
    """Order does not count between NCHW and NHWC, nor where one run repeats what the other broadcasts."""
    a, b = Statistics.of(rows), Statistics.of(rows, "_b")
    shapes = [(dimensions(x), dimensions(y)) for x, y in zip(rows["shape"], rows.shape_b, strict=True)]
    is_other_shape = np.array([x != y for x, y in shapes], bool)
    is_permuted = np.array([x != y and sorted(x) == sorted(y) for x, y in shapes], bool)
    is_repeat = np.array([x != y and (x[len(x) - len(y) :] == y or y[len(y) - len(x) :] == x) for x, y in shapes], bool)
    rounding = tolerance.rounding(rows.precision.to_numpy())
    has_same_values = gaps.order_free(a, b) <= rounding
    is_reordered = is_other_shape & has_same_values & (a.numel == b.numel) & (gaps.in_order(a, b) > 3 * rounding)
    is_ordered = ~(is_permuted | is_reordered | (is_repeat & has_same_values))
    return rows.assign(is_ordered=is_ordered, difference=gaps.difference(a, b, is_ordered))


def _lay_out_weights(rows: pd.DataFrame, nodes: pd.DataFrame, nodes_b: pd.DataFrame) -> pd.DataFrame:
    """A square weight's shape does not show its layout, so the other weights of its kind of layer decide."""
    a, b = Statistics.of(rows), Statistics.of(rows, "_b")
    ops, ops_b = rows.parent.map(nodes.op).fillna(""), rows.parent_b.map(nodes_b.op).fillna("")
    rows = rows.assign(
        kind=[str(kind) for kind in zip(ops, ops_b, rows.leaf, rows.leaf_b, strict=True)],
        is_same_op=ops == ops_b,
        is_copy=gaps.same_values(a, b),
    )
    is_matrix = np.array([len(dimensions(shape)) > 1 for shape in rows["shape"]], bool)
    is_other_shape = rows["shape"].map(dimensions) != rows.shape_b.map(dimensions)
    is_moved = rows.is_copy & (gaps.in_order(a, b) > tolerance.rounding(rows.precision.to_numpy()))
    # Flax and the Conv1D of transformers store [in, out], and torch.nn stores [out, in].
    is_known = ((rows.leaf == "kernel") | (ops == "Conv1D")) != ((rows.leaf_b == "kernel") | (ops_b == "Conv1D"))
    by_shape = (is_other_shape & (rows.numel == rows.numel_b)).groupby(rows.kind).transform("any")
    by_majority = (is_moved.groupby(rows.kind).transform("mean") > 0.5) & ~rows.is_same_op
    is_transposed = (by_shape | (is_matrix & (is_known | by_majority))).astype(bool)
    is_ordered = ~(is_transposed | is_moved) | (rows.numel != rows.numel_b)
    return rows.assign(is_transposed=is_transposed, is_ordered=is_ordered, difference=gaps.difference(a, b, is_ordered))


def _without_harmless(rows: pd.DataFrame, weights: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the pairs that differ to no effect, or stops their order from counting if only that differs."""
    a, b = Statistics.of(rows), Statistics.of(rows, "_b")
    difference, rounding = rows.difference.to_numpy(), tolerance.rounding(rows.precision.to_numpy())
    is_far = difference > np.maximum(2 * rounding, 1e-3)
    is_reordered = (gaps.order_free(a, b) <= rounding) & (a.numel == b.numel)
    has_weights = rows.node.isin(weights.parent).to_numpy()
    has_other_weights = rows.node.isin(weights.parent[~weights.is_copy]).to_numpy()
    has_same_weights = rows.node.isin(weights.parent[weights.is_copy & (weights.low < weights.high)]).to_numpy()
    has_same_weights = has_same_weights & ~has_other_weights
    effect = _effects(rows, is_far & ~(has_same_weights & ~is_reordered), nodes)
    # What holds for a node of one block holds for its like in the others, also after a fault.
    roles = np.array([_role(*names) for names in zip(rows.node, rows.node_b, rows.output, strict=True)], object)
    agrees_elsewhere = _shares_role(roles, difference <= rounding / 4)

    is_laid_out = is_far & is_reordered & (effect <= 2 * rounding.max(initial=0))
    # In half precision, a wrong output can have the right one's statistics, and a residual sum hides its effect.
    # But a layer with the same weights and an unmistakable shape has no other way to lay its output out.
    has_moved_weights = rows.node.isin(weights.parent[~weights.is_ordered & ~weights.is_transposed]).to_numpy()
    is_same_shape = (rows["shape"] == rows.shape_b).to_numpy() & ~_has_equal_axes(rows)
    is_laid_out &= ~agrees_elsewhere & ~(has_same_weights & ~has_moved_weights & is_same_shape)
    is_laid_out |= is_far & _shares_role(roles, is_laid_out & ~agrees_elsewhere)
    is_laid_out |= _has_swapped_axes(rows, is_reordered, is_far & has_weights & ~has_other_weights & ~agrees_elsewhere)
    is_ordered = rows.is_ordered.to_numpy() & ~is_laid_out

    # The same layer is at fault wherever it differs, even if a later node makes up for it.
    is_same_op = (rows.op == rows.op_b).to_numpy()
    is_scaled = np.isfinite(gaps.factor(a, b, is_ordered, rounding)) & ~has_other_weights
    is_same_layer = np.where(has_same_weights, is_same_op | (effect > difference / 1e4), is_same_op & is_scaled)
    is_harmless = is_far & (effect <= np.minimum(difference / 8, 2 * rounding))
    is_harmless &= ~is_reordered & ~is_same_layer & ~agrees_elsewhere
    rows = rows.assign(is_ordered=is_ordered, difference=gaps.difference(a, b, is_ordered))
    return rows[rows.is_fixed | ~(is_far & _shares_role(roles, is_harmless))]


def _has_swapped_axes(rows: pd.DataFrame, is_reordered: Flags, starts: Flags) -> Flags:
    """Two axes of one length, as in [8, 8, 32], can trade places unseen.

    A layer with the same weights that gives the same values in another order `starts` a stretch of such outputs.
    """
    is_possible = _has_equal_axes(rows) & is_reordered & (rows.parent != "").to_numpy()
    found = is_possible & starts
    for row in np.flatnonzero(is_possible[1:]) + 1:
        found[row] |= found[row - 1]
    return np.asarray(found)


def _has_equal_axes(rows: pd.DataFrame) -> Flags:
    return np.array([len(set(shape)) < len(shape) for shape in map(dimensions, rows["shape"])], bool)


def _role(node: str, node_b: str, output: int) -> str:
    """A pair's names without the numbers of its blocks."""
    return re.sub(r"(?<![#\d])\d+(?=[./])", "", f"{node}\n{node_b}\n{output}")


def _shares_role(roles: NDArray[np.object_], is_chosen: Flags) -> Flags:
    chosen = set(roles[is_chosen])
    return np.array([role in chosen for role in roles], bool)


def _effects(rows: pd.DataFrame, is_passed_over: Flags, nodes: pd.DataFrame) -> Floats:
    """For each pair, the largest difference among the next pairs that it feeds, but for those that are passed over.

    It is infinite if a difference gets through to a model's result.
    """
    calls = nodes[nodes.kind != "parameter"]
    clients = defaultdict(list)
    for node, inputs in calls.inputs.items():
        for name in inputs:
            clients[name].append(node)
    last_children = set(calls.groupby("parent").tail(1).index)
    close = rows.difference.clip(upper=1e9).mask(is_passed_over, np.inf).groupby(rows.node).max()
    passed_on, effects = close[close < np.inf].to_dict(), {}
    for node, parent in calls.parent[::-1].items():
        # Without gradients, a node lists only the inputs that reach it unchanged, so its parent stands in for the rest.
        fed = clients[node] + [parent] * (not clients[node] or node in last_children)
        effects[node] = max(passed_on.get(name, np.inf) for name in fed)
        passed_on.setdefault(node, effects[node])
    return rows.node.map(effects).to_numpy(float)


def _is_reparametrized(weights: pd.DataFrame, outputs: pd.DataFrame) -> "pd.Series[bool]":
    """True for a weight that differs while its module does not, as after folding a batch norm into a convolution."""
    is_off = weights.difference > tolerance.rounding(weights.precision.to_numpy())
    is_wrong = outputs.difference > tolerance.rounding(outputs.precision.to_numpy())
    is_its_effect_seen = weights.parent.isin(outputs.node[is_wrong]) | ~weights.parent.isin(outputs.node)
    has_no_module = ~weights.parent.isin(outputs.node) & (weights.parent != "")
    is_copied_elsewhere = (~is_off & (weights.low < weights.high)).groupby(weights.kind).transform("any").astype(bool)
    return is_off & (has_no_module | (~is_its_effect_seen & ~is_copied_elsewhere))


def _unlike_gradients(rows: pd.DataFrame) -> "pd.Series[str]":
    """Equal outputs have other gradients if they feed other nodes. That is no fault if the weights' gradients agree."""
    gap = gaps.difference(Statistics.of(rows), Statistics.of(rows, "_b"), rows.is_ordered.to_numpy())
    is_far = gap > tolerance.for_gradients(tolerance.rounding(rows.precision.to_numpy()))
    is_matrix = rows.is_parameter & rows["shape"].str.contains(",")
    do_weights_agree = is_matrix.any() and not (is_far & is_matrix).any()
    return rows.node[is_far & ~rows.is_parameter & do_weights_agree]
