"""Where the time went, node by node."""

import pandas as pd

from analysis.selection import Filters, select
from analysis.source import Source


def timing_summary(source: Source, filters: Filters) -> pd.DataFrame:
    where, parameters = select(source, "timings", filters).for_sql()
    query = f"""
        WITH phases AS (
            SELECT node, phase = 'forward' AS is_forward, count(*) AS n,
                sum(total_ns)::DOUBLE AS total, sum(self_ns)::DOUBLE AS own
            FROM timings WHERE {where} GROUP BY node, phase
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
