"""What the page says about a run: its summary, what it lacks, its alarms and findings, and its tree of nodes."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from analysis.overview import Overview
from analysis.report import series
from analysis.selection import nearest_node
from analysis.source import Source

if TYPE_CHECKING:
    from analysis.run import Run

Row = dict[str, Any]

_STEPS = """
    SELECT count(DISTINCT step) AS steps, median(duration_ns) AS median_ns, max(level) AS level,
        (max(start_ns + duration_ns) - min(start_ns))::DOUBLE AS elapsed_ns,
        arg_min(loss, step) AS first_loss, arg_max(loss, step) AS last_loss, count(loss) AS losses,
        coalesce(max(step), -1) AS last_step,
        coalesce(sum(dropped_rows), 0)::BIGINT AS dropped_rows
    FROM steps
"""
# A row holds until the next one. The latest shape would often be that of a short last batch of validation.
_SHAPES = """
    WITH held AS (
        SELECT *, lead(step, 1, (SELECT max(step) + 1 FROM steps))
            OVER (PARTITION BY rank, node, output ORDER BY step) - step AS length
        FROM shapes WHERE phase = 'forward' AND shape IS NOT NULL
    )
    SELECT node, output, dtype, shape, device, count(DISTINCT shape) OVER tensor AS forms
    FROM held GROUP BY node, output, dtype, shape, device WINDOW tensor AS (PARTITION BY node, output)
    QUALIFY row_number() OVER (tensor ORDER BY sum(length) DESC, min(step)) = 1 ORDER BY output
"""
_FAULTS = f'SELECT node, min(step) AS step FROM "values" WHERE {series.FAULTS} > 0 GROUP BY node'


class Remark(NamedTuple):
    what: str
    advice: str
    is_grave: bool = False


def remarks(run: "Run") -> list[Remark]:
    """Why the page has less than a reader might expect."""
    info, found = run.info, []
    nodes, values, timings, steps = (
        not run.sql(f'SELECT 1 FROM "{table}" LIMIT 1').empty for table in ("nodes", "values", "timings", "steps")
    )
    if info.state == "crashed" and info.outcome == "completed":
        found.append(
            Remark("The run has completed, but its last rows are not here.", "`collector deliver` sends them.")
        )
    elif info.state == "crashed":
        how = f"crashed ({info.reason})" if info.reason else "stopped sending data and did not end"
        found.append(Remark(f"The run {how}.", "The report has what was stored until then.", is_grave=True))
    if info.state == "live" and not (nodes or steps):
        return [Remark("The run has no steps yet.", "Its first rows come within seconds of the first step's end.")]
    if not (nodes or values or timings):
        advice = "tracer.set_trace_level(1000) records their statistics, and tracer.set_node_timing(True) their times."
        return [*found, Remark("The run has no nodes.", advice)]
    if not values:
        found.append(
            Remark("The run has no statistics.", "--level 1000, or tracer.set_trace_level(1000), records them.")
        )
    if not timings:
        found.append(Remark("The run has no node times.", "--timing, or tracer.set_node_timing(True), records them."))
    return found


def summary(run: "Run") -> Row:
    return run.sql(_STEPS).to_dict("records")[0]  # type: ignore[return-value]


def alarms(overview: Overview) -> list[Row]:
    """A row for each cause, whichever ranks had it. The first cause is first."""
    causes: dict[object, Row] = {}
    for row in records(overview.alarms):
        cause = causes.setdefault(
            tuple(row[name] for name in ("kind", "phase", "node", "file", "line")), dict(row, ranks=[])
        )
        cause.update(count=max(cause["count"] or 1, row["count"] or 1), ranks=sorted({*cause["ranks"], row["rank"]}))
    return list(causes.values())


def tree(run: "Run", alarms: list[Row], findings: list[Row], overview: Overview | None = None) -> list[Row]:
    """A row for each node, in execution order. Gives each alarm and finding the `owner` that shows it in the tree."""
    overview, masks = overview or Overview(Source(run.dir, run.id)), series.masks(run)
    columns = ["node", "parent", "kind", "op", "file", "line"]
    nodes = {row["node"]: row for row in records(run.nodes().drop_duplicates("node")[columns])}
    inside = f"{run.info.cwd}/"
    for name, node in nodes.items():
        node["file"] = node["file"] and node["file"].removeprefix(inside)
        node["parent"] = nearest_node(node["parent"], nodes) if node["parent"] != name else None
    for number, (kind, all_times) in enumerate(overview.timings.items()):
        times = all_times.drop(columns=["forward_self_ns", "backward_self_ns"])
        for row in records(times.round(dict.fromkeys(times.columns[1:], 0) | dict(share=5))):
            node = nodes.get(row["node"], {})
            if number:  # the tree has the times of the first kind, which is training if the run has any
                node.setdefault("other_times", {})[kind] = row["total_ns"]
            else:
                node.update(row, timed_in=kind if len(overview.kinds) > 1 else None)
    for row in records(overview.costs.drop(columns="step")):
        nodes.get(row["node"], {}).update(row)
    for row in records(run.sql(_SHAPES)):
        nodes.get(row.pop("node"), {}).setdefault("outputs", []).append(row)
    for name in masks:
        nodes.get(name, {})["is_mask"] = True
    for row in records(run.out_of_range("float16")) if Source(run.dir, run.id).files("histograms") else ():
        shares = f"{row['underflow']:.2%} would round to 0, and {row['overflow']:.2%} overflow"
        if row["output"] == 0:
            nodes.get(row["node"], {}).setdefault("in_float16", []).append(f"{row['phase']}: {shares}")
    for row in records(run.sql(_FAULTS, dict(masks=masks))):
        nodes.get(row["node"], {})["first_fault"] = row["step"]
    for topic, rows in dict(alarms=alarms, findings=findings).items():
        for row in rows:
            row["owner"] = nearest_node(row["node"], nodes)
            mark = dict(kind=row["kind"], step=row["step"], text=(row["message"] or "").partition("\n")[0])
            nodes.get(row["owner"], {}).setdefault(topic, []).append(mark)
    return list(nodes.values())


def records(frame: pd.DataFrame) -> list[Row]:
    """With plain types, and None for what is missing."""
    return list(json.loads(frame.to_json(orient="records")))
