"""Parameters that should learn and do not."""

from collections.abc import Iterator

import numpy as np

from analysis.findings import activations, gradients
from analysis.findings.survey import MIN_STEPS, Finding, Survey, listed, subject
from analysis.info import read_info

_VISIBLE_CHANGE = 1e-5
"""Of a parameter's rms. A smaller one, as early in a warm-up, can be lost to rounding."""


def without_gradient(survey: Survey) -> Iterator[Finding]:
    found = survey.parameters[survey.parameters.trainable & (survey.parameters["count"] >= MIN_STEPS)]
    has_rows = found.gradient_count.notna()
    # A whole model without gradients, beside one with them, is a teacher or a target network.
    missing = found[~has_rows & (has_rows.groupby(found.model).transform("any") | (not has_rows.any()))]
    if names := list(missing.index):
        yield Finding(
            "no_gradient",
            f"{subject(names, 'parameter')} {'get' if names[1:] else 'gets'} no gradient.",
            f"In {missing['count'].max():,} training steps, backward() never reached {listed(names)}.",
            "Look for a detach(), a no_grad or a layer that is never used. If it is meant to be frozen, call "
            "requires_grad_(False) on it.",
            names[0],
        )
    zero = found[(found.gradient_rms.groupby(found.parent).transform("max") == 0) & has_rows]
    is_explained = any(activations.dead(survey)) or any(gradients.vanishing(survey))
    if (names := list(zero.index)) and _updates(survey) >= MIN_STEPS - 1 and not is_explained:
        yield Finding(
            "no_gradient",
            f"The gradient of {subject(names, 'parameter')} is always 0.",
            f"In {zero['count'].max():,} training steps, it was exactly 0 for {listed(names)}.",
            "Look for a round(), a sign() or a factor of 0 after it, for layers that all start at 0, or for a "
            "branch that gets no samples, such as an expert that is never chosen.",
            names[0],
        )


def unchanged(survey: Survey) -> Iterator[Finding]:
    found = survey.parameters[(survey.parameters.gradient_rms > 0) & (survey.parameters.gradient_count >= MIN_STEPS)]
    moved, still, updates = found[found.movement > 0], found[found.movement == 0], _updates(survey)
    if len(moved):
        # Adam moves all parameters about equally, and SGD each by its gradient.
        by_gradient = still.gradient_rms * (moved.movement / moved.gradient_rms).median()
        still = still[np.minimum(by_gradient, moved.movement.median()) > _VISIBLE_CHANGE * still.rms]
    # Without an update, a live run may still be accumulating gradients.
    has_had_time = updates >= MIN_STEPS - 1 or (
        not survey.steps.updates.any() and len(survey.steps) >= (500 if _is_live(survey) else 20)
    )
    if (names := list(still.index)) and has_had_time:
        yield Finding(
            "unchanged_parameter",
            f"{subject(names, 'parameter')} never {'change' if names[1:] else 'changes'}, despite a gradient.",
            f"{listed(names)} stayed the same over {still['count'].max():,} training steps and {updates:,} updates.",
            "Check that the optimizer was given it, that optimizer.step() runs, and that the learning rate is large "
            "enough for its dtype. If it is meant to be frozen, requires_grad_(False) saves the time of its gradient.",
            names[0],
        )


def _updates(survey: Survey) -> int:
    """Between the first and the last step with values."""
    counts = survey.sound_steps.updates
    return int(counts.iloc[-1] - counts.iloc[0]) if len(counts) else 0


def _is_live(survey: Survey) -> bool:
    return read_info(survey.source).state == "live"
