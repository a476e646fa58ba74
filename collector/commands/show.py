import dataclasses
import math
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.commands.terminal import DirOption, JsonOption, RunArgument, print_json, print_table, records, say

if TYPE_CHECKING:
    import pandas as pd

    from analysis import Run

_STEPS = """
    SELECT count(DISTINCT step) AS count, median(duration_ns) AS median_ns,
        arg_min(loss, step) AS first_loss, arg_max(loss, step) AS last_loss,
        count(DISTINCT step) FILTER (level > 0) AS recorded,
        coalesce(sum(dropped_rows), 0)::BIGINT AS dropped_rows,
        coalesce(sum(skipped_tensors), 0)::BIGINT AS skipped_tensors
    FROM steps
"""
# Apart from the steps that open the run, name the nodes and compile: each rank's first, and its first that trains.
_OVERHEAD = """
    SELECT sum(overhead_ns) FILTER (NOT is_first) / sum(duration_ns) FILTER (NOT is_first) AS thread_share,
        sum(sender_ns) FILTER (NOT is_first) / sum(duration_ns) FILTER (NOT is_first) AS sender_share,
        thread_share + sender_share AS share,
        sum(overhead_ns) FILTER (is_first) / count(DISTINCT rank) AS start_ns
    FROM (
        SELECT rank, duration_ns, overhead_ns::BIGINT AS overhead_ns, sender_ns::BIGINT AS sender_ns,
            step = min(step) OVER (PARTITION BY rank) OR coalesce(train_step = 0, false) AS is_first
        FROM steps
    )
"""
_TIMES = {
    "self ms": "self_ns",
    "forward ms": "forward_ns",
    "backward ms": "backward_ns",
}


def show(
    run: RunArgument = None,
    dir: DirOption = None,
    json: JsonOption = False,
    top: Annotated[int, typer.Option(min=0, help="How many nodes to list; 0 for all. JSON has all.")] = 30,
) -> None:
    """Show one run. That is its alarms and findings, each node's mean time, and what could not be seen."""
    import analysis

    opened = analysis.open_run(dir, run)
    steps, timing, notes = opened.sql(_STEPS), opened.timing_summary(), opened.notes().drop_duplicates("topic")
    counted = opened.alarms().sort_values("count", kind="stable").groupby(["rank", "alarm_id"], sort=False)
    alarms = counted.head(1).assign(count=counted["count"].transform("max"))
    findings, overhead = opened.findings(), opened.sql(_OVERHEAD)
    if json:
        facts = dict(id=opened.id, dir=opened.dir, **dataclasses.asdict(opened.info))
        tables = dict(timing=timing, alarms=alarms, findings=findings, notes=notes)
        facts |= dict(steps=records(steps)[0], overhead=records(overhead)[0])
        print_json(dict(facts, **{name: records(rows) for name, rows in tables.items()}))
        return
    _print_heading(opened, steps.to_dict("records")[0])
    _print_overhead(overhead.astype(float).to_dict("records")[0])
    say()
    for alarm in alarms.to_dict("records"):
        repeats = f", in {alarm['count']:,} steps or more" * (alarm["count"] > 1)
        say(f"alarm {alarm['alarm_id']} ({alarm['kind']}{repeats})")
        for line in [*alarm["message"].split("\n"), ""]:
            say(line)
    for finding in findings.to_dict("records"):
        say(f"finding ({finding['kind']}): {finding['message']}")
        say(f"  evidence  {finding['evidence']}")
        say(f"  next      {finding['next_step']}")
        say()
    _print_timing(timing, top)
    if not notes.empty:
        say()
    for message in notes.message:
        say(f"note: {message}")


def _print_heading(run: "Run", steps: dict[Any, Any]) -> None:
    info = run.info
    say(f"run {run.id}{f' ({run.name})' if run.name else ''}: {info.state}{f' ({info.reason})' if info.reason else ''}")
    say(f"  {shlex.join(info.command)}")
    facts = [f"{steps['count']:,} steps"]
    if 0 < steps["recorded"] < steps["count"]:
        facts.append(f"{steps['recorded']:,} of them recorded")
    if len(info.ranks) > 1:
        facts.append(f"{len(info.ranks)} ranks")
    if steps["count"]:
        facts.append(f"median {_milliseconds(steps['median_ns'])} ms")
    if not (math.isnan(steps["first_loss"]) and math.isnan(steps["last_loss"])):
        facts.append(f"loss {steps['first_loss']:.4g} to {steps['last_loss']:.4g}")
    facts += [
        f"{steps[name]:,} {name.replace('_', ' ')}" for name in ("dropped_rows", "skipped_tensors") if steps[name]
    ]
    say(f"  {', '.join(facts)}")


def _print_overhead(overhead: dict[Any, float]) -> None:
    if not math.isnan(overhead["share"]):
        say(
            f"  overhead {overhead['share']:.2%} of step time ({overhead['thread_share']:.2%} in the program's thread, "
            f"{overhead['sender_share']:.2%} in the sender's), and {overhead['start_ns'] / 1e9:.2f} s to start"
        )


def _print_timing(timing: "pd.DataFrame", top: int) -> None:
    if timing.empty:
        say("no timings: tracer.set_node_timing(True), or --timing, records them")
        return
    rows = (
        [
            row["node"],
            f"{row['calls']:,}",
            f"{row['share']:.1%}",
            *(_milliseconds(row[time]) for time in _TIMES.values()),
        ]
        for row in timing[: top or None].to_dict("records")
    )
    print_table(["node", "calls", "share", *_TIMES], rows, left=["node"])
    if 0 < top < len(timing):
        say(f"and {len(timing) - top:,} more nodes; --top 0 lists all")


def _milliseconds(time_ns: float) -> str:
    return "-" if math.isnan(time_ns) else f"{time_ns / 1e6:,.3f}"
