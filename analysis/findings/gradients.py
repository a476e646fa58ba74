"""Gradients that vanish or explode, through the layers or over the steps."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from analysis.findings.survey import Finding, Survey

_THROUGH_LAYERS = 1e4
_OVER_STEPS = 1e3
_LARGE_RMS = 100


def vanishing(survey: Survey) -> Iterator[Finding]:
    for layers in _layers_of_models(survey):
        if _gradual_rise(layers.gradient) > _THROUGH_LAYERS:
            first, top = layers.index[0], layers.gradient.idxmax()
            small, large = layers.gradient.iloc[0], layers.gradient.max()
            yield Finding(
                "vanishing_gradient",
                f"The gradient vanishes on its way back to {first}.",
                f"From step {survey.late_step} on, its rms is at most {small:.2g} there, against {large:.2g} in {top}. "
                f"{(layers.gradient < large / _THROUGH_LAYERS).sum()} of {len(layers)} layers get less than "
                f"1/{_THROUGH_LAYERS:,.0f} of that.",
                "See run.plot_gradient_flow(). Add residual connections or normalisation, or initialise with the gain "
                "that the activation needs.",
                first,
                survey.late_step,
            )


def exploding(survey: Survey) -> list[Finding]:
    return list(_exploding_over_steps(survey)) or list(_exploding_through_layers(survey))


def _exploding_over_steps(survey: Survey) -> Iterator[Finding]:
    steps = survey.steps[survey.steps.gradient > 0]
    if steps.empty:
        return
    start = steps.gradient[steps.step == steps.step.iloc[0]].max()
    for at in steps[steps.gradient > max(_OVER_STEPS * start, _LARGE_RMS)].head(1).to_dict("records"):
        query = """
            SELECT arg_max(node, rms) AS node FROM values JOIN nodes USING (node, rank)
            WHERE values.step = $step AND rank = $rank AND phase = 'backward' AND kind = 'parameter' AND isfinite(rms)
        """
        node = survey.rows(query, step=at["step"], rank=at["rank"])[0].node
        yield Finding(
            "exploding_gradient",
            f"The gradient of {node} explodes in step {at['step']}.",
            f"Its rms is {at['gradient']:.2g}, while no parameter's was above {start:.2g} in step "
            f"{steps.step.iloc[0]}. The run's largest is {steps.gradient.max():.2g}.",
            "Lower the learning rate, or clip with torch.nn.utils.clip_grad_norm_. "
            'run.plot_heatmap(phase="backward") shows where it starts.',
            node,
            at["step"],
            at["rank"],
        )


def _exploding_through_layers(survey: Survey) -> Iterator[Finding]:
    for layers in _layers_of_models(survey):
        top, large = str(layers.gradient.idxmax()), layers.gradient.max()
        outputs = survey.tensors.late_rms.reindex(layers.index).loc[lambda rms: rms > 0]
        if large > 1 and _gradual_rise(layers.gradient[::-1]) > _THROUGH_LAYERS:
            cause = f"against {layers.gradient.iloc[-1]:.2g} in the last layer, {layers.index[-1]}"
        elif large > _LARGE_RMS and _gradual_rise(outputs) > _OVER_STEPS:
            cause = f"as the outputs grow from {outputs.iloc[0]:.2g} in {outputs.index[0]} to {outputs.max():.2g}"
        else:
            continue
        yield Finding(
            "exploding_gradient",
            f"The gradient explodes through the layers, and is largest in {top}.",
            f"From step {survey.late_step} on, its rms reaches {large:.2g} there, {cause}.",
            "See run.plot_gradient_flow(). Initialise the weights smaller, or add normalisation.",
            top,
            survey.late_step,
        )


def _layers_of_models(survey: Survey) -> Iterator[pd.DataFrame]:
    """From input to output. A layer's gradient is its largest parameter's, as a key's bias has none to speak of."""
    for _, found in survey.parameters[survey.parameters.gradient_late_rms > 0].groupby("model", sort=False):
        layers = found.groupby("parent").agg(gradient=("gradient_late_rms", "max"), back=("gradient_position", "max"))
        yield layers.sort_values("back", ascending=False)


def _gradual_rise(sizes: "pd.Series[float]") -> float:
    """The factor by which the running maximum grows, without its largest jump.

    The maximum passes over quiet residual branches, and one jump is a layer that was initialised near zero.
    """
    jumps = np.diff(np.log(np.maximum.accumulate(sizes.to_numpy(float))))
    return float(np.exp(min(jumps.sum() - jumps.max(initial=0), 700)))
