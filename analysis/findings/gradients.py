"""Gradients that vanish or explode, through the layers or over the steps."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.findings import activations
from analysis.findings.survey import Finding, Survey, listed, subject

_THROUGH_LAYERS = 1e4
_OVER_STEPS = 1e3
_FALL = 100
_LARGE_RMS = 100

# For each step: whether any of the `pairs` has a `small` layer whose size is under `share` of its `large` layer's.
_FAR_APART = """
    WITH sizes AS (
        SELECT step, layer, max(rms) AS size FROM values JOIN parts USING (node)
        WHERE phase = $phase AND output = 0 AND isfinite(rms) GROUP BY ALL
    )
    SELECT step, bool_or(low.size <= share * high.size) AS is_faulty
    FROM pairs JOIN sizes AS low ON low.layer = small JOIN sizes AS high USING (step) WHERE high.layer = large
    GROUP BY step
"""


def vanishing(survey: Survey) -> Iterator[Finding]:
    for layers in _layers_of_models(survey):
        if (found := _vanished(survey, layers)).empty:
            continue
        names, first = list(found.index), found.iloc[0]
        step = _onset_of_vanishing(survey, layers, found)
        evidence = f"It begins in step {step}. From step {survey.late_step} on, "
        if first.large == names[0]:
            evidence += "the loss is not 0, and yet no layer has a gradient."
        else:
            size = f"at most {first.gradient:.2g}" if first.gradient else "0"
            evidence += (
                f"its rms is {size} in {names[0]}, against {layers.gradient[first.large]:.2g} in {first.large}. "
                f"{len(names)} of {len(layers)} layers get less than 1/{_THROUGH_LAYERS:,.0f} of a later layer's: "
                f"{listed(names)}."
            )
        if zeros := list(found.index[found.gradient == 0]):
            evidence += f" It is exactly 0 in {listed(zeros)}."
        yield Finding(
            "vanishing_gradient",
            f"The gradient vanishes on its way back to {subject(names, 'layer')}.",
            evidence,
            "See run.plot_gradient_flow(). Add residual connections or normalisation, or initialise with the gain "
            "that the activation needs.",
            names[0],
            step,
        )


def vanished_layers(survey: Survey) -> list[str]:
    return [name for layers in _layers_of_models(survey) for name in _vanished(survey, layers).index]


def _vanished(survey: Survey, layers: pd.DataFrame) -> pd.DataFrame:
    """The layers whose gradient has vanished. `large` is the later layer to compare with, and `has_fallen` is true
    for those that once had far more, both in size and as a share of that layer's."""
    largest, larges = layers.index[-1], []
    for name, gradient in layers.gradient[::-1].items():
        largest = name if gradient >= layers.gradient[largest] else largest
        larges.append(largest)
    large = layers.loc[larges[::-1]].set_axis(layers.index)
    share, peak_share = (layers.gradient / large.gradient).fillna(0), layers.peak / large.peak
    has_fallen = (layers.peak > _FALL * layers.gradient) & (peak_share > _FALL * share)
    found = layers.assign(large=list(map(str, larges[::-1])), peak_share=peak_share, has_fallen=has_fallen)
    if _is_solved(survey):
        return found[:0]
    if not layers.gradient.any():
        is_at_fault = has_fallen & _has_loss_left(survey)
    else:  # layers at the end without any gradient are a head that is not trained
        is_at_fault = (share < 1 / _THROUGH_LAYERS) & (large.gradient > 0)
    if _gradual_rise(layers.gradient) > _THROUGH_LAYERS:
        # A gradient that is always 0 has underflowed only if the next layers' gradients are small too.
        is_before_small = (is_at_fault & (layers.peak > 0))[::-1].cummax()[::-1]
        return found[is_at_fault & is_before_small]
    found = found[is_at_fault & has_fallen]
    return found[:0] if len(found) and any(activations.dead(survey)) else found


def _is_solved(survey: Survey) -> bool:
    """True if the loss has fallen a millionfold, so that the model has no use for a gradient any more."""
    losses = survey.sound_steps.loss.abs()
    return bool(losses[survey.sound_steps.step >= survey.late_step].median() < losses.head(1).max() / 1e6)


def _has_loss_left(survey: Survey) -> bool:
    """A model that has brought its loss to 0, as it can a hinge loss, has no gradient either."""
    losses = survey.sound_steps.loss.abs()
    return bool(losses[survey.sound_steps.step >= survey.late_step].median() > losses.max() / _OVER_STEPS)


def _onset_of_vanishing(survey: Survey, layers: pd.DataFrame, found: pd.DataFrame) -> int:
    pairs = found.assign(small=found.index, share=1 / _THROUGH_LAYERS)
    if found.has_fallen.any() and _gradual_rise(layers.peak) <= _THROUGH_LAYERS:
        # Some of the layers may have been quiet from the start, and only those that fell show when it happened.
        pairs = pairs.assign(share=np.minimum(pairs.share, pairs.peak_share / _FALL))[found.has_fallen]
    return _onset_of_gap(survey, pairs[["small", "large", "share"]], "backward")


