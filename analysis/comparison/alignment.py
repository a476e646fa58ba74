"""Lines up the outputs of two forward passes by their values, weights, shapes, ops and order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.comparison import gaps
from analysis.comparison.gaps import Flags, Floats, Indices, Statistics
from analysis.comparison.side import dimensions

_BAND = 500
"""How many outputs a partner may be from where it would be if both passes went at an even pace.

The band is wider by the difference in the passes' lengths, up to ten times this.
"""
_NEARBY = 200
"""How many outputs a node may have been moved by."""
_FUSED_PARTS = (2, 3, 4)
_TRAITS = dict(op=1.0, leaf=0.5, has_children=1.0, has_weights=1.0, is_last=0.5, dimensions=0.25, is_op=2.0, output=0.1)
"""What it adds to a pair's score if both outputs are alike in this."""


@dataclass(frozen=True)
class Outputs:
    """The outputs of one forward pass, in order."""

    values: Statistics
    weights: Statistics
    """Of the node's largest parameter. Its `numel` is 0 if there is none, or if all its elements are equal."""
    traits: dict[str, Indices]
    """A number for each value of a trait, the same in both runs."""
    is_last: Flags
    """Whether the node is its parent's last child with weights, or its last one without."""
    is_branch: Flags
    """Whether the node could have run at another time: it shares its inputs with a sibling, or has none."""


def describe(rows: pd.DataFrame, nodes: pd.DataFrame) -> pd.DataFrame:
    """The outputs among a run's forward `rows`, with their nodes' traits and weights."""
    weights = rows[rows.is_parameter].assign(owner=lambda rows: rows.node.map(nodes.parent))
    outputs = rows[~rows.is_parameter & rows.node.isin(nodes.index)].join(nodes, on="node").reset_index(drop=True)
    owner = outputs.node.str.replace(r"#\d+$", "", regex=True)
    telling = weights[weights.low < weights.high].sort_values(["numel", "rms"]).groupby("owner").tail(1)
    weight_rows = telling.set_index("owner").reindex(owner).reset_index(drop=True).add_suffix("_weight")
    has_weights = owner.isin(weights.owner).rename("has_weights")
    parameters = set(weights.node)
    sources = pd.Series(["\n".join(sorted(set(inputs) - parameters)) for inputs in outputs.inputs], dtype=str)
    return outputs.join(weight_rows).assign(
        has_weights=has_weights,
        is_last=outputs.node == outputs.groupby(["pair", "parent", has_weights]).node.transform("last"),
        is_branch=(sources == "") | (outputs.groupby([outputs.parent, sources]).node.transform("nunique") > 1),
        is_op=outputs.kind == "op",
        dimensions=[str(dimensions(shape)) for shape in outputs["shape"]],
    )


def align(a: pd.DataFrame, b: pd.DataFrame) -> list[tuple[int, int]]:
    """Pairs of row numbers in two results of `describe`."""
    if a.empty or b.empty:
        return []
    codes = {name: pd.factorize(pd.concat([a[name], b[name]]))[0] for name in _TRAITS}
    left, right = (
        Outputs(
            Statistics.of(rows),
            Statistics.of(rows, "_weight"),
            {name: code[part] for name, code in codes.items()},
            rows.is_last.to_numpy(bool),
            rows.is_branch.to_numpy(bool),
        )
        for rows, part in ((a, slice(len(a))), (b, slice(len(a), None)))
    )
    free, free_b = np.ones(len(a), bool), np.ones(len(b), bool)
    for row, parts in _fusions(left, right):
        free[row] = free_b[parts] = False
    for row, parts in _fusions(right, left):
        free_b[row] = free[parts] = False
    pairs = _in_order(left, right, np.flatnonzero(free), np.flatnonzero(free_b))
    moved = list(_out_of_order(left, right, pairs, max(a.precision.max(), b.precision.max())))
    if not moved:
        return pairs
    for row, row_b in moved:
        free[row] = free_b[row_b] = False
    return sorted(moved + _in_order(left, right, np.flatnonzero(free), np.flatnonzero(free_b)))


def _scores(a: Outputs, b: Outputs, row: int, among: slice | Indices) -> Floats:
    """How well one output of A fits some of B. 0 means that they cannot be partners."""
    value, values = a.values[row], b.values[among]
    alike = {name: b.traits[name][among] == codes[row] for name, codes in a.traits.items()}
    has_its_size = values.numel == value.numel
    free = gaps.order_free(value, values)
    ordered = np.maximum(free, gaps.in_order(value, values))
    # Other draws of one distribution are close too where order does not count, so that is weaker evidence.
    gap = np.minimum(ordered, np.where(alike["dimensions"], 30, 3) * free)
    score = 1 - 2.5 * np.log10(np.clip(gap, 1e-4, 0.1) / 0.1) + 2 * (gap < 0.05)
    for name, worth in _TRAITS.items():
        score += worth * alike[name]
    # A wrong stride or a wrong width changes the size of the very node that must get its partner.
    may_differ_in_size = alike["op"] & (
        alike["leaf"] | (b.is_last[among] & a.is_last[row]) | (a.weights.numel[row] == 0)
    )
    if a.weights.numel[row]:
        has_its_weights = gaps.same_values(a.weights[row], b.weights[among])
        score += 6 * has_its_weights
        may_differ_in_size |= has_its_weights
    is_possible = (has_its_size | may_differ_in_size) & ((values.eps > 0) == (value.eps > 0))
    # Equal weights say less if the ops differ too: MultiheadAttention has those of a Linear with a wider output.
    return np.asarray(score / np.where(has_its_size, 1, np.where(alike["op"], 2, 4)) * is_possible)


