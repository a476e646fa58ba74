"""Compares two runs' statistics in the database, a stretch of steps at a time, and then their full tensors."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from analysis import progress
from analysis.comparison import tensors
from analysis.comparison.pairing import Pairing
from analysis.comparison.result import Divergence, divergence_at
from analysis.source import Source

_STRETCH_ROWS = 500_000
COUNTS = ["compared", "differing", "parameters", "parameters_differing"]
GROWTH = ["step", "step_b", "train_step", "rank", *COUNTS, "largest", "loss", "loss_b"]

_PAIRED = """
    FROM {table} AS rows JOIN pairs ON (rows.step, rows.rank) = (pairs.step{side}, pairs.rank{side})
    WHERE rows.step BETWEEN $low{side} AND $high{side}
"""
_AS_THEY_ARE = f"""
    SELECT pair, node, phase, output, position, numel, nan_count AS nans, inf_count AS infs, fingerprint, abs_sum, mean,
        rms, "min" AS low, "max" AS high {_PAIRED}
"""
# Several backward passes in one step leave several rows for a tensor. Adding them up costs more than all the rest.
_ADDED_UP = f"""
    SELECT pair, node, phase, output, min(position) AS position, sum(numel) AS numel, sum(nan_count) AS nans,
        sum(inf_count) AS infs, sum(fingerprint) AS fingerprint, sum(abs_sum) AS abs_sum, avg(mean) AS mean,
        max(rms) AS rms, min("min") AS low, max("max") AS high {_PAIRED} GROUP BY ALL
"""
_HAS_REPEATS = """
    SELECT count(*) > count(DISTINCT hash(step, rank, node, phase, output)) AS found FROM values
    WHERE step BETWEEN $low AND $high
"""
_IS_PARAMETER = "SELECT 1 FROM nodes WHERE kind = 'parameter' AND node = ?"
_DIFFERENCES = """
    WITH a AS MATERIALIZED ({a}), b AS MATERIALIZED ({b}), gaps AS (
        SELECT pair, node, phase, output, a.position, a.rms, b.rms AS rms_b,
            phase = 'forward' AND node IN (SELECT node FROM nodes WHERE kind = 'parameter') AS is_parameter,
            CASE WHEN a.numel != b.numel THEN format('It has {{:,}} elements in A, and {{:,}} in B.', a.numel, b.numel)
                WHEN (a.nans, a.infs) != (b.nans, b.infs) THEN format(
                    'It has {{:,}} NaN and {{:,}} Inf in A, and {{:,}} and {{:,}} in B.',
                    a.nans, a.infs, b.nans, b.infs)
            END AS mismatch,
            greatest(a.rms, b.rms) AS size, greatest(-a.low, a.high, -b.low, b.high) AS peak,
            greatest(abs(a.abs_sum - b.abs_sum) / a.numel, abs(a.mean - b.mean), abs(a.rms - b.rms)) AS bulk_gap,
            greatest(bulk_gap, abs(a.fingerprint - b.fingerprint) / sqrt(a.numel)) AS gap,
            greatest(abs(a.low - b.low), abs(a.high - b.high)) AS peak_gap,
            CASE WHEN mismatch IS NOT NULL THEN 'inf'::DOUBLE WHEN size = 0 OR NOT isfinite(size) THEN 0
                ELSE greatest(if(gap > $atol, gap / size, 0), if(peak_gap > $atol, peak_gap / peak, 0))
            END AS difference
        FROM a JOIN b USING (pair, node, phase, output)
    )
    SELECT pair, count(*) AS compared, count(*) FILTER (difference > $rtol) AS differing, max(difference) AS largest,
        count(*) FILTER (is_parameter) AS parameters,
        count(*) FILTER (is_parameter AND difference > $rtol) AS parameters_differing,
        arg_min(
            {{'node': node, 'phase': phase, 'output': output, 'position': position, 'difference': difference,
                'mismatch': mismatch, 'rms': rms, 'rms_b': rms_b, 'bulk': bulk_gap / size, 'gap': gap,
                'peak_gap': peak_gap}},
            (position::BIGINT << 32) + output
        ) FILTER (difference > $rtol) AS first
    FROM gaps GROUP BY pair
