import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.commands.terminal import DirOption, JsonOption, print_json, records, say

if TYPE_CHECKING:
    from analysis import Run
    from analysis.graph import Graph, Node
    from analysis.records import Records

Globs = list[str] | None


def graph(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN|FILE]", help="A run, or a file that tracer.save_graph wrote. [default: the latest run]"
        ),
    ] = None,
    globs: Annotated[Globs, typer.Argument(metavar="[GLOB]...", help="The same as --include.")] = None,
    depth: Annotated[
        int | None, typer.Option(min=0, help="Hide nodes that are nested deeper than this; the model is at depth 0.")
    ] = None,
    include: Annotated[Globs, typer.Option(metavar="GLOB", help="Show only these nodes and their ancestors.")] = None,
    exclude: Annotated[Globs, typer.Option(metavar="GLOB", help="Leave out these nodes and their children.")] = None,
    all: Annotated[bool, typer.Option("--all", help="Show each call of a module, and not only three.")] = False,
    node: Annotated[str | None, typer.Option(metavar="NAME|POSITION", help="Show one node in full.")] = None,
    dot: Annotated[bool, typer.Option("--dot", help="Print DOT, for Graphviz.")] = False,
    stage: Annotated[
        str | None,
        typer.Option(
            metavar="before|after",
            help="Show a compiled function's graph before or after rewriting. Needs a run with --record.",
        ),
    ] = None,
    rewrites: Annotated[
        bool, typer.Option("--rewrites", help="List the compiler's rewrites. Needs a run with --record.")
    ] = False,
    function: Annotated[str | None, typer.Option(metavar="NAME", help="Show only this compiled function.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Show this rank's graph. [default: the first rank]")] = None,
    dir: DirOption = None,
    json: JsonOption = False,
) -> None:
    """Print a graph, as a tree or as DOT, or one node. A node comes with its inputs, its users and its source line."""
    import analysis
    from analysis import graph_text
    from analysis.graph_view import View
    from analysis.records import Records

    if dot and (json or node is not None):
        raise ValueError(f"--dot and {'--json' if json else '--node'} cannot go together")
    include = [*(globs or []), *(include or [])]
    if source and "*" in source and not os.path.exists(source):
        include.insert(0, source)
        source = None
    alarms: list[dict[str, Any]] = []
    recorded = None
    if source and os.path.isfile(source):
        if rank is not None or stage or rewrites or function:
            raise ValueError(f"--rank, --stage, --rewrites and --function are for a run, and {source} is a file")
        found = analysis.load_graph(source)
    else:
        run = _open_run(source, dir)
        recorded = Records(run._source, rank, function)
        if rewrites:
            _list_rewrites(recorded, json)
            return
        alarms = [] if node is None or stage else _alarms_at(run, node, rank)
        found = run.graph(alarms[0]["rank"] if alarms else min(run.info.ranks) if rank is None else rank)
        if stage or function or (recorded.nodes and not found.nodes):
            found = recorded.graph(stage or recorded.last_stage)
    if not found.nodes and not alarms:
        raise analysis.NotFound(f"{found.title} has no graph: tracer.set_trace_level(1), or --level 1, records it")
    if node is not None:
        _show_node(
            found,
            node,
            alarms,
            json,
            lambda name: recorded.trajectory(name, stage or recorded.last_stage) if recorded else ([], []),
        )
        return
    view = View(found, depth, include, exclude or [], folds_calls=not (all or json or (recorded and recorded.nodes)))
    if not view.shown:
        raise ValueError("--include and --exclude leave no node to show")
    if json:
        print_json(dict(nodes=[graph_text.as_record(shown) for shown, _ in view.shown]))
    else:
        for line in graph_text.dot_lines(view) if dot else graph_text.tree_lines(view):
            say(line)


def _list_rewrites(recorded: "Records", json: bool) -> None:
    from analysis.records import event_details, event_line

    recorded.require()
    led_to = recorded.led_to()
    events = [dict(event, nodes=led_to.get((event["graph"], event["position"]), [])) for event in recorded.events]
    if json:
        print_json(events)
        return
    for function in dict.fromkeys(row["graph"] for row in recorded.nodes):
        own = [event for event in events if event["graph"] == function]
        say(f"{function}: {len(own):,} event{'s' * (len(own) != 1)}")
        for event in own:
            say(f"  {event_line(event)}")
            for line in event_details(event, event["nodes"]):
                say(f"         {line}")


def _open_run(name: str | None, dir: Path | None) -> "Run":
    import analysis

    try:
        return analysis.open_run(dir, name)
    except analysis.NotFound as error:
        if name is None:
            raise
        raise analysis.NotFound(
            f"there is no file {name!r}, and {error} For a node, use --node or --include."
        ) from None


def _alarms_at(run: "Run", key: str, rank: int | None) -> list[dict[str, Any]]:
    """The alarms of the node with this name, or the errors at this position, the latest first.

    A note's position belongs to its own step. The graph has each node's first, and lacks ops unless they are nodes.
    """
    rows = records(run.alarms(rank=rank).sort_values("time_ns", ascending=False).convert_dtypes())
    at_position = [row for row in rows if row["kind"] == "error" and str(row["position"]) == key]
    found = [row for row in rows if row["node"] == key] or at_position
    return list({(row["node"], row["alarm_id"]): row for row in reversed(found)}.values())[::-1]


def _show_node(
    found: "Graph", key: str, alarms: list[dict[str, Any]], json: bool, trajectory: Callable[[str], Any]
) -> None:
    import dataclasses

    from analysis import graph_text
    from analysis.records import trajectory_lines

    is_position = key.isdecimal() and key not in found.nodes
    within = None
    if not alarms:
        node = found.node(int(key) if is_position else key)
    elif alarms[0]["node"] in found.nodes:
        node = found.node(alarms[0]["node"])
        node = dataclasses.replace(node, position=int(key)) if is_position else node
    else:
        node = _from_alarm(alarms[0])
        within = found.nodes.get(node.parent or "")
    own = [alarm for alarm in alarms if alarm["node"] == node.name]
    others = [alarm["node"] for alarm in alarms]
    others += [other.name for other in found.nodes.values() if is_position and other.position == int(key)]
    others = [name for name in dict.fromkeys(others) if name != node.name]
    lines, events = trajectory(node.name)
    if json:
        more = dict(within=within and graph_text.as_record(within), same_position=others, lines=lines, rewrites=events)
        print_json(dict(graph_text.as_record(node), alarms=own, **more))
        return
    blocks = [graph_text.node_lines(found, node) + trajectory_lines(lines, events)]
    blocks += [alarm["message"].split("\n") for alarm in own]
    if within:
        blocks.append(["It was not recorded as a node. It ran within:", *graph_text.node_lines(found, within)])
    if others:
        blocks.append([f"In other steps, ranks or functions, position {key} is {', '.join(others[:5])}."])
    for line in [line for block in blocks for line in ["", *block]][1:]:
        say(line)


def _from_alarm(alarm: dict[str, Any]) -> "Node":
    from analysis.graph import Node

    parent, slash, _ = alarm["node"].rpartition("/")
    facts = {name: alarm[name] for name in ("op", "position", "module", "file", "line")}
    return Node(alarm["node"], "op" if slash else "module", parent=parent or None, **facts)