def _in_order(a: Outputs, b: Outputs, rows: Indices, rows_b: Indices) -> list[tuple[int, int]]:
    """The pairs with the highest total score that keep both orders, by Needleman and Wunsch's method."""
    if not (len(rows) and len(rows_b)):
        return []
    b = Outputs(
        b.values[rows_b],
        b.weights[rows_b],
        {name: codes[rows_b] for name, codes in b.traits.items()},
        b.is_last[rows_b],
        b.is_branch[rows_b],
    )
    band = _BAND + min(abs(len(rows_b) - len(rows)), 9 * _BAND) + len(rows_b) // len(rows)
    best = np.zeros(len(rows_b) + 1)  # the highest total so far that uses only the first 0, 1, ... outputs of B
    reached, choices = 0, []
    for number, row in enumerate(rows):
        middle = number * len(rows_b) // len(rows)
        start, stop = max(middle - band, 0), min(middle + band, len(rows_b))
        best[reached + 1 : stop + 1], reached = best[reached], stop
        scores = _scores(a, b, row, slice(start, stop))
        with_pair, without = best[start:stop] + scores, best[start + 1 : stop + 1]
        totals = np.maximum.accumulate(np.maximum(with_pair, without))
        takes_pair = (scores > 0) & (with_pair == totals)
        choices.append((start, stop, np.packbits([takes_pair, without == totals], axis=1)))
        best[start + 1 : stop + 1] = totals
    pairs, end = [], len(rows_b)
    for row, (start, stop, bits) in zip(rows[::-1], choices[::-1], strict=True):
        end = min(end, stop)
        takes_pair, skips_row = np.unpackbits(bits, axis=1)[:, : max(end - start, 0)]
        if len(decided := np.flatnonzero(takes_pair | skips_row)):
            end = start + int(decided[-1]) + 1
            if takes_pair[decided[-1]]:
                end -= 1
                pairs.append((int(row), int(rows_b[end])))
    return pairs[::-1]


def _out_of_order(a: Outputs, b: Outputs, pairs: list[tuple[int, int]], precision: float) -> Iterator[tuple[int, int]]:
    """Nodes that B runs in another order, such as v, k, q: no order-keeping pairing can hold them all."""
    rows, rows_b = (np.array([pair[side] for pair in pairs], int) for side in (0, 1))
    tight = max(3 * precision, 1e-5)
    agrees = gaps.difference(a.values[rows], b.values[rows_b]) <= tight
    has_weights = a.weights.numel[rows] > 0
    is_sure = np.where(has_weights, gaps.same_values(a.weights[rows], b.weights[rows_b]), agrees)
    is_open, is_open_b = np.ones(len(a.is_last), bool), np.ones(len(b.is_last), bool)
    is_open[rows[is_sure]] = is_open_b[rows_b[is_sure]] = False
    partners = dict(zip(rows, rows_b, strict=True))
    places = np.interp(np.arange(len(is_open)), rows, rows_b).astype(int) if pairs else 0 * is_open
    previous = (-2, -2)
    for row in np.flatnonzero(is_open).tolist():
        start = max(places[row] - _NEARBY, 0)
        among = start + np.flatnonzero(is_open_b[start : places[row] + _NEARBY])
        value, values = a.values[row], b.values[among]
        gap = gaps.difference(value, values, b.traits["dimensions"][among] == a.traits["dimensions"][row])
        # Among many candidates, only agreement to float32's precision is no accident.
        fits = (gap <= 1e-5) & (value.low < value.high)
        follows = (row == previous[0] + 1) & (among == previous[1] + 1)
        if a.weights.numel[row]:
            may_move = (gap <= tight) | follows | (a.is_branch[row] & (abs(among - places[row]) <= 16))
            fits |= may_move & gaps.same_values(a.weights[row], b.weights[among])
        else:
            fits |= follows & ((gap <= tight) | (b.traits["op"][among] == a.traits["op"][row]))
        if len(among := among[fits & (values.numel == value.numel)]):
            scores = _scores(a, b, row, among)
            row_b = int(among[scores.argmax()])
            if partners.get(row) not in among:
                is_open_b[row_b], previous = False, (row, row_b)
                yield previous


def _fusions(whole: Outputs, split: Outputs) -> Iterator[tuple[int, Indices]]:
    """Each output whose weights are those of several consecutive nodes of the other run, with their outputs."""
    rows, owners = np.flatnonzero(whole.weights.numel), np.flatnonzero(split.weights.numel)
    rows = rows[np.argsort(whole.weights.rms[rows])]
    sizes = whole.weights.rms[rows]
    for count in _FUSED_PARTS:
        if len(owners) < count:
            return
        groups = np.lib.stride_tricks.sliding_window_view(owners, count)
        weights = gaps.joined([split.weights[column] for column in groups.T])
        numels = split.values.numel[groups].sum(axis=1)
        for group in np.flatnonzero(np.isin(weights.numel, whole.weights.numel[rows])):
            among = rows[slice(*np.searchsorted(sizes, weights.rms[group] * np.array([0.99, 1.01])))]
            fits = gaps.same_values(weights[group], whole.weights[among]) & (whole.values.numel[among] == numels[group])
            yield from ((int(row), groups[group]) for row in among[fits])
