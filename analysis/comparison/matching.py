"""Decides which tensor of A stands against which of B."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis.comparison import alignment, conventions, gaps, name_map
from analysis.comparison.gaps import Statistics
from analysis.comparison.side import Side, beside

TENSOR_PAIR = ["node", "output", "node_b", "output_b"]


@dataclass(frozen=True)
class Matches:
    a: Side
    b: Side
    tensors: pd.DataFrame
    """The columns of `TENSOR_PAIR`, and how each pair is compared.

    `is_ordered` is False if the runs lay the elements out differently. `is_transposed` says that they store this kind
    of weight in different layouts. `has_backward` is False if the two gradients are not of the same thing.
    """
    only_a: list[str]
    only_b: list[str]
    is_port: bool
    """False if only equal names are paired."""


def by_name(a: Side, b: Side) -> Matches:
    """Equal names and outputs, element for element."""
    query = "SELECT DISTINCT node, output FROM shapes"
    tensors = a.source.sql(query).merge(b.source.sql(query))
    how = dict(is_ordered=True, is_transposed=False, has_backward=True)
    return Matches(a, b, tensors.assign(node_b=tensors.node, output_b=tensors.output, **how), [], [], is_port=False)


def find(a: Side, b: Side, pairs: list[int], by_values: bool, entries: name_map.NameMap) -> Matches:
    """Takes the pairs that the map gives, and pairs the other nodes by their names if any are equal, or by values."""
    given = name_map.resolve(entries, list(a.nodes.index), list(b.nodes.index))
    # One run may have op nodes, or leave out the parameters, where the other does not.
    nodes, nodes_b = _of_shared_kinds(a.nodes, b.nodes), _of_shared_kinds(b.nodes, a.nodes)
    rows, rows_b = a.tensors(pairs, earliest=True), b.tensors(pairs, earliest=True)
    forward, forward_b = (side[side.phase == "forward"].reset_index(drop=True) for side in (rows, rows_b))
    partners = {name: partner for name, partner in given.items() if partner}
    open_nodes, open_nodes_b = nodes[~nodes.index.isin(given)], nodes_b[~nodes_b.index.isin(partners.values())]
    same_names = open_nodes.index.intersection(open_nodes_b.index)
    if by_values or same_names.empty:
        partners |= _align(alignment.describe(forward, nodes), alignment.describe(forward_b, nodes_b), given)
    else:
        partners |= {name: name for name in same_names}
    weights = forward[forward.is_parameter & forward.node.isin(open_nodes.index.difference(list(partners)))]
    weights_b = forward_b[forward_b.is_parameter & ~forward_b.node.isin(partners.values())]
    partners |= _pair_parameters(weights.join(a.nodes, on="node"), weights_b.join(b.nodes, on="node"), partners)
    tensors = _pair_outputs(forward, forward_b, partners)
    both = beside(tensors, rows, rows_b, ["phase"])
    tensors = conventions.settle(both, a.nodes, b.nodes, is_fixed=both.node.isin(given))
    only_a = list(nodes.index[~nodes.index.isin(tensors.node)])
    only_b = list(nodes_b.index[~nodes_b.index.isin(tensors.node_b)])
    return Matches(a, b, tensors, only_a, only_b, is_port=True)


def _of_shared_kinds(nodes: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """With the parameters last, which is how those with no partner are best listed."""
    nodes = nodes[nodes.kind.isin({"module", "function", *others.kind})]
    return nodes.sort_values("kind", key=lambda kinds: kinds == "parameter", kind="stable")


def _align(outputs: pd.DataFrame, outputs_b: pd.DataFrame, given: dict[str, str | None]) -> dict[str, str]:
    """The map's nodes take part, since they show where their neighbours belong. Each node gets one partner."""
    rows, rows_b = np.array(alignment.align(outputs, outputs_b), int).reshape(-1, 2).T
    found = pd.DataFrame(dict(node=outputs.node.to_numpy()[rows], node_b=outputs_b.node.to_numpy()[rows_b]))
    found["gap"] = gaps.order_free(Statistics.of(outputs)[rows], Statistics.of(outputs_b)[rows_b])
    found = found[~found.node.isin(given) & ~found.node_b.isin(given.values())]
    return dict(_closest_first(found, "node", "node_b"))