"""


def compare(pairing: Pairing, rtol: float, atol: float) -> tuple[Divergence | None, pd.DataFrame]:
    """The first divergence, and a row for each pair of steps."""
    steps = pairing.steps.join(_statistics(pairing, rtol, atol)).assign(tolerance=rtol)
    steps = steps.fillna(dict.fromkeys(COUNTS, 0)).astype(dict.fromkeys(COUNTS, int) | {"largest": float})
    found = [_divergence(row) for row in steps[steps.differing > 0].head(1).to_dict("records")]
    earlier = steps[steps.step <= found[0].step] if found else steps
    for exact in tensors.first_difference(pairing, earlier, rtol, atol):
        is_its_step = (steps.step == exact.step) & (steps["rank"] == exact.rank)
        steps.loc[is_its_step, "differing"] = steps.differing.clip(lower=1)
        steps.loc[is_its_step, "largest"] = steps.largest.clip(lower=exact.difference)
        if exact.phase == "forward" and len(pairing.a.sql(_IS_PARAMETER, [exact.node])):
            steps.loc[is_its_step, "parameters_differing"] = steps.parameters_differing.clip(lower=1)
        found.insert(0, exact)
    first = min(found, key=lambda at: (at.step, at.rank, at.position, at.output), default=None)
    return with_loss(first, steps, rtol, atol), steps[GROWTH]


def with_loss(first: Divergence | None, steps: pd.DataFrame, rtol: Any, atol: float) -> Divergence | None:
    """`first`, or where the losses part if no node does. `rtol` is one number, or one for each step."""
    is_close = np.isclose(steps.loss.astype(float), steps.loss_b.astype(float), rtol, atol, equal_nan=True)
    parting = steps.assign(tolerance=rtol)[~is_close & steps.train_step.notna() & steps.train_step_b.notna()]
    for row in parting.head(1).to_dict("records"):
        evidence = f"The loss is {row['loss']:.7g} in A and {row['loss_b']:.7g} in B."
        if first is None:
            difference = abs(row["loss"] - row["loss_b"]) / max(abs(row["loss"]), abs(row["loss_b"]))
            first = divergence_at(row, "forward", None, 0, 0, difference, evidence)
        elif row["step"] < first.step:
            remark = f" The loss differs earlier, in step {row['step']}, where no recorded node does."
            first = dataclasses.replace(first, evidence=first.evidence + remark)
    return first


def stretches(pairing: Pairing, pairs: list[int]) -> Iterator[list[int]]:
    """The pairs of steps, a few at a time, so that their rows fit in memory."""
    rows = max(source.sql("SELECT count(*) AS n FROM values").n[0] for source in (pairing.a, pairing.b))
    length = max(_STRETCH_ROWS * len(pairs) // max(rows, 1), 1)
    for start in progress.each(range(0, len(pairs), length), "comparing"):
        yield pairs[start : start + length]


def _statistics(pairing: Pairing, rtol: float, atol: float) -> pd.DataFrame:
    pairs = pairing.steps[["step", "rank", "step_b", "rank_b"]].reset_index(names="pair")
    parts = []
    for stretch in stretches(pairing, list(pairs.index)):
        part = pairs.loc[stretch]
        bounds = dict(low=part.step.min(), high=part.step.max(), low_b=part.step_b.min(), high_b=part.step_b.max())
        parameters = {name: int(bound) for name, bound in bounds.items()} | dict(rtol=float(rtol), atol=float(atol))
        a = _rows_of(pairing.a, bounds["low"], bounds["high"]).format(table='"values"', side="")
        b = _rows_of(pairing.b, bounds["low_b"], bounds["high_b"]).format(table="values_b", side="_b")
        parts.append(pairing.a.sql(_DIFFERENCES.format(a=a, b=b), parameters, beside=pairing.b, pairs=part))
    nothing = pd.DataFrame(columns=["pair", *COUNTS, "largest", "first"])
    return pd.concat(parts or [nothing]).set_index("pair")


def _rows_of(source: Source, low: int, high: int) -> str:
    return _ADDED_UP if source.sql(_HAS_REPEATS, dict(low=int(low), high=int(high))).found[0] else _AS_THEY_ARE


def _divergence(row: dict[Any, Any]) -> Divergence:
    first = row["first"]
    if first["mismatch"]:
        evidence = first["mismatch"]
    elif first["bulk"] < 1e-6 and first["difference"] > 0.01:
        evidence = "Its rms and mean are equal, but its elements are in another order."
    else:
        evidence = f"Its rms is {first['rms']:.7g} in A and {first['rms_b']:.7g} in B."
        # Elements that move both ways leave the rms almost as it was, so it may not explain the difference.
        gap = first["difference"] * max(first["rms"], first["rms_b"])
        if abs(first["rms"] - first["rms_b"]) < gap / 2:
            is_bulk = np.isclose(first["gap"], gap, 1e-6, 0)
            apart = f"elements are about {gap:.2g}" if is_bulk else f"extremes are {first['peak_gap']:.2g}"
            evidence = f"{evidence[:-1]}, but its {apart} apart."
        if first["difference"] > 0.01 and np.isclose(first["rms"], first["rms_b"], 1e-6, 0):
            evidence = "Its rms is equal, but the statistics that depend on signs are not: signs are flipped."
    return divergence_at(
        row, first["phase"], first["node"], first["output"], first["position"], first["difference"], evidence
    )
