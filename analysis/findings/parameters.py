"""Parameters that should learn and do not."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.findings import activations, gradients
from analysis.findings.survey import MIN_STEPS, Finding, Survey, listed, subject
from analysis.info import read_info

_VISIBLE_CHANGE = 1e-5
"""Of a parameter's rms. A smaller one, as early in a warm-up, can be lost to rounding."""
_CONVERGED = 0.01
"""Of its largest gradient. With less than this left, a whole model that stands still has found its minimum."""
_STEPS_WITHOUT_UPDATE = 20
_NEXT_STEP = (
    "Check that the optimizer was given each such parameter, that optimizer.step() runs, and that the learning rate "
    "is large enough for the dtype. If one is meant to be frozen, requires_grad_(False) saves the time of its gradient."
)

# The steps in which a parameter has one value make a stretch. For the last stretch of each: its first step, its length,
# how many of its steps have a gradient, and the length of the longest stretch before it.
_LAST_STRETCHES = """
    WITH own AS (
        FROM values WHERE node IN (SELECT unnest($nodes)) AND step IN (SELECT unnest($steps))
            AND rank = (SELECT min(rank) FROM nodes WHERE nodes.node = values.node)
    ), changes AS (
        SELECT node, step,
            (fingerprint, abs_sum) IS DISTINCT FROM lag((fingerprint, abs_sum)) OVER in_order AS has_changed
        FROM own WHERE phase = 'forward' WINDOW in_order AS (PARTITION BY node ORDER BY step)
    ), gradients AS (
        SELECT DISTINCT node, step, true AS has_gradient FROM own WHERE phase = 'backward' AND rms > 0
    ), stretches AS (
        SELECT node, since, count(*) AS length, count(has_gradient) AS gradients FROM (
            SELECT *, max(step) FILTER (has_changed) OVER (PARTITION BY node ORDER BY step) AS since FROM changes
        ) LEFT JOIN gradients USING (node, step) GROUP BY node, since
    )
    SELECT *, max(length) OVER earlier AS longest_pause FROM stretches
    WINDOW earlier AS (PARTITION BY node ORDER BY since ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    QUALIFY since = max(since) OVER (PARTITION BY node)
"""
# Their gradient comes only from another optimizer's loss. That of a WGAN critic's last bias cancels in its own loss.
_NO_GRADIENT_AT_UPDATES = """
    SELECT node FROM values LEFT JOIN (SELECT DISTINCT node, step, rank, true AS is_update FROM updates)
        USING (node, step, rank)
    WHERE phase = 'backward' AND node IN (SELECT unnest($nodes))
        AND step < (SELECT max(step) FROM steps)  -- no value shows what the last update did
    GROUP BY node HAVING max(rms) FILTER (is_update) < 1e-5 * max(rms)
"""


def without_gradient(survey: Survey) -> Iterator[Finding]:
    found = survey.parameters[survey.parameters.trainable & (survey.parameters["count"] >= MIN_STEPS)]
    has_rows = found.gradient_count.notna()
    # A whole model without gradients and in no optimizer, beside one that trains, is a teacher or a target network.
    should_train = has_rows | found.index.isin([row.node for row in survey.rows("SELECT DISTINCT node FROM updates")])
    missing = found[~has_rows & (should_train.groupby(found.model).transform("any") | (not has_rows.any()))]
    if names := list(missing.index):
        yield Finding(
            "no_gradient",
            f"{subject(names, 'parameter')} {'get' if names[1:] else 'gets'} no gradient.",
            f"In {missing['count'].max():,} recorded training steps, backward() never reached {listed(names)}.",
            "Look for a detach() or a no_grad after the last of these layers, or for a layer that is never used. If a "
            "layer is meant to be frozen, call requires_grad_(False) on it.",
            names[0],
        )
    zero = found[(found.gradient_rms.groupby(found.parent).transform("max") == 0) & has_rows]
    zero = zero[~zero.parent.isin(gradients.vanished_layers(survey))]
    if (names := list(zero.index)) and _updates(survey) >= MIN_STEPS - 1 and not any(activations.dead(survey)):
        yield Finding(
            "no_gradient",
            f"The gradient of {subject(names, 'parameter')} is always 0.",
            f"In {zero['count'].max():,} recorded training steps, it was exactly 0 for {listed(names)}.",
            "Look for a round(), a sign() or a factor of 0 after it, for layers that all start at 0, or for a "
            "branch that gets no samples, such as an expert that is never chosen.",
            names[0],
        )


