"""A loss that jumps or stops being finite, and the node where that began."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis.findings.survey import Finding, Survey
from analysis.training import NUMBERED_STEPS

_MAX_SPIKES = 3

# A jump is measured from the last steps' median, so that a falling loss hides nothing. It must dwarf the earlier jumps
# (but for the last three, which may be its own beginning) and the run's usual ones, and matter beside the first loss.
_SPIKES = f"""
    WITH jumps AS (
        SELECT step, rank, series, loss, arg_min(loss, step) OVER (PARTITION BY rank, series) AS first_loss,
            median(loss)
                OVER (PARTITION BY rank, series ORDER BY step ROWS BETWEEN 10 PRECEDING AND 1 PRECEDING) AS usual,
            loss - usual AS jump
        FROM {NUMBERED_STEPS} WHERE isfinite(loss)
    )
    SELECT step, rank, loss, usual FROM jumps
    WINDOW earlier AS (PARTITION BY rank, series ORDER BY step ROWS BETWEEN 500 PRECEDING AND 4 PRECEDING)
    QUALIFY count(jump) OVER earlier >= 6 AND jump > 4 * max(jump) OVER earlier
        AND jump > 10 * quantile_cont(abs(jump), 0.6) OVER (PARTITION BY rank, series)
        AND jump > abs(usual) / 2 AND jump > abs(first_loss) / 4
        AND bool_or(loss != 0) OVER earlier  -- or else this loss has only just been switched on
    ORDER BY step, jump DESC LIMIT 1000
"""
# The loss is always unusual in a spike, and so is what computes it: any scalar, a module that is named as a loss,
# and the ops and the nodes outside a model that come after the last layer.
_FIRST_UNUSUAL = """
    WITH recent AS (
        SELECT * FROM values WHERE rank = $rank AND step BETWEEN $low AND $step AND phase = 'forward' AND numel > 0
    ), usual AS (
        SELECT node, output, median(rms) AS usual, max(rms) - min(rms) AS spread FROM recent
        WHERE step IN (SELECT unnest($before)) AND isfinite(rms) GROUP BY ALL HAVING count(*) >= 3
    ), scalars AS (
        SELECT node, output FROM shapes WHERE rank = $rank AND phase = 'forward' AND len(shape) = 0
    ), now AS (
        SELECT recent.*, kind, op, is_layer, is_in_model,
            (node, output) IN (SELECT (node, output) FROM scalars)
                OR (numel = 1 AND abs(mean - $loss) < 1e-3 * abs($loss)) AS is_scalar
        FROM recent JOIN places USING (node) WHERE step = $step
    )
    SELECT node, rms, usual FROM now JOIN usual USING (node, output)
    WHERE isfinite(rms) AND abs(rms - usual) > 3 * spread + usual / 4 AND (
        kind = 'parameter' OR NOT (
            is_scalar OR ends_with(op, 'loss') OR (
                (kind = 'op' OR NOT is_in_model)
                AND position > (SELECT coalesce(max(position), 1e18) FROM now WHERE is_layer AND NOT is_scalar)
            )
        )
    )
    ORDER BY position LIMIT 1
"""
# `shapes` has a row for a parameter where it is first seen, or has a new shape.
_NEW_PARAMETER = """
    SELECT 1 FROM shapes WHERE step = $step AND rank = $rank AND phase = 'forward'
        AND node IN (SELECT node FROM nodes WHERE kind = 'parameter') LIMIT 1
"""
# A -inf or a NaN that the node also had in the step before is a mask or padding. In any step, so is an Inf that has
# only zeros beside it, or that leaves the nodes which take it finite.
_FIRST_BAD = """
    WITH bad AS (
        SELECT * FROM values WHERE rank = $rank AND step IN ($before, $step) AND nan_count + inf_count > 0
    ), takers AS (
        SELECT unnest(inputs) AS node, node IN (SELECT node FROM bad WHERE step = $step AND phase = 'forward') AS is_bad
        FROM nodes WHERE rank = $rank
    ), absorbed AS (
        SELECT node FROM takers GROUP BY node HAVING NOT bool_or(is_bad)
    )
    SELECT node, phase, nan_count, inf_count, numel FROM bad AS now WHERE step = $step
    ORDER BY EXISTS (
        FROM bad WHERE step = $before AND (node, phase, output) = (now.node, now.phase, now.output)
            AND (nan_count > 0 OR now.nan_count = 0)
    ), phase = 'forward' AND nan_count = 0 AND (coalesce(rms = 0, false) OR node IN (FROM absorbed)), position LIMIT 1
"""
_RANKS_WITH_A_BAD_ACTIVATION = """
    SELECT DISTINCT rank FROM values WHERE step = $step AND (nan_count > 0 OR (phase = 'backward' AND inf_count > 0))
        AND node NOT IN (SELECT node FROM nodes WHERE kind = 'parameter')
"""
# Steps that do not train have no loss, so the model's output stands in. A NaN that training has there too is padding.
_NAN_OUTPUTS = """
    WITH bad AS (
        SELECT step, rank, node, output, train_step FROM values JOIN steps USING (step, rank)
        WHERE phase = 'forward' AND nan_count > 0
            AND node IN (SELECT node FROM nodes WHERE parent IS NULL AND kind NOT IN ('parameter', 'op'))
        QUALIFY count(train_step) OVER (PARTITION BY node, output) = 0
    )
    SELECT step, rank, node, count(DISTINCT step) OVER () AS steps FROM bad ORDER BY step, rank, node LIMIT 1
