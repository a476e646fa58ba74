import dataclasses
import math
import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.commands.terminal import DirOption, JsonOption, RunArgument, print_json, print_table, records, say, size

if TYPE_CHECKING:
    import pandas as pd

    from analysis import Run
    from analysis.overview import Overview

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
_MOST_KEEPING, _MOST_ALARMS = 10, 200
_TIMES = {
    "self ms": "self_ns",
    "forward ms": "forward_ns",
    "backward ms": "backward_ns",
}


def show(
    run: RunArgument = None,
    dir: DirOption = None,
    json: JsonOption = False,
    top: Annotated[int, typer.Option(min=0, help="How many nodes to list; 0 for all. --json always lists all.")] = 30,
) -> None:
    """Summarize a run. Shows alarms, findings and scalars, each node's costs and time, and what was not recorded."""
    import analysis
    from analysis.overview import Overview
    from analysis.source import Source
    from analysis.sql import one_database

    opened = analysis.open_run(dir, run)
    with one_database():
        _show(opened, Overview(Source(opened.dir, opened.id)), json, top)


def _show(opened: "Run", overview: "Overview", json: bool, top: int) -> None:
    alarms, notes = overview.alarms, overview.notes
    findings, overhead = opened.findings(), opened.sql(_OVERHEAD)
    if json:
        facts = dict(id=opened.id, dir=opened.dir, **dataclasses.asdict(opened.info))
        tables = dict(timing=opened.timing_summary(), alarms=alarms, findings=findings, notes=notes)
        tables |= dict(losses=overview.losses, kinds=overview.kinds, scalars=overview.scalars, costs=overview.costs)
        facts |= dict(steps=records(overview.steps)[0], overhead=records(overhead)[0], cost_totals=overview.cost_totals)
        facts |= dict(where=overview.where.as_json(), out_of_memory=list(map(dict, overview.memory_errors)))
        facts |= dict(timing_by_kind={kind: records(rows) for kind, rows in overview.timings.items()})
        facts |= dict(step_parts=overview.step_parts)
        print_json(dict(facts, **{name: records(rows) for name, rows in tables.items()}))
        return
    _print_heading(opened, overview)
    _print_overhead(overhead.astype(float).to_dict("records")[0])
    say()
    _print_trouble(overview)
    for alarm in alarms[:_MOST_ALARMS].to_dict("records") if top else alarms.to_dict("records"):
        repeats = f", in {alarm['count']:,} steps or more" * (alarm["count"] > 1)
        say(f"alarm {alarm['alarm_id']}{overview.on_ranks(alarm['rank'])} ({alarm['kind']}{repeats})")
        for line in [*alarm["message"].split("\n"), ""]:
            say(line)
    _print_rest(len(alarms), top and _MOST_ALARMS, "alarms")
    for finding in findings.to_dict("records"):
        say(f"finding ({finding['kind']}){overview.on_ranks(finding['rank'])}: {finding['message']}")
        say(f"  evidence  {finding['evidence']}")
        say(f"  next      {finding['next_step']}")
        say()
    _print_scalars(overview.scalars, top)
    _print_costs(overview, top)
    _print_timings(overview, top)
    if not notes.empty:
        say()
    for message, ranks in zip(notes.message, notes.ranks, strict=True):
        say(f"note{overview.on_ranks(ranks)}: {message}")


def _print_trouble(overview: "Overview") -> None:
    lines = overview.trouble_lines()
    for line in [*lines, ""] if lines else ():
        say(line)
    for (headline, place), *details in overview.memory_errors:
        say(f"{headline}: {place}")
        for label, text in details:
            say(f"  {label:10}{text}")
        say()


