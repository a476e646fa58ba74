"""Slow steps, waiting, straggling ranks and growing memory. The floors keep a busy machine's stalls out."""

from collections.abc import Iterator

import numpy as np

from analysis.findings.survey import Finding, Survey
from analysis.units import duration, size

_STALL_NS = 250e6
_LAG_NS = 10e6
_WAIT_NS = 2e6
_GROWTH_BYTES = 128e6
_MIN_STEPS = 10

_SETTLED = "SELECT * FROM steps WHERE coalesce(train_step, step) >= 2"
"""The first steps allocate, compile and fill caches."""

# Training and validation steps are each compared with their own kind.
_SLOW_NODES = f"""
    WITH settled AS (
        SELECT step, rank, duration_ns, train_step IS NULL AS kind,
            median(duration_ns) OVER (PARTITION BY rank, kind) AS usual_step_ns
        FROM ({_SETTLED}) QUALIFY count(*) OVER (PARTITION BY rank, kind) >= 5
    ), slow AS (
        FROM settled WHERE duration_ns > greatest(3 * usual_step_ns, usual_step_ns + {_STALL_NS})
        ORDER BY duration_ns DESC LIMIT 1000
    ), times AS (
        SELECT * FROM timings JOIN settled USING (step, rank) WHERE EXISTS (FROM slow)
    ), stalls AS (
        SELECT * FROM timings JOIN slow USING (step, rank) WHERE self_ns > {_STALL_NS}
    ), usual AS (
        SELECT node, phase, rank, kind, median(self_ns) AS usual_ns, min(step) AS first_step FROM times
        WHERE node IN (SELECT node FROM stalls) GROUP BY ALL
    )
    SELECT node, count(DISTINCT step) AS times, max(self_ns) AS self_ns,
        arg_max(COLUMNS(['step', 'rank', 'phase', 'usual_ns', 'usual_step_ns', 'duration_ns']), self_ns)
    FROM stalls JOIN usual USING (node, phase, rank, kind)
    WHERE step > first_step AND self_ns - usual_ns > greatest({_STALL_NS}, 2 * usual_step_ns)
    GROUP BY node ORDER BY self_ns DESC LIMIT 3
"""
# Without the longest twentieth of the waits, which are the ends of epochs and the checkpoints. The calls of
# a closure that L-BFGS repeats have no wait, and do not count towards that twentieth.
_WAITS = f"""
    WITH usual AS (
        SELECT rank, wait_ns, before_ns AS duration_ns
        FROM (SELECT *, lag(duration_ns) OVER (PARTITION BY rank ORDER BY step) AS before_ns FROM steps)
        WHERE wait_ns IS NOT NULL AND train_step >= 2
        QUALIFY row_number() OVER (PARTITION BY rank ORDER BY wait_ns DESC)
            > 1 + count(*) FILTER (wait_ns > 0) OVER (PARTITION BY rank) / 20
    )
    SELECT rank, avg(wait_ns) AS wait_ns, avg(duration_ns) AS duration_ns FROM usual
    GROUP BY rank HAVING count(*) >= {_MIN_STEPS - 3} ORDER BY wait_ns DESC LIMIT 1
"""
# Ranks that wait for each other have steps of one length, so we compare the time in nodes and before them.
_BUSY = f"""
    WITH in_nodes AS (SELECT step, rank, sum(self_ns) AS nodes_ns FROM timings GROUP BY ALL)
    SELECT rank, quantile_cont(coalesce(nodes_ns, 0) + coalesce(wait_ns, 0), [0.25, 0.5, 0.75]) AS busy_ns,
        coalesce(median(wait_ns), 0) AS wait_ns
    FROM ({_SETTLED}) LEFT JOIN in_nodes USING (step, rank)
    WHERE train_step IS NOT NULL AND (nodes_ns IS NOT NULL OR NOT EXISTS (FROM in_nodes))
    GROUP BY rank HAVING count(*) >= {_MIN_STEPS - 3} ORDER BY busy_ns[2] DESC
"""
_SLOWER_NODE = """
    SELECT node, sum(own_ns - others_ns) AS extra_ns FROM (
        SELECT node, avg(self_ns) FILTER (rank = $rank) AS own_ns, avg(self_ns) FILTER (rank != $rank) AS others_ns
        FROM timings WHERE step >= 2 GROUP BY node, phase
    ) GROUP BY node ORDER BY extra_ns DESC LIMIT 1
"""
# The least in each quarter, after the first fifth of the steps: a leak lifts that, and a peak or a cache does not.
_MEMORY = """
    WITH samples AS (
        SELECT rank, step, {column} AS used, time_ns FROM system WHERE used IS NOT NULL
        QUALIFY step > greatest(max(step) OVER (PARTITION BY rank) / 5, 2)
            AND step < max(step) OVER (PARTITION BY rank)  -- a program frees its memory as it ends
    ), quarters AS (
        SELECT rank, quarter, min(used) AS used, min(step) AS step
        FROM (SELECT *, ntile(4) OVER (PARTITION BY rank ORDER BY time_ns) AS quarter FROM samples) GROUP BY ALL
    )
    SELECT rank, list(used ORDER BY quarter) AS used, min(step) AS first_step, max(step) AS last_step
    FROM quarters GROUP BY rank HAVING count(*) = 4 ORDER BY max(quarters.used) - min(quarters.used) DESC
"""


