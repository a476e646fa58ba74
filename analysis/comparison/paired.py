"""Compares matched tensors step by step, for a port or under `rtol="auto"`."""

import dataclasses
from collections import defaultdict
from typing import Any, Literal

import numpy as np
import pandas as pd

from analysis.comparison import elements, gaps, tolerance, values
from analysis.comparison.gaps import Floats, Statistics
from analysis.comparison.matching import Matches
from analysis.comparison.pairing import Pairing
from analysis.comparison.result import Divergence, divergence_at
from analysis.comparison.side import beside, dimensions

Tolerance = float | Literal["auto"]


def compare(
    pairing: Pairing, matches: Matches, pairs: list[int], rtol: Tolerance, atol: float
) -> tuple[Divergence | None, pd.DataFrame, pd.DataFrame]:
    """The first divergence, a row for each pair of steps, and the tensors of its step or else of the first."""
    first, shown, start = None, None, None
    noises: defaultdict[int, tolerance.Noise] = defaultdict(tolerance.Noise)
    counts, stored = [], elements.stored(pairing)
    for stretch in values.stretches(pairing, pairs):
        rows = _measure(pairing, matches, stretch, atol, ignores_zeros=rtol == "auto")
        start = _earliest_weights(rows if start is None else pd.concat([start, rows]))
        rows["moved"] = _moved(rows, start)
        for _, step in rows.groupby("pair"):
            if first is None and stored is not None:
                step = elements.refine(step, stored, matches, rtol == "auto", atol)
            limits = tolerance.auto(step, noises[step["rank"].iloc[0]]) if rtol == "auto" else rtol
            step["tolerance"] = np.fmin(limits, step.own_tolerance.to_numpy())
            counts.append(_count(step))
            if first is None and counts[-1]["differing"]:
                first, shown = _divergence(step, rtol), step
            shown = step if shown is None else shown
    steps = pairing.steps.join(
        pd.DataFrame(counts, columns=["pair", *values.COUNTS, "largest", "limit", "result_rms"]).set_index("pair")
    )
    steps = steps.fillna(dict.fromkeys(values.COUNTS, 0)).astype(dict.fromkeys(values.COUNTS, int) | {"largest": float})
    limits = _for_losses(steps, matches) if rtol == "auto" else rtol
    shown = one_step(pairing, matches, [], 0, atol) if shown is None else shown
    return values.with_loss(first, steps, limits, atol), steps[values.GROWTH], shown


def one_step(pairing: Pairing, matches: Matches, pairs: list[int], rtol: float, atol: float) -> pd.DataFrame:
    """The tensors of one step, or of none, for a comparison that was made in the database."""
    rows = _measure(pairing, matches, pairs, atol, ignores_zeros=False)
    return rows[~rows.is_missing].assign(tolerance=float(rtol), moved=0.0)


