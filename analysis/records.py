"""A run's graph records: each function before and after rewriting, and the way from one to the other."""

import re
from typing import Any

import pyarrow.dataset as ds

from analysis.errors import NotFound, near
from analysis.graph import Graph, Node, parse_output
from analysis.graph_text import code_at
from analysis.source import Source

Row = dict[str, Any]
STAGES = ("before", "after")
_SCOPES = {"outer": "", "inner": " (in an inner graph)", "earlier": " (before compiling)"}
_MAX_NAMES = 8


class Records:
    def __init__(self, source: Source, rank: int | None = None, function: str | None = None) -> None:
        """Workers repeat their parent's functions, so with no `rank`, each is taken from the first to have it."""
        self._run = source.id
        order = [("rank", "ascending"), ("step", "ascending"), ("position", "ascending")]
        where = None if rank is None else ds.field("rank") == rank
        nodes, events = (source.read(table, where).sort_by(order).to_pylist() for table in ("graphs", "rewrites"))
        ranks = {row["graph"]: row["rank"] for row in reversed(nodes)}
        if function is not None and function not in ranks:
            raise NotFound(f"run {source.id} has no record of a function {function!r}. {near(function, ranks)}")
        self.nodes, self.events = (
            [row for row in rows if ranks.get(row["graph"]) == row["rank"] and function in (None, row["graph"])]
            for rows in (nodes, events)
        )

    def require(self) -> None:
        if not self.nodes:
            raise NotFound(
                f"run {self._run} has no graph record: tracer.set_graph_recording(True), or --record, makes one"
            )

    @property
    def last_stage(self) -> str:
        """Of some backends there is only the graph that they were given."""
        return "before" if self.nodes and all(row["stage"] == "before" for row in self.nodes) else "after"

    def graph(self, stage: str) -> Graph:
        if stage not in STAGES:
            raise ValueError(f"the stage must be 'before' or 'after', not {stage!r}")
        self.require()
        if not (rows := [row for row in self.nodes if row["stage"] == stage]):
            cause = (
                "the function was compiled before recording began"
                if stage == "before"
                else "the tracer cannot record what this compiler backend does"
            )
            raise NotFound(f"run {self._run} has no graph from {stage} rewriting: {cause}")
        names = {(row["graph"], str(row["position"])): row["node"] for row in rows}
        functions = {row["graph"]: Node(row["graph"], "function", row["linker"]) for row in rows}

        def node(row: Row) -> Node:
            inputs = [names[row["graph"], place.partition(".")[0]] for place in row["inputs"]]
            op = row["signature"] or row["op"] + (f" {row['value']}" if row["value"] else "")
            facts = {name: row[name] for name in ("position", "module", "parent", "file", "line")}
            kind = "op" if row["signature"] else row["op"]
            return Node(row["node"], kind, op, inputs=inputs, outputs=list(map(parse_output, row["outputs"])), **facts)

        return Graph(f"run {self._run}, {stage} rewriting,", [*functions.values(), *map(node, rows)])

    def led_to(self) -> dict[tuple[str, int], list[str]]:
        """For each function and event, the nodes after rewriting that it made or changed."""
        found: dict[tuple[str, int], list[str]] = {}
        for row in self.nodes:
            for position in row["rewrites"] if row["stage"] == "after" else ():
                found.setdefault((row["graph"], position), []).append(row["node"])
        return found

    def trajectory(self, name: str, stage: str) -> tuple[list[str], list[Row]]:
        """The user's lines that a node came from, and the rewrites that led to it. A traced node's name will do."""
        name = re.sub(r"/iteration(#\d+)?(?=/)|^([^/]*)#\d+(?=/)", lambda match: match[2] or "", name)
        row = next((row for row in self.nodes if (row["node"], row["stage"]) == (name, stage)), None)
        if row is None:
            return [], []
        wanted = set(row["rewrites"])
        return row["lines"] or [], [e for e in self.events if e["graph"] == row["graph"] and e["position"] in wanted]


def trajectory_lines(lines: list[str], events: list[Row]) -> list[str]:
    places = [place.rpartition(":") for place in lines]
    shown = [f"  came from {file}:{line}  {code_at(file, int(line))}".rstrip() for file, _, line in places]
    return shown + [f"  rewrite   {event_line(event)}" for event in events]


def event_details(event: Row, nodes: list[str]) -> list[str]:
    """Where a record tells which code a rewrite is: that code, what it worked on, and the nodes that it led to."""
    if not event["defined_at"]:
        return []
    place = [f"{event['file']}:{event['line']}"] * bool(event["file"]) + [f"in {event['module']}"] * bool(
        event["module"]
    )
    names = [name.removeprefix(event["graph"] + "/") for name in nodes[:_MAX_NAMES]]
    more = f" and {len(nodes) - _MAX_NAMES:,} more" * (len(nodes) > _MAX_NAMES)
    facts = [("defined at", event["defined_at"]), ("within", " > ".join(event["within"] or ()))]
    facts += [("applied to", " ".join(place)), ("led to", ", ".join(names) + more)]
    return [f"{label:11} {text}" for label, text in facts if text]


def event_line(event: Row) -> str:
    scope = _SCOPES.get(event["scope"], f" ({event['scope']})")
    return f"{event['position']:>3}  {event['rewrite']}{scope}: {event['old']} -> {event['new']}"
