"""What the tracer has kept at a spike: the batch, and the samples with the highest loss."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from analysis.findings import gradients, loss
from analysis.findings.survey import Finding, Survey

_MAX_SPIKES = 3
_LEAST_FACTOR = 4
"""Times the usual value. The tracer keeps a batch at smaller spikes too, which healthy runs have."""
_STANDS_OUT = 10


def spikes(survey: Survey) -> Iterator[Finding]:
    """The spikes of the stored losses, and then those that only the tracer has seen."""
    kept = survey.rows("FROM spikes WHERE isfinite(value) ORDER BY signal != 'loss', value / abs(usual) DESC")
    steps = []
    for finding in loss.spikes(survey):
        steps.append(finding.step or 0)
        spike = next((spike for spike in kept if (spike.step, spike.rank) == (finding.step, finding.rank)), None)
        yield _with_batch(finding, spike) if spike else finding
    if kept and (any(gradients.exploding(survey)) or any(loss.not_finite(survey))):
        return
    for spike in kept:
        is_new = len(steps) < _MAX_SPIKES and all(abs(spike.step - step) > 20 for step in steps)
        if is_new and _is_large(survey, spike) and not loss.is_of_a_new_model(survey, spike):
            steps.append(spike.step)
            kind, what = ("loss_spike", "loss") if spike.signal == "loss" else ("gradient_spike", "gradient norm")
            evidence = f"It is {spike.value:.4g}, after about {spike.usual:.4g}."
            message = f"The {what} spikes in step {spike.step}."
            yield _with_batch(
                Finding(kind, message, evidence, "Look at the batch.", None, spike.step, spike.rank), spike
            )


def _is_large(survey: Survey, spike: Any) -> bool:
    if spike.signal == "loss":
        return bool(spike.value > _LEAST_FACTOR * abs(spike.usual)) or _has_an_outlier(spike)
    # Once a model fits its data, one hard sample multiplies the norm, but only to a size that the run has had before.
    query = """
        SELECT coalesce(quantile_cont(value, 0.99), 0) AS high FROM scalars
        WHERE name = $name AND step < $step AND isfinite(value)
    """
    (earlier,) = survey.rows(query, name=spike.signal, step=int(spike.step))
    return bool(spike.value > max(_LEAST_FACTOR * abs(spike.usual), earlier.high))


def _has_an_outlier(spike: Any) -> bool:
    return not pd.isna(spike.median_loss) and spike.worst_loss > _STANDS_OUT * max(spike.median_loss, spike.usual)


def _with_batch(finding: Finding, spike: Any) -> Finding:
    evidence, next_step = finding.evidence, finding.next_step
    if not (pd.isna(spike.median_loss) or math.isnan(spike.worst_loss)):
        worst, *others = map(int, spike.worst_samples)
        evidence += (
            f" The worst is sample {worst} of the batch, with a loss of {spike.worst_loss:.4g} where the median is "
            f"{spike.median_loss:.4g}" + f"; then come {', '.join(map(str, others))}" * bool(others) + "."
        )
    if spike.is_kept:
        next_step += f" {loss.batch_call(spike.step, spike.rank)} returns it."
    return dataclasses.replace(finding, evidence=evidence, next_step=next_step)