def _pair_parameters(weights: pd.DataFrame, weights_b: pd.DataFrame, partners: dict[str, str]) -> dict[str, str]:
    """Those of paired modules, and then those that hold the same values, wherever they are."""
    weights_b = weights_b.add_suffix("_b")
    owned = weights.assign(parent_b=weights.parent.map(partners).astype(str)).merge(weights_b, on="parent_b")
    owned = owned[(owned.numel == owned.numel_b) | (owned.leaf == owned.leaf_b)]
    # A scale and a bias have one size, so without their values only the name tells them apart.
    is_other_role = (owned.leaf == "bias") != (owned.leaf_b == "bias")
    values, values_b = Statistics.of(owned), Statistics.of(owned, "_b")
    gap = gaps.order_free(values, values_b) + (owned.leaf != owned.leaf_b) / 100 + 10 * is_other_role
    owned = owned.assign(gap=gap)[~is_other_role | gaps.same_values(values, values_b)]
    found = dict(_closest_first(owned, "node", "node_b"))
    weights = weights[~weights.node.isin(found) & (weights.low < weights.high)]
    weights_b = weights_b[~weights_b.node_b.isin(found.values())]
    values, values_b, is_open = Statistics.of(weights), Statistics.of(weights_b, "_b"), np.ones(len(weights_b), bool)
    for row, name in enumerate(weights.node):
        among = np.flatnonzero(is_open & (values_b.numel == values.numel[row]))
        if len(among) and len(among := among[gaps.same_values(values[row], values_b[among])]):
            closest = among[gaps.order_free(values[row], values_b[among]).argmin()]
            found[name], is_open[closest] = weights_b.node_b.iloc[closest], False
    return found


def _pair_outputs(rows: pd.DataFrame, rows_b: pd.DataFrame, partners: dict[str, str]) -> pd.DataFrame:
    """Partners may return their tensors in another order, or some that the other does not."""
    both = rows.assign(node_b=rows.node.map(partners).astype(str)).merge(rows_b.add_suffix("_b"), on="node_b")
    a, b = Statistics.of(both), Statistics.of(both, "_b")
    gap = np.minimum(gaps.difference(a, b), 3 * gaps.order_free(a, b))
    both["gap"] = np.where(gap < 0.1, gap, 1) + abs(both.output - both.output_b) * 1e-9
    fits = (both.numel == both.numel_b) & ((both.eps > 0) == (both.eps_b > 0))
    is_last_resort = ~fits.groupby(both.node).transform("any") & (both.groupby("node").cumcount() == 0)
    both = both[fits | is_last_resort]
    both = both.assign(key=pd.Series(list(zip(both.node, both.output, strict=True)), both.index, object))
    both = both.assign(key_b=pd.Series(list(zip(both.node_b, both.output_b, strict=True)), both.index, object))
    found = pd.DataFrame([(*key, *key_b) for key, key_b in _closest_first(both, "key", "key_b")], columns=TENSOR_PAIR)
    return found.astype(both[TENSOR_PAIR].dtypes.to_dict())


def _closest_first(candidates: pd.DataFrame, column: str, column_b: str) -> Iterator[tuple[Any, Any]]:
    """The pairs in order of their `gap`, without any that uses a member of an earlier one."""
    taken, taken_b = set(), set()
    candidates = candidates.sort_values("gap", kind="stable")
    for key, key_b in zip(candidates[column], candidates[column_b], strict=True):
        if key not in taken and key_b not in taken_b:
            taken.add(key)
            taken_b.add(key_b)
            yield key, key_b