def _onset_of_gap(survey: Survey, pairs: pd.DataFrame, phase: str) -> int:
    """When layers came to differ as `pairs` says: in their outputs, or in the gradients of their parameters."""
    layers = pd.concat([pairs.small, pairs.large]).unique()
    if phase == "backward":
        owners = survey.parameters.parent[survey.parameters.parent.isin(layers)]
        parts = pd.DataFrame(dict(node=owners.index, layer=owners.to_numpy()))
    else:
        parts = pd.DataFrame(dict(node=layers, layer=layers))
    return survey.onset_of(survey.source.sql(_FAR_APART, dict(phase=phase), pairs=pairs, parts=parts))


def exploding(survey: Survey) -> list[Finding]:
    return list(_exploding_over_steps(survey)) or list(_exploding_through_layers(survey))


def _exploding_over_steps(survey: Survey) -> Iterator[Finding]:
    steps = survey.steps[survey.steps.gradient > 0]
    if steps.empty:
        return
    start = steps.gradient[steps.step == steps.step.iloc[0]].max()
    limit = float(max(_OVER_STEPS * start, _LARGE_RMS))
    for at in steps[steps.gradient > limit].head(1).to_dict("records"):
        query = """
            SELECT node FROM values JOIN nodes USING (node, rank)
            WHERE values.step = $step AND rank = $rank AND phase = 'backward' AND kind = 'parameter'
                AND isfinite(rms) AND rms > $limit
            GROUP BY node ORDER BY max(rms) DESC, node
        """
        names = [row.node for row in survey.rows(query, step=at["step"], rank=at["rank"], limit=limit)]
        yield Finding(
            "exploding_gradient",
            f"The gradient of {subject(names, 'parameter')} explodes in step {at['step']}.",
            f"Its rms is {at['gradient']:.2g}, while no parameter's was above {start:.2g} in step "
            f"{steps.step.iloc[0]}. The run's largest is {steps.gradient.max():.2g}."
            + f" Also: {listed(names[1:])}."
            * (len(names) > 1),
            "Lower the learning rate, or clip with torch.nn.utils.clip_grad_norm_. "
            'run.plot_heatmap(phase="backward") shows where it starts.',
            names[0],
            at["step"],
            at["rank"],
        )


def _exploding_through_layers(survey: Survey) -> Iterator[Finding]:
    for layers in _layers_of_models(survey):
        gradients = layers.gradient[layers.gradient > 0]
        if gradients.empty:
            continue
        top, large = str(gradients.idxmax()), gradients.max()
        outputs = survey.tensors.late_rms.reindex(gradients.index).loc[lambda rms: rms > 0]
        if large > 1 and _gradual_rise(gradients[::-1]) > _THROUGH_LAYERS:
            cause = f"against {gradients.iloc[-1]:.2g} in the last layer, {gradients.index[-1]}"
            limit = max(1, _THROUGH_LAYERS * gradients.iloc[-1])
            phase, pair = "backward", dict(small=gradients.index[-1], large=top, share=1 / _THROUGH_LAYERS)
        elif large > _LARGE_RMS and _gradual_rise(outputs) > _OVER_STEPS:
            cause = f"as the outputs grow from {outputs.iloc[0]:.2g} in {outputs.index[0]} to {outputs.max():.2g}"
            limit = _LARGE_RMS
            phase, pair = "forward", dict(small=outputs.index[0], large=outputs.idxmax(), share=1 / _OVER_STEPS)
        else:
            continue
        step, names = _onset_of_gap(survey, pd.DataFrame([pair]), phase), list(gradients.index[gradients > limit])
        yield Finding(
            "exploding_gradient",
            f"The gradient explodes through the layers, and is largest in {top}.",
            f"It begins in step {step}. From step {survey.late_step} on, its rms reaches {large:.2g} there, {cause}. "
            f"It is above {limit:.3g} in {len(names)} of {len(layers)} layers: {listed(names)}.",
            "See run.plot_gradient_flow(). Initialise the weights smaller, or add normalisation.",
            top,
            step,
        )


def _layers_of_models(survey: Survey) -> Iterator[pd.DataFrame]:
    """From input to output, with each layer's largest `gradient` late in the run, and its `peak` in all of it.

    A layer's gradient is its largest parameter's, as a key's bias has none to speak of.
    """
    for _, found in survey.parameters[survey.parameters.gradient_late_rms.notna()].groupby("model", sort=False):
        layers = found.groupby("parent").agg(
            gradient=("gradient_late_rms", "max"), peak=("gradient_rms", "max"), back=("gradient_position", "max")
        )
        yield layers.sort_values("back", ascending=False)


def _gradual_rise(sizes: "pd.Series[float]") -> float:
    """The factor by which the running maximum grows, without its largest jump.

    The maximum passes over quiet residual branches, and one jump is a layer that was initialised near zero.
    """
    jumps = np.diff(np.log(np.maximum.accumulate(sizes[sizes > 0].to_numpy(float))))
    return float(np.exp(min(jumps.sum() - jumps.max(initial=0), 700)))