"""


def not_finite(survey: Survey) -> Iterator[Finding]:
    bad = survey.steps[survey.steps.bad_loss | survey.steps.bad_gradient]
    for at in _on_first_rank(survey, bad).to_dict("records"):
        what = "The loss" if at["bad_loss"] else "The gradient"
        evidence = f"{bad.step.nunique():,} of {survey.steps.step.nunique():,} training steps have a NaN or an Inf."
        yield _from_its_origin(survey, at["step"], at["rank"], f"{what} stops being finite", evidence)
        return
    for first in survey.rows(_NAN_OUTPUTS):
        evidence = f"It has one in {first.steps:,} of the steps that do not train, such as validation."
        yield _from_its_origin(survey, first.step, first.rank, f"The output of {first.node} has a NaN", evidence)


def _on_first_rank(survey: Survey, bad: pd.DataFrame) -> pd.DataFrame:
    """The first of these steps, on the rank that had the NaN before an all-reduce gave it to the others."""
    first: pd.DataFrame = bad[bad.step == bad.step.min()]
    if len(first) < 2:
        return first
    own = {row.rank for row in survey.rows(_RANKS_WITH_A_BAD_ACTIVATION, step=int(first.step.iloc[0]))}
    return first.assign(is_own=first["rank"].isin(own)).sort_values(["bad_loss", "is_own"], ascending=False).head(1)


def _from_its_origin(survey: Survey, step: int, rank: int, what: str, evidence: str) -> Finding:
    node, before = None, [-1, *_steps_before(survey, dict(step=step, rank=rank))][-1]
    if before < 0:  # nothing trained so far, but an earlier step still shows the masks
        before = step - 1
    for first in survey.rows(_FIRST_BAD, step=step, rank=rank, before=before):
        node = first.node
        evidence += (
            f" The first is in the {'gradient' if first.phase == 'backward' else 'value'} of {node}: "
            f"{first.nan_count:,} NaN and {first.inf_count:,} Inf among {first.numel:,} elements."
        )
    has_alarm = survey.rows("SELECT 1 FROM alarms WHERE kind IN ('nan', 'inf') LIMIT 1")
    next_step = (
        "The run's alarm says where it came from."
        if has_alarm
        else "Run again with --checked, or tracer.set_checked_mode(True), which names the op and its line."
    )
    if survey.rows("SELECT 1 FROM spikes WHERE is_kept AND step = $step AND rank = $rank", step=step, rank=rank):
        next_step += f" {batch_call(step, rank)} returns the batch."
    message = f"{what} in step {step}{f', first at {node}' if node else ''}."
    return Finding("not_finite", message, evidence, next_step, node, step, rank)


def batch_call(step: int, rank: int) -> str:
    return f"run.batch(step={step}{f', rank={rank}' * bool(rank)})"


def spikes(survey: Survey) -> Iterator[Finding]:
    beginnings: list[Any] = []
    for spike in survey.rows(_SPIKES):
        if not beginnings or spike.step > beginnings[-1].step + 20:
            beginnings.append(spike)
    for spike in [spike for spike in beginnings if not is_of_a_new_model(survey, spike)][:_MAX_SPIKES]:
        step, rank, steps, node = spike.step, spike.rank, survey.steps, None
        evidence = f"It is {spike.loss:.4g}, after about {spike.usual:.4g}."
        before = _steps_before(survey, dict(step=step, rank=rank))
        if len(before) < 3 or not steps.has_values[(steps.step == step) & (steps["rank"] == rank)].any():
            next_step = "Record this step and those before it at level 1000 to see the node where it began."
        elif found := _first_unusual(survey, spike, before):
            node = found[0].node
            evidence += (
                f" The first unusual node is {node}, with an rms of {found[0].rms:.3g}, not {found[0].usual:.3g}."
            )
            next_step = (
                "The update before this step moved it: check the learning rate there, and clip the gradients."
                if survey.nodes.kind.get(node) == "parameter"
                else "Look at what this node was given in this step, starting with the batch."
            )
        else:
            evidence += " No node before the loss has an output of an unusual size."
            next_step = "Look at this batch's targets, and at the code of the loss."
        message = f"The loss spikes in step {step}{f', beginning at {node}' if node else ''}."
        yield Finding("loss_spike", message, evidence, next_step, node, step, rank)


def is_of_a_new_model(survey: Survey, spike: Any) -> bool:
    """The next model of a sweep starts at a higher loss than the last one ended with."""
    earlier = _steps_before(survey, dict(step=spike.step, rank=spike.rank))
    return bool(earlier and survey.rows(_NEW_PARAMETER, step=spike.step, rank=spike.rank))


def _first_unusual(survey: Survey, spike: Any, before: list[int]) -> list[Any]:
    parameters = dict(step=spike.step, rank=spike.rank, loss=spike.loss, before=before, low=before[0])
    return list(survey.source.sql(_FIRST_UNUSUAL, parameters, places=_places(survey)).itertuples())


def _places(survey: Survey) -> pd.DataFrame:
    """For each node: whether it is a layer, which owns parameters, and whether it runs inside a model."""
    nodes = survey.nodes
    sites = nodes.index.str.replace(r"#\d+$", "", regex=True)
    models = tuple(f"{model}{mark}" for model in nodes.model.dropna().unique() for mark in "./[")
    return pd.DataFrame(
        dict(
            node=nodes.index,
            kind=nodes.kind.to_numpy(),
            op=nodes.op.fillna("").to_numpy(),
            is_layer=sites.isin(nodes.parent[nodes.kind == "parameter"]),
            is_in_model=(sites + ".").str.startswith(models),
        )
    )


def _steps_before(survey: Survey, at: dict[Any, Any]) -> list[int]:
    steps = survey.steps
    earlier = steps.step[steps.has_values & (steps.step < at["step"]) & (steps["rank"] == at["rank"])]
    return list(map(int, earlier.tail(20)))