def _print_heading(run: "Run", overview: "Overview") -> None:
    from analysis.overview import ending_of, loss_range

    info, steps, kinds = run.info, overview.steps.to_dict("records")[0], overview.kinds.to_dict("records")
    say(f"run {run.id}{f' ({run.name})' if run.name else ''}: {ending_of(info)}")
    say(f"  {shlex.join(info.command)}")
    if info.previous_attempt:
        say(f"  restarted after run {info.previous_attempt}")
    facts, loss_lines = [f"{steps['count']:,} step{'s' * (steps['count'] != 1)}"], overview.loss_lines()
    if 0 < steps["recorded"] < steps["count"]:
        facts.append(f"{steps['recorded']:,} of them recorded")
    if len(info.ranks) > 1:
        facts.append(f"{len(info.ranks)} ranks")
    if len(kinds) == 1:
        facts.append(f"median {_milliseconds(steps['median_ns'])} ms")
    if loss_range(steps) and not loss_lines:
        facts.append(loss_range(steps))
    facts += [
        f"{steps[name]:,} {name.replace('_', ' ')}" for name in ("dropped_rows", "skipped_tensors") if steps[name]
    ]
    say(f"  {', '.join(facts)}")
    for line in [*loss_lines, *overview.scaler_lines()]:
        say(f"  {line}")
    for kind in kinds if len(kinds) > 1 else ():
        say(f"  {kind['kind']}: {kind['steps']:,} of the steps, median {_milliseconds(kind['median_ns'])} ms")


def _print_overhead(overhead: dict[Any, float]) -> None:
    if not math.isnan(overhead["share"]):
        say(
            f"  overhead {overhead['share']:.2%} of step time ({overhead['thread_share']:.2%} in the program's thread, "
            f"{overhead['sender_share']:.2%} in a background thread), and {overhead['start_ns'] / 1e9:.2f} s to start"
        )


def _print_scalars(scalars: "pd.DataFrame", top: int) -> None:
    if scalars.empty:
        return
    rows = (
        [row["name"], f"{row['first']:.4g}", f"{row['last']:.4g}", f"{row['step']:,}"]
        for row in scalars[: top or None].to_dict("records")
    )
    print_table(["scalar", "first", "last", "last step"], rows, left=["scalar"])
    _print_rest(len(scalars), top, "scalars")
    say()


def _print_costs(overview: "Overview", top: int) -> None:
    from analysis import units

    if overview.costs.empty:
        return
    for line in overview.cost_lines():
        say(line)
    keeping, top = overview.costs[overview.costs.saved_bytes > 0], top and min(top, _MOST_KEEPING)
    rows = (
        [
            row["node"],
            size(row["saved_bytes"]),
            f"{row['saved_bytes'] / keeping.saved_bytes.sum():.1%}",
            units.flops(row["flops"]),
        ]
        for row in keeping[: top or None].to_dict("records")
    )
    if len(keeping):
        print_table(["node", "saved", "share", "work"], rows, left=["node"])
    _print_rest(len(keeping), top, "nodes")
    say()


def _print_timings(overview: "Overview", top: int) -> None:
    if not overview.timings:
        say("no timings: --timing, or tracer.set_node_timing(True), records them")
    for number, (kind, timing) in enumerate(overview.timings.items()):
        if number:
            say()
        if len(overview.kinds) > 1:
            say(f"time in {kind}")
        _print_timing(timing, top)
    if overview.timings and overview.step_parts:
        say()
        _print_step_parts(overview)


def _print_step_parts(overview: "Overview") -> None:
    rows = ([part, f"{share:.1%}", _milliseconds(time_ns)] for part, share, time_ns in overview.step_part_rows())
    print_table(["part of a training step", "share", "ms"], rows, left=["part of a training step"])


def _print_timing(timing: "pd.DataFrame", top: int) -> None:
    rates = ["GFLOP/s"] * ("flops_per_s" in timing)
    rows = (
        [
            row["node"],
            f"{row['calls']:,}",
            f"{row['share']:.1%}",
            *(_milliseconds(row[time]) for time in _TIMES.values()),
            *("-" if math.isnan(row["flops_per_s"]) else f"{row['flops_per_s'] / 1e9:,.2f}" for _ in rates),
        ]
        for row in timing[: top or None].to_dict("records")
    )
    print_table(["node", "calls", "share", *_TIMES, *rates], rows, left=["node"])
    _print_rest(len(timing), top, "nodes")


def _print_rest(count: int, top: int, noun: str) -> None:
    if 0 < top < count:
        say(f"and {count - top:,} more {noun}; --top 0 lists all")


def _milliseconds(time_ns: float) -> str:
    return "-" if math.isnan(time_ns) else f"{time_ns / 1e6:,.3f}"
