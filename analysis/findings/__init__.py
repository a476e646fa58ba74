"""What looks wrong in a run. docs/findings.md gives each rule."""

import dataclasses

import pandas as pd

from analysis import progress
from analysis.findings import activations, gradients, loss, parameters, speed
from analysis.findings.survey import Finding, Survey
from analysis.source import Source

_WORST_FIRST = (
    loss.not_finite,
    gradients.exploding,
    loss.spikes,
    activations.near_float16_limit,
    activations.dead,
    activations.saturated,
    gradients.vanishing,
    parameters.without_gradient,
    parameters.unchanged,
    speed.growing_memory,
    speed.straggler,
    speed.waiting_for_data,
    speed.slow_steps,
)
_COLUMNS = ["kind", "node", "step", "rank", "message", "evidence", "next_step"]


def find(source: Source) -> pd.DataFrame:
    survey = Survey(source)
    found: list[Finding] = []
    for check in progress.each(_WORST_FIRST, "looking for faults"):
        found += check(survey)
    rows = pd.DataFrame(map(dataclasses.asdict, found), columns=_COLUMNS)
    return rows.astype(dict.fromkeys(_COLUMNS, object) | dict(step="Int64", rank="Int64"))