def _measure(pairing: Pairing, matches: Matches, pairs: list[int], atol: float, ignores_zeros: bool) -> pd.DataFrame:
    """A row for each pair of tensors, in the order in which a fault would show."""
    rows_a, rows_b = matches.a.tensors(pairs), matches.b.tensors(pairs)
    rows = beside(matches.tensors, rows_a, rows_b, ["pair", "phase"]).assign(is_missing=False)
    rows = rows[(rows.phase == "forward") | rows.has_backward.astype(bool)]
    if len(missing := _missing_gradients(rows, rows_a, rows_b)):
        rows = pd.concat([rows, missing], ignore_index=True)
    steps = pairing.steps[["step", "rank", "step_b", "rank_b", "train_step", "loss_scale", "loss_scale_b"]]
    rows = rows.join(steps, on="pair").assign(user=rows.node.map(matches.a.nodes.user).fillna("").astype(str))
    users = rows_a.drop_duplicates(["pair", "node", "phase"])[["pair", "node", "phase", "position", "rms", "numel"]]
    users = users.set_axis(["pair", "user", "phase", "user_position", "user_rms", "user_numel"], axis="columns")
    rows = rows.merge(users.astype({"user": str}), how="left", on=["pair", "user", "phase"])
    is_weight = rows.is_parameter & (rows.phase == "forward")
    # All weights are read as the step begins. Each is compared where it is first used.
    is_placed = is_weight & ~rows.user.isin(matches.a.nodes.index[matches.a.nodes.has_children])
    rows["order"] = (rows.user_position - 0.5).where(is_placed).fillna(rows.position)
    rows = rows.sort_values(["pair", "order", "position", "output"], ignore_index=True)
    rows["precision"] = np.maximum(rows.precision, rows.precision_b)
    rows["is_vector"] = rows["shape"].map({shape: len(dimensions(shape)) < 2 for shape in rows["shape"].unique()})
    # Only the kernel for the CPU is known to be exact enough for the closer look at a layer norm.
    norms = matches.a.nodes.index[matches.a.nodes.op.str.contains("(?:layer|rms)_?norm", case=False)]
    rows["is_norm"] = rows.node.isin(norms) & rows.is_on_cpu & rows.is_on_cpu_b
    a, b = Statistics.of(rows), Statistics.of(rows, "_b")
    least = _least_sizes(rows) if ignores_zeros or matches.is_port else 0.0
    gap = gaps.difference(a, b, rows.is_ordered.to_numpy(bool), least)
    rows["size"] = size = gaps.size(a, b, least)
    is_slight = gap * size <= atol
    rows["difference"] = np.where(rows.is_missing, np.inf, np.where(is_slight, 0, gap))
    rows["rms_change"] = np.where(is_slight, 0, abs(a.rms - b.rms) / size)
    # In a small tensor, one input that rounding moves across a kink is already a large share of the gradient.
    crossed = abs(rows.zeros - rows.zeros_b).to_numpy(float)
    rows["kink"] = np.where(
        crossed <= 3, np.sqrt(crossed / np.maximum(a.numel, 1)) * np.maximum(-a.low, a.high) / size, 0
    )
    return rows.assign(evidence="", own_tolerance=np.nan)


def _missing_gradients(rows: pd.DataFrame, rows_a: pd.DataFrame, rows_b: pd.DataFrame) -> pd.DataFrame:
    """The parameters that get a gradient in only one run, as after a `detach`, though both run a backward pass."""
    gradients, gradients_b = (side[side.is_parameter & (side.phase == "backward")] for side in (rows_a, rows_b))
    weights = rows[rows.is_parameter & (rows.phase == "forward")]
    weights = weights[weights.pair.isin(gradients.pair) & weights.pair.isin(gradients_b.pair)]
    rms, rms_b = (
        side.groupby(["pair", "node"]).rms.max().reindex(pd.MultiIndex.from_frame(weights[["pair", name]])).to_numpy()
        for side, name in ((gradients, "node"), (gradients_b, "node_b"))
    )
    last = weights.pair.map(rows_a.groupby("pair").position.max())
    missing = weights.assign(phase="backward", is_missing=True, rms=rms, rms_b=rms_b)
    # The last layer that has no gradient is the one next to the cut.
    missing["position"] = 2 * last - weights.position + 1
    return missing[(np.isnan(rms) & (rms_b > 0)) | (np.isnan(rms_b) & (rms > 0))]


def _least_sizes(rows: pd.DataFrame) -> Floats:
    """What a tensor's difference is relative to, if the tensor itself is 0 but for rounding."""
    is_backward, is_parameter = (rows.phase == "backward").to_numpy(), rows.is_parameter.to_numpy(bool)
    flowing = rows.rms.where(is_backward & ~is_parameter, 0).fillna(0).groupby(rows.pair).cummax().to_numpy()
    summed = np.sqrt((rows.user_numel.fillna(0) / rows.numel.clip(lower=1)).clip(lower=1).to_numpy())
    # The gradient of a key's bias, or of a bias before a batch norm, is a sum whose terms cancel.
    of_bias = 0.1 * rows.user_rms.fillna(0).to_numpy() * summed * rows.is_vector.to_numpy(bool)
    of_gradient = np.where(is_parameter, np.maximum(of_bias, 1e-3 * flowing * summed), 1e-3 * flowing)
    return np.asarray(np.where(is_backward, of_gradient, 0))


def _earliest_weights(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows.is_parameter & (rows.phase == "forward")].drop_duplicates(["rank", "node"])


