"""Reads one of the two runs: its nodes, and the statistics of its tensors in the steps that are compared."""

import re
from functools import cached_property

import numpy as np
import pandas as pd

from analysis.comparison.gaps import epsilon
from analysis.comparison.pairing import Pairing
from analysis.selection import nearest_node
from analysis.source import Source

_NODES = """
    SELECT node, any_value(kind) AS kind, coalesce(any_value(op), '') AS op, coalesce(any_value(parent), '') AS parent,
        coalesce(any_value(inputs), []) AS inputs
    FROM nodes WHERE rank IN (SELECT unnest($ranks)) GROUP BY node ORDER BY min((step, position)), node
"""
_PAIRED = "FROM values JOIN pairs USING (step, rank) WHERE step BETWEEN $low AND $high"
_EARLIEST = f"SELECT node, phase, min(pair) AS pair {_PAIRED} GROUP BY ALL"
# Several backward passes in one step leave several rows for a tensor, which count as one.
_TENSORS = """
    WITH rows AS (
        SELECT pair, step, rank, node, phase, output, min(position) AS position, sum(numel)::DOUBLE AS numel,
            sum(nan_count)::DOUBLE AS nans, sum(inf_count)::DOUBLE AS infs, sum(zero_count)::DOUBLE AS zeros,
            avg(mean) AS mean, sum(abs_sum) / greatest(sum(numel), 1) AS magnitude, max(rms) AS rms, min("min") AS low,
            max("max") AS high, sum(fingerprint) / sqrt(greatest(sum(numel), 1)) AS projection
        FROM ({rows}) GROUP BY ALL
    )
    SELECT rows.* EXCLUDE (step, rank), coalesce(array_to_string(shape, ', '), '') AS shape,
        coalesce(dtype, '') AS dtype, coalesce(starts_with(device, 'cpu'), false) AS is_on_cpu
    FROM rows ASOF LEFT JOIN shapes USING (rank, node, phase, output, step) ORDER BY pair, rows.position, output
"""


class Side:
    """Run A, with the `suffix` "", or run B, with "_b". A `pair` is the index of a row of `pairing.steps`."""

    def __init__(self, pairing: Pairing, suffix: str) -> None:
        self.source: Source = pairing.b if suffix else pairing.a
        self._ranks = [ranks[bool(suffix)] for ranks in pairing.ranks]
        steps = pairing.steps[[f"step{suffix}", f"rank{suffix}"]].set_axis(["step", "rank"], axis="columns")
        self._steps = steps.reset_index(names="pair")
        self._latest: tuple[list[int], pd.DataFrame] | None = None

    @cached_property
    def nodes(self) -> pd.DataFrame:
        """By name: `kind`, `op`, `parent`, `inputs`, the name's last part `leaf`, and a parameter's first `user`."""
        nodes = self.source.sql(_NODES, dict(ranks=self._ranks)).set_index("node")
        nodes["inputs"] = [inputs.tolist() for inputs in nodes.inputs]
        names, kinds, parents = nodes.index.tolist(), nodes.kind.tolist(), nodes.parent.tolist()
        calls = {name: parent for name, kind, parent in zip(names, kinds, parents, strict=True) if kind != "parameter"}
        users: dict[str, str] = {}
        for node, kind, inputs in zip(names, kinds, nodes.inputs, strict=True):
            for name in inputs if kind != "op" else []:
                users.setdefault(name, node)
        for node, owner in zip(names, parents, strict=True):
            if node not in calls and node not in users:  # without gradients, no node lists a parameter as its input
                users[node] = nearest_node(owner or node, calls) or ""
        return nodes.assign(
            leaf=[re.split(r"[./]", name)[-1].partition("#")[0] for name in names],
            user=[users[name] if name not in calls else "" for name in names],
            has_children=nodes.index.isin(set(calls.values())),
        )

    def pairs_with_values(self) -> set[int]:
        query = "SELECT pair FROM pairs SEMI JOIN values USING (step, rank)"
        return set(self.source.sql(query, pairs=self._steps).pair)

    def tensors(self, pairs: list[int], *, earliest: bool = False) -> pd.DataFrame:
        """A row for each tensor of these steps in order, or with `earliest` only for the first time that each ran.

        `eps` is that of the tensor's dtype, and `precision` the largest `eps` among the step's activations so far.
        """
        if len(pairs) == 1:  # it is asked for again and again, to pair the nodes, to compare them and to find a cause
            if self._latest is None or self._latest[0] != pairs:
                self._latest = pairs, self._read(pairs, earliest=False)
            return self._latest[1]
        return self._read(pairs, earliest)

    def _read(self, pairs: list[int], earliest: bool) -> pd.DataFrame:
        steps = self._steps.loc[pairs]
        bounds = dict(low=int(steps.step.min()), high=int(steps.step.max())) if pairs else dict(low=0, high=-1)
        chosen = f"SELECT * {_PAIRED}"
        if earliest:
            chosen = f"FROM ({chosen}) SEMI JOIN ({_EARLIEST}) USING (node, phase, pair)"
        rows = self.source.sql(_TENSORS.format(rows=chosen), bounds, pairs=steps)
        rows["eps"] = rows.dtype.map(epsilon).astype(float)
        rows["is_parameter"] = rows.node.isin(self.nodes.index[self.nodes.kind == "parameter"])
        is_weight = rows.is_parameter & (rows.phase == "forward")
        so_far = rows.eps.mask(is_weight, 0).groupby(rows.pair).cummax()
        # Under autocast, a module can multiply by a matrix in lower precision and still return float32.
        owners = self.nodes.parent.reindex(rows.node[is_weight & rows["shape"].str.contains(",")].unique())
        may_hide_it = rows.node.isin(owners[~self.nodes.op.reindex(owners).isin(["Embedding", "Embed"]).to_numpy()])
        coarsest = so_far.groupby(rows.pair).transform("max")
        so_far = so_far.mask(may_hide_it, coarsest).groupby(rows.pair).cummax()
        rows["precision"] = np.where(is_weight, rows.eps, so_far)
        return rows


def dimensions(shape: str) -> tuple[int, ...]:
    """The lengths in a value of the column `shape`, without those of 1."""
    return tuple(int(length) for length in shape.split(", ") if length not in ("", "1"))


def beside(pairs: pd.DataFrame, a: pd.DataFrame, b: pd.DataFrame, on: list[str]) -> pd.DataFrame:
    """Joins each pair of tensors with its rows in A, and with those in B that are equal `on` the given columns."""
    b = b.rename(columns={name: f"{name}_b" for name in b.columns if name not in on})
    return a.merge(pairs, on=["node", "output"]).merge(b, on=[*on, "node_b", "output_b"])