def slow_steps(survey: Survey) -> Iterator[Finding]:
    for slow in survey.rows(_SLOW_NODES):
        yield Finding(
            "slow_step",
            f"{slow.node} made step {slow.step} slow{f', and {slow.times - 1:,} more' * (slow.times > 1)}.",
            f"Its {slow.phase} pass took {duration(slow.self_ns)}, not the usual {duration(slow.usual_ns)}, and the "
            f"step {duration(slow.duration_ns)}, not {duration(slow.usual_step_ns)}.",
            f"See run.plot_flame(step={slow.step}, rank={slow.rank}). Look for a new shape, I/O or a garbage "
            "collection in this node.",
            slow.node,
            slow.step,
            slow.rank,
        )


def waiting_for_data(survey: Survey) -> Iterator[Finding]:
    for rank in survey.rows(_WAITS):
        if rank.wait_ns > max(_WAIT_NS, rank.duration_ns / 3):
            whose = f"rank {rank.rank}'s" if survey.steps["rank"].nunique() > 1 else "the"
            yield Finding(
                "waiting_for_data",
                f"{min(rank.wait_ns / rank.duration_ns, 1):.0%} of {whose} time is between steps, where data are "
                "loaded.",
                f"From the end of one update to the next call of a model takes {duration(rank.wait_ns)}, in a step of "
                f"{duration(rank.duration_ns)}.",
                "Give the DataLoader more workers, or prepare the data once. Logging in that part of the loop counts "
                "too.",
                rank=rank.rank,
            )


def straggler(survey: Survey) -> Iterator[Finding]:
    if survey.steps["rank"].nunique() < 2 or len(ranks := survey.rows(_BUSY)) < 2:
        return
    slowest, *others = ranks
    _, usual_ns, high_ns = np.median([rank.busy_ns for rank in others], axis=0)
    if slowest.busy_ns[0] < 1.5 * high_ns + _LAG_NS:
        return
    evidence = f"It is busy for {duration(slowest.busy_ns[1])} in each step, and the others for {duration(usual_ns)}."
    node, half_ns = None, (slowest.busy_ns[1] - usual_ns) / 2
    if (extra_ns := slowest.wait_ns - np.median([rank.wait_ns for rank in others])) > half_ns:
        evidence += f" {duration(extra_ns)} of the difference is between steps, where data are loaded."
    else:
        for slower in survey.rows(_SLOWER_NODE, rank=slowest.rank):
            if slower.extra_ns > half_ns:
                node = slower.node
                evidence += f" {duration(slower.extra_ns)} of the difference is in {node}."
    yield Finding(
        "straggler",
        f"Rank {slowest.rank} is slower than the others.",
        evidence,
        "See run.plot_ranks(). Check this rank's share of the data, and what else runs on its host.",
        node,
        rank=slowest.rank,
    )


def growing_memory(survey: Survey) -> Iterator[Finding]:
    for column, name in (("rss_bytes", "Memory"), ("device_memory_bytes", "Device memory")):
        for rank in survey.rows(_MEMORY.format(column=column)):
            first, growth, steps = rank.used[0], rank.used[-1] - rank.used[0], rank.last_step - rank.first_step
            is_steady = np.diff(rank.used).min() > growth / 8
            if is_steady and growth > max(_GROWTH_BYTES, first / 10) and steps >= _MIN_STEPS:
                yield Finding(
                    "growing_memory",
                    f"{name} grows by {size(growth / steps)} in each step.",
                    f"It rose steadily from {size(first)} in step {rank.first_step} to {size(first + growth)} in step "
                    f"{rank.last_step}.",
                    "See run.plot_system(). Look for a list or a sum that keeps tensors, like losses without .item().",
                    step=rank.first_step,
                    rank=rank.rank,
                )
                break
