"""Layers whose updates are far smaller or larger than they should be."""

from collections.abc import Iterator

import pandas as pd

from analysis.findings import activations, gradients
from analysis.findings.survey import Finding, Survey, listed, subject

_LEAST_UPDATES = 10
_TOO_SLOW = 3e-6
"""A million updates of this size would hardly change a weight."""
_TOO_FAST = 0.03
_FAR_SLOWER, _FAR_FASTER = 300, 30
_HARDLY_ANY = 0.01

# Only matrices count: a bias or a norm's gain has a size of its own kind, and an embedding moves only some rows. A
# weight that starts at 0, as an adapter's does, is taken to have the size of a usual initial weight. A layer's `peak`
# is that of the run's quickest stretch, so a rate that has decayed is no fault.
_RATIOS = """
    WITH matrices AS (
        SELECT DISTINCT own.node FROM nodes AS own JOIN shapes USING (node)
        LEFT JOIN nodes AS owner ON owner.node = own.parent
        WHERE own.kind = 'parameter' AND len([size FOR size IN shape IF size > 1]) > 1
            AND NOT contains(lower(coalesce(owner.op, '')), 'embedding')
    ), ratios AS (
        SELECT node, step, update_rms, update_rms / greatest(rms, 0.01) AS share FROM updates
        WHERE isfinite(update_rms) AND isfinite(rms) AND node IN (FROM matrices)
            AND rank = (SELECT min(rank) FROM updates)
    )
    SELECT node, count(*) AS count, quantile_cont(share, 0.9) AS peak, median(share) FILTER (step >= $late) AS late
    FROM ratios GROUP BY node HAVING peak > 0
"""
_IS_WARMING_UP = """
    SELECT name FROM scalars WHERE regexp_matches(name, '^lr($|[/@])') GROUP BY name, rank
    HAVING arg_max(value, step) = max(value) AND max(value) > 2 * min(value) LIMIT 1
"""


def far_from_the_rest(survey: Survey) -> Iterator[Finding]:
    layers = survey.source.sql(_RATIOS, dict(late=survey.late_step)).set_index("node")
    layers = layers[layers["count"] >= _LEAST_UPDATES]
    if layers.empty:
        return
    fast = layers[(layers.late > _TOO_FAST) & (layers.late > _FAR_FASTER * layers.late.quantile(0.5, "lower"))]
    if len(fast):
        advice = "Lower the learning rate of their parameter group, or clip their gradients."
        yield _finding("fast_layer", "too fast", fast.sort_values("late", ascending=False), layers, "late", advice)
    usual = layers.peak.quantile(0.5, "higher")
    is_slow = layers.peak < usual / _FAR_SLOWER
    if not survey.rows(_IS_WARMING_UP):
        is_slow |= layers.peak < _TOO_SLOW
    # A weight that gets hardly any gradient, as behind a gate that starts near 0, is for `gradients` to judge.
    gradient = survey.tensors.gradient_rms.reindex(layers.index)
    is_slow &= ~(gradient < gradient.max() * _HARDLY_ANY)
    if is_slow.any() and not any(gradients.vanishing(survey)) and not any(activations.dead(survey)):
        advice = "Check the learning rate of their parameter group in run.scalars(), and the size of their gradients."
        slow = layers[is_slow].sort_values("peak", ascending=False)
        yield _finding("slow_layer", "too slowly", slow, layers, "peak", advice)


def _finding(kind: str, how: str, odd: pd.DataFrame, layers: pd.DataFrame, column: str, advice: str) -> Finding:
    names, others = list(odd.index), layers[column].drop(odd.index).dropna()
    beside = f"the other layers by {others.median():.2g}" if len(others) else "about 0.001 is usual"
    return Finding(
        kind,
        f"{subject(names, 'weight')} {'learn' if names[1:] else 'learns'} {how}.",
        f"An update changes {names[0]} by {odd[column].iloc[0]:.2g} of its size, and {beside}."
        + f" Also: {listed(names[1:])}." * (len(names) > 1),
        f"{advice} See run.plot_updates().",
        names[0],
    )
