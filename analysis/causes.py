"""A run's alarms and notes with their ranks, and with the first cause first."""

import pandas as pd

from analysis.source import Source

# A NaN that a rank has only found came to it from another, as through an all-reduce. When one rank raises, the others
# raise later, in a collective. The clocks of hosts differ, so time decides last.
_ALARMS = """
    WITH counts AS (SELECT rank, alarm_id, max(count) AS most FROM alarms GROUP BY ALL)
    SELECT alarms.* REPLACE (most AS count) FROM alarms JOIN counts USING (rank, alarm_id)
    QUALIFY row_number() OVER (PARTITION BY rank, alarm_id ORDER BY alarms.count, step) = 1
    ORDER BY step, regexp_matches(coalesce(message, ''), '^(NaN|Inf) found in the (backward|update|gradients)'),
        rank != $first, time_ns, rank, position
"""
_NOTES = """
    SELECT first(COLUMNS(['step', 'rank', 'time_ns', 'message']) ORDER BY step, time_ns), topic,
        list(DISTINCT rank ORDER BY rank) AS ranks
    FROM notes GROUP BY topic ORDER BY min(step), min(time_ns)
"""


def alarms(source: Source, first_rank: int | None) -> pd.DataFrame:
    """Each rank's first row for each alarm, with the highest count."""
    return source.sql(_ALARMS, dict(first=-1 if first_rank is None else first_rank))


def notes(source: Source) -> pd.DataFrame:
    """The first note on each topic, with the `ranks` that have one."""
    return source.sql(_NOTES)
