"""What looks wrong in a run. docs/reference/findings.md gives each rule."""

import dataclasses

import pandas as pd

from analysis import progress
from analysis.findings import activations, batches, gradients, loss, parameters, speed, updates
from analysis.findings.survey import Finding, Survey
from analysis.source import Source
from analysis.sql import one_database

_WORST_FIRST = (
    loss.not_finite,
    gradients.exploding,
    batches.spikes,
    activations.near_float16_limit,
    activations.dead,
    activations.saturated,
    gradients.vanishing,
    parameters.without_gradient,
    parameters.unchanged,
    parameters.stopped,
    updates.far_from_the_rest,
    speed.growing_memory,
    speed.straggler,
    speed.waiting_for_data,
    speed.slow_steps,
)
_COLUMNS = ["kind", "node", "step", "rank", "message", "evidence", "next_step"]


@one_database()
def find(source: Source) -> pd.DataFrame:
    survey = Survey(source)
    found: list[Finding] = []
    for check in progress.each(_WORST_FIRST, "looking for faults"):
        found += (_with_train_step(finding, survey) for finding in check(survey))
    rows = pd.DataFrame(map(dataclasses.asdict, found), columns=_COLUMNS)
    return rows.astype(dict.fromkeys(_COLUMNS, object) | dict(step="Int64", rank="Int64"))


def _with_train_step(finding: Finding, survey: Survey) -> Finding:
    """Validation shifts the steps, and the user's loop counts only those that train."""
    steps = survey.steps
    shifted = steps.train_step[(steps.step == finding.step) & (steps["rank"] == finding.rank)]
    if shifted.empty or shifted.iloc[0] == finding.step:
        return finding
    remark = f" Step {finding.step} is training step {shifted.iloc[0]}."
    return dataclasses.replace(finding, evidence=finding.evidence + remark)
