"""Activations that are dead or saturated, and values near the ends of float16."""

from collections.abc import Iterator

from analysis.findings.survey import Finding, Survey, listed, subject

_RECTIFIERS = ("relu", "relu6", "gelu", "silu", "hardswish", "mish")
_DEAD_SHARE = 0.995
_FLAT_SLOPE = 0.05
_FLOAT16_MAX = 65504
_FLOAT16_COARSE = 1e-6
"""Here float16 has four bits left."""


def dead(survey: Survey) -> Iterator[Finding]:
    nodes = survey.tensors[(survey.tensors.kind != "parameter") & survey.tensors.late_rms.notna()]
    is_off = nodes.op.isin(_RECTIFIERS) & ((nodes.late_zeros >= _DEAD_SHARE) | (nodes.late_max <= 0))
    # A functional relu is no node, but the layer before it shows the same.
    feeds_one = nodes.index.isin(survey.parameters.parent) & (nodes.late_max < 0) & (nodes.gradient_late_rms == 0)
    found = nodes[is_off | (feeds_one & ~is_off.shift(-1, fill_value=False))]
    if names := list(found.index):
        first = found.iloc[0]
        step = survey.onset(f'zero_count >= {_DEAD_SHARE} * numel OR "max" <= 0', names)
        state = f"{first.late_zeros:.1%} of its output is 0" if first.late_zeros > 0.5 else "no output is above 0"
        yield Finding(
            "dead_activation",
            f"{subject(names, 'node')} {'are' if names[1:] else 'is'} dead, so almost no gradient passes.",
            f"It begins in step {step}. At the end of the run, {state}."
            + f" Also: {listed(names[1:])}." * (len(names) > 1),
            "Lower the learning rate, check the bias of the layer before it, or use a leaky activation. "
            'run.plot_heatmap(statistic="zero_count") shows how it died.',
            names[0],
            step,
        )


def saturated(survey: Survey) -> Iterator[Finding]:
    nodes = survey.tensors
    # A model's last sigmoid saturates when the model is sure, so only those count that come before one of its layers.
    owners = survey.parameters.assign(called_at=survey.parameters.parent.map(nodes.position))
    is_hidden = nodes.position < -1
    for model, last in owners[owners.parent != owners.model].groupby("model").called_at.max().items():
        is_hidden |= nodes.index.str.startswith((f"{model}.", f"{model}/")) & (nodes.position < last)
    # Both slopes follow from the output's moments: 1 - y² for tanh, and y(1 - y) for a sigmoid, whose steepest is 1/4.
    slopes = (1 - nodes.late_square).where(nodes.op == "tanh", 4 * (nodes.late_mean - nodes.late_square))
    flat = slopes[nodes.op.isin(["tanh", "sigmoid"]) & is_hidden & (slopes < _FLAT_SLOPE)]
    if names := list(flat.index):
        step = survey.onset(f"if(op = 'tanh', 1 - rms * rms, 4 * (mean - rms * rms)) < {_FLAT_SLOPE}", names)
        yield Finding(
            "saturated_activation",
            f"{subject(names, 'node')} {'are' if names[1:] else 'is'} saturated, so little gradient passes.",
            f"It begins in step {step}. From step {survey.late_step} on, its mean slope is "
            f"{max(flat.iloc[0], 0):.1%} of its steepest." + f" Also: {listed(names[1:])}." * (len(names) > 1),
            "Normalise its input, or initialise the layer before it smaller.",
            names[0],
            step,
        )


def near_float16_limit(survey: Survey) -> Iterator[Finding]:
    halves = survey.rows("SELECT DISTINCT node, phase FROM shapes WHERE dtype = 'float16'")
    if not halves:
        return
    # A mask has huge negative values beside small ones. A scaler keeps gradients near the limit on purpose.
    query = f"""
        WITH large AS (
            SELECT *, if(abs("max") > -"min" / 8, greatest("max", -"min"), "max") AS peak FROM values
            WHERE isfinite(rms) AND peak > {_FLOAT16_MAX / 4}
        )
        SELECT node, phase, min((large.step, large.position)) AS first, min(large.step) AS step,
            arg_min(rank, large.step) AS rank, max(peak) AS peak
        FROM large ASOF JOIN shapes USING (rank, node, phase, output, step) LEFT JOIN steps USING (step, rank)
        WHERE dtype = 'float16' AND (phase = 'forward' OR loss_scale IS NULL) GROUP BY node, phase ORDER BY first
    """
    if found := survey.rows(query):
        first, names = found[0], list(dict.fromkeys(row.node for row in found))
        yield Finding(
            "float16_limit",
            f"The {'gradient' if first.phase == 'backward' else 'value'} of {subject(names, 'node')} comes near the "
            "largest float16.",
            f"It passes a quarter of {_FLOAT16_MAX:,} in step {first.step}, and reaches {first.peak:,.0f}."
            + f" Also: {listed(names[1:])}." * (len(names) > 1),
            "Use bfloat16, or compute this node in float32.",
            first.node,
            first.step,
            first.rank,
        )
    nodes = survey.tensors[survey.tensors.index.isin([row.node for row in halves if row.phase == "backward"])]
    sizes = nodes.gradient_late_rms[nodes.kind == "module"]
    small = sizes[sizes < _FLOAT16_COARSE][::-1]
    # Gradients that are exactly 0 have underflowed if others are about to. By themselves they have other causes.
    if small.any() and not survey.rows("SELECT 1 FROM steps WHERE loss_scale IS NOT NULL LIMIT 1"):
        names = list(small.index)
        step = survey.onset(f"rms < {_FLOAT16_COARSE}", small[small > 0].index, "backward")
        yield Finding(
            "float16_limit",
            f"The gradient of {subject(names, 'node')} comes near the smallest float16.",
            f"It begins in step {step}. From step {survey.late_step} on, its rms is at most {small.max():.2g}, float16 "
            "ends at 6e-08, and the loss is not scaled." + f" Also: {listed(names[1:])}." * (len(names) > 1),
            "Use torch.amp.GradScaler, or bfloat16.",
            names[0],
            step,
        )