def unchanged(survey: Survey) -> Iterator[Finding]:
    found = survey.parameters[(survey.parameters.gradient_rms > 0) & (survey.parameters.gradient_count >= MIN_STEPS)]
    found = found[found["count"] >= MIN_STEPS]  # a gradient can be recorded in a step in which the value is not
    still, updates = _visibly_still(found, found.movement, found.gradient_rms), _updates(survey)
    if len(still):
        still = still.drop([row.node for row in survey.rows(_NO_GRADIENT_AT_UPDATES, nodes=list(still.index))])
    # Without an update, a live run may still be accumulating gradients.
    has_had_time = updates >= MIN_STEPS - 1 or (
        not survey.steps.updates.any() and len(survey.steps) >= (500 if _is_live(survey) else _STEPS_WITHOUT_UPDATE)
    )
    if (names := list(still.index)) and has_had_time:
        yield Finding(
            "unchanged_parameter",
            f"{subject(names, 'parameter')} never {'change' if names[1:] else 'changes'}, despite a gradient.",
            f"{listed(names)} stayed the same over {still['count'].max():,} recorded training steps "
            f"and {updates:,} updates.",
            _NEXT_STEP,
            names[0],
        )


def stopped(survey: Survey) -> Iterator[Finding]:
    """Parameters that moved at first, and have stood still since."""
    found = survey.parameters[(survey.parameters.gradient_closing_rms > 0) & (survey.parameters.movement > 0)]
    still = _visibly_still(found, found.closing_movement, found.gradient_closing_rms)
    has_converged = not found.closing_movement.any() and (
        found.gradient_closing_rms.max() < _CONVERGED * found.gradient_rms.max()
    )
    if still.empty or has_converged:
        return
    parameters = dict(nodes=list(still.index), steps=survey.sound_steps.step.tolist())
    last = survey.source.sql(_LAST_STRETCHES, parameters).set_index("node").reindex(still.index)
    updates = last.since.map(lambda step: _updates(survey, step))
    least_steps = 500 if _is_live(survey) else _STEPS_WITHOUT_UPDATE
    has_had_time = (updates >= MIN_STEPS - 1) | ((updates == 0) & (last.length >= least_steps))
    # Pauses are usual under accumulation, and where optimizers take turns.
    last = last[has_had_time & (last.gradients >= MIN_STEPS) & (last.length > 3 * last.longest_pause)]
    last = last.sort_values("since", kind="stable")
    if names := list(last.index):
        first = last.iloc[0]
        yield Finding(
            "unchanged_parameter",
            f"{subject(names, 'parameter')} {'stop' if names[1:] else 'stops'} changing in step {first.since}, "
            "despite a gradient.",
            f"It stayed the same over the last {first.length:,} recorded training steps "
            f"and {updates[names[0]]:,} updates." + f" Also: {listed(names[1:])}." * (len(names) > 1),
            "Look at what changed in that step, such as the schedule of the learning rate. " + _NEXT_STEP,
            names[0],
            int(first.since),
        )


def _visibly_still(found: pd.DataFrame, movement: "pd.Series[float]", gradient: "pd.Series[float]") -> pd.DataFrame:
    """The parameters that have not moved, though a move like that of the others would have shown."""
    is_still, has_moved = movement == 0, movement > 0
    if has_moved.any():
        # Adam moves all parameters about equally, and SGD each by its gradient.
        by_gradient = gradient * (movement / gradient)[has_moved].median()
        is_still &= np.minimum(by_gradient, movement[has_moved].median()) > _VISIBLE_CHANGE * found.rms
    return found[is_still]


def _updates(survey: Survey, first_step: int = 0) -> int:
    """Between the first step with values, from `first_step` on, and the last."""
    counts = survey.sound_steps.updates[survey.sound_steps.step >= first_step]
    return int(counts.iloc[-1] - counts.iloc[0]) if len(counts) else 0


def _is_live(survey: Survey) -> bool:
    return read_info(survey.source).state == "live"