def _moved(rows: pd.DataFrame, start: pd.DataFrame) -> Floats:
    """How far training has moved each weight of A, relative to its size."""
    weights = rows[rows.is_parameter & (rows.phase == "forward")]
    now, then = Statistics.of(weights), Statistics.of(weights[["rank", "node"]].merge(start, how="left"))
    distance = pd.Series(np.nan_to_num(gaps.difference(now, then), posinf=0) * gaps.size(now, then), weights.index)
    # One fingerprint can stay put by chance, so no weight counts as having moved less than the typical one.
    typical = distance.where(distance > 0).groupby(weights.pair).transform("median").fillna(0)
    return (distance.clip(lower=typical) / weights["size"]).reindex(rows.index, fill_value=0).to_numpy(float)


def _count(step: pd.DataFrame) -> dict[str, Any]:
    difference, limit = step.difference.to_numpy(), step.tolerance.to_numpy()
    is_forward, is_parameter = (step.phase == "forward").to_numpy(), step.is_parameter.to_numpy(bool)
    differs, is_weight = difference > limit, is_forward & is_parameter
    return dict(
        pair=step.pair.iloc[0],
        compared=len(step),
        differing=differs.sum(),
        parameters=is_weight.sum(),
        parameters_differing=(differs & is_weight).sum(),
        largest=difference.max(),
        limit=limit[is_forward & ~is_parameter].max(initial=0),
        result_rms=0 if is_forward.all() else step.rms.to_numpy()[is_forward][-1:].sum(),
    )


def _for_losses(steps: pd.DataFrame, matches: Matches) -> Floats:
    """A step without tensors takes the tolerance of the step before it, or else that of the runs' coarsest dtype."""
    query = "SELECT DISTINCT dtype FROM shapes"
    dtypes = [dtype for side in (matches.a, matches.b) for dtype in side.source.sql(query).dtype] or ["float32"]
    floor = tolerance.rounding(max(map(gaps.epsilon, dtypes)))
    limits = np.fmax(steps.limit.astype(float).ffill().to_numpy(), floor)
    # A loss near 0 is relative to the model's result instead. The gradients still show a wrong loss function.
    least = 4 * steps.result_rms.astype(float) / steps.loss_b.astype(float).abs().clip(lower=1e-30)
    return np.asarray(limits * np.fmax(least.to_numpy(), 1))


def _divergence(step: pd.DataFrame, rtol: Tolerance) -> Divergence:
    differing = step[step.difference > step.tolerance]
    row, remark = differing.iloc[0], ""
    if rtol == "auto":
        excess = (differing.difference / differing.tolerance)[differing.phase == row.phase]
        # A fault grows as it passes through the model, but not a hundredfold in one node.
        jumps = excess > 100 * excess.cummax().shift()
        if jumps.any() and excess[excess.index < jumps.idxmax()].max() < 10:
            row, remark = differing.loc[jumps.idxmax()], f" Before it, {row.node} is a little off."
    at = row.to_dict()
    found = divergence_at(at, at["phase"], at["node"], at["output"], at["position"], at["difference"], _evidence(at))
    return dataclasses.replace(found, evidence=found.evidence + remark)


def _evidence(row: dict[Any, Any]) -> str:
    if row["is_missing"]:
        return "It has a gradient in " + ("A, and none in B." if row["rms"] > 0 else "B, and none in A.")
    if row["evidence"]:
        return str(row["evidence"])
    if row["numel"] != row["numel_b"]:
        return f"Its shape is [{row['shape']}] in A, and [{row['shape_b']}] in B."
    if (row["nans"], row["infs"]) != (row["nans_b"], row["infs_b"]):
        counts = (f"{row[name]:,.0f}" for name in ("nans", "infs", "nans_b", "infs_b"))
        return "It has {} NaN and {} Inf in A, and {} and {} in B.".format(*counts)
    evidence = f"Its rms is {row['rms']:.7g} in A and {row['rms_b']:.7g} in B"
    if row["rms_change"] < row["difference"] / 2:
        return f"{evidence}, but its elements are about {row['difference'] * row['size']:.2g} apart."
    return f"{evidence}."
