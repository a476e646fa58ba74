"""Where the time went, node by node."""

import pandas as pd

from analysis.selection import Filters, select
from analysis.source import Source

_SUM = "sum({0})::DOUBLE"
_WARM_SUM = "if(count(*) < 3, sum({0}), (sum({0}) - arg_min({0}, step)) / (count(*) - 1) * count(*))::DOUBLE"

# The time between the passes also has the tracer's work in the forward pass, so the two gaps give up its time in equal
# shares. A step's duration ends with the wait for the next batch. A program without backward times has no row.
_STEP_PARTS = """
    WITH passes AS (
        SELECT step, rank, sum(self_ns) FILTER (phase = 'forward') AS forward_ns,
            sum(self_ns) FILTER (phase = 'backward') AS backward_ns,
            min(start_ns) FILTER (phase = 'backward') - min(start_ns) FILTER (phase = 'forward') AS until_backward_ns
        FROM timings GROUP BY ALL
    ), means AS (
        SELECT avg(COLUMNS('_ns$')) FROM (
            SELECT step, rank, train_step, duration_ns, coalesce(overhead_ns::BIGINT, 0) AS tracing_ns,
                lead(wait_ns) OVER (PARTITION BY rank ORDER BY step) AS data_ns
            FROM steps
        ) JOIN passes USING (step, rank)
        WHERE train_step > 0 AND data_ns IS NOT NULL AND until_backward_ns IS NOT NULL HAVING count(*) > 0
    ), gaps AS (
        SELECT *, greatest(duration_ns - data_ns - forward_ns - backward_ns, 1) AS gaps_ns,
            least(greatest(until_backward_ns - forward_ns, 0) / gaps_ns, 1) AS share_before,
            greatest(gaps_ns - tracing_ns, 0) AS own_ns
        FROM means
    )
    SELECT data_ns, forward_ns, own_ns * share_before AS between_passes_ns, backward_ns,
        own_ns * (1 - share_before) AS after_backward_ns, gaps_ns - own_ns AS tracing_ns
    FROM gaps
"""


def timing_summary(source: Source, filters: Filters, without_warm_up: bool = False) -> pd.DataFrame:
    """`without_warm_up` leaves each node's first call on each rank out of its means, if it has enough others."""
    where, parameters = select(source, "timings", filters).for_sql()
    total, own = ((_WARM_SUM if without_warm_up else _SUM).format(column) for column in ("total_ns", "self_ns"))
    query = f"""
        WITH ranks AS (
            SELECT node, phase, count(*) AS n, {total} AS total, {own} AS own
            FROM timings WHERE {where} GROUP BY node, phase, rank
        ), phases AS (
            SELECT node, phase = 'forward' AS is_forward, sum(n)::BIGINT AS n, sum(total) AS total, sum(own) AS own
            FROM ranks GROUP BY node, phase
        )
        SELECT
            node,
            max(n) AS calls,
            sum(own) / max(n) AS self_ns,
            sum(total) / max(n) AS total_ns,
            max(total / n) FILTER (is_forward) AS forward_ns,
            max(total / n) FILTER (NOT is_forward) AS backward_ns,
            max(own / n) FILTER (is_forward) AS forward_self_ns,
            max(own / n) FILTER (NOT is_forward) AS backward_self_ns,
            sum(own) / sum(sum(own)) OVER () AS share
        FROM phases GROUP BY node ORDER BY sum(own) DESC, node
    """
    return source.sql(query, parameters)


def step_parts(source: Source) -> dict[str, float]:
    """The mean time of each part of a timed training step, without the first. Empty if there is no such step."""
    rows = source.sql(_STEP_PARTS)
    return {} if rows.empty else {str(name): float(time_ns) for name, time_ns in rows.iloc[0].items()}
