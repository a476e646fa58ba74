"""Where the memory goes, and how many FLOPs each node does in a second."""

from typing import Any

import pandas as pd

from analysis.source import Source
from analysis.training import NUMBERED_STEPS

# A step has the costs that were last stored, unless its `flops` is null. The first steps fill caches.
_RATES = f"""
    WITH stored AS (SELECT DISTINCT step, rank FROM costs), counted AS (
        SELECT steps.step, steps.rank, stored.step AS costs_step FROM steps
        ASOF JOIN stored ON steps.rank = stored.rank AND steps.step >= stored.step
        WHERE flops IS NOT NULL AND (steps.step, steps.rank) IN (
            SELECT (step, rank) FROM {NUMBERED_STEPS} WHERE kind = $kind
        )
    ), by_step AS (
        SELECT timings.node, sum(costs.flops) / nullif(sum(self_ns), 0) * 1e9 AS rate
        FROM timings JOIN counted USING (step, rank)
        JOIN costs ON (costs.step, costs.rank, costs.node, costs.phase)
            = (costs_step, counted.rank, timings.node, timings.phase)
        GROUP BY timings.node, timings.step, timings.rank
    )
    SELECT node, median(rate) AS flops_per_s FROM by_step GROUP BY node HAVING flops_per_s > 0
"""
_LARGEST_STEP = """
    WITH largest AS (
        SELECT step, rank FROM costs GROUP BY ALL ORDER BY sum(saved_bytes) DESC, sum(flops) DESC, step, rank LIMIT 1
    )
    SELECT node, any_value(step) AS step,
        sum(COLUMNS(['saved_bytes', 'total_saved_bytes', 'flops', 'total_flops']))::BIGINT
    FROM costs JOIN largest USING (step, rank) GROUP BY node ORDER BY sum(saved_bytes) DESC, sum(flops) DESC, node
"""
_TOTALS = """
    SELECT max(value) FILTER (name = 'bytes/parameters') AS parameter_bytes,
        max(value) FILTER (name = 'bytes/gradients') AS gradient_bytes,
        max(value) FILTER (name = 'bytes/optimizer_state') AS optimizer_state_bytes
    FROM scalars
"""
_STEP_RATE = """
    SELECT median(flops::DOUBLE) AS step_flops, median(flops::DOUBLE / duration_ns * 1e9) AS flops_per_s FROM (
        FROM steps WHERE flops IS NOT NULL AND duration_ns > 0
        QUALIFY train_step IS NOT NULL OR count(train_step) OVER () = 0
    )
"""


def by_node(source: Source) -> pd.DataFrame:
    """The costs of the step that keeps most for its backward pass, both phases together. The largest node is first."""
    return source.sql(_LARGEST_STEP)


def rates(source: Source, kind: str) -> pd.DataFrame:
    """Each node's own FLOPs over its own time, as the median over the steps of one kind."""
    return source.sql(_RATES, dict(kind=kind))


def totals(source: Source, nodes: pd.DataFrame) -> dict[str, Any] | None:
    """Of one rank, given the result of `by_node`; None if the run has no costs. What is not known is left out."""
    if nodes.empty:
        return None
    found = pd.concat([source.sql(_TOTALS), source.sql(_STEP_RATE)], axis=1).iloc[0].dropna()
    return {str(name): float(value) for name, value in found.items()} | dict(saved_bytes=int(nodes.saved_bytes.sum()))
