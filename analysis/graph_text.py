"""Prints a graph as a tree or as DOT, and one node in full."""

import dataclasses
import linecache
import os
from typing import Any

from analysis.graph import Graph, Node
from analysis.graph_view import View
from tracer.protocol.text import printable

_MAX_OUTPUTS = 4
_MAX_NEIGHBOURS = 30


def tree_lines(view: View) -> list[str]:
    last_child = {node.parent: node.name for node, _ in view.shown}
    rows, indents = [], [""]
    for node, depth in view.shown:
        is_last = last_child[node.parent] == node.name
        branch, below = ("", "") if depth == 0 else ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        indents[depth + 1 :] = [indents[depth] + below]
        position = "" if node.position is None else str(node.position)
        name = indents[depth] + branch + printable(node.name)
        rows.append(
            (position, name, printable(_type(node)), printable(f"{_forms(node)}  {_folds(view, node)}".strip()))
        )
    widths = [max((len(row[column]) for row in rows), default=0) for column in range(3)]
    return [f"{at:>{widths[0]}}  {name:{widths[1]}}  {op:{widths[2]}}  {rest}".rstrip() for at, name, op, rest in rows]


def dot_lines(view: View) -> list[str]:
    """A node with children is a frame around them, and a box within that frame, for its output."""
    lines = ["digraph {", "  node [shape=box];"]
    parents = {node.parent for node, _ in view.shown}
    numbers = {node.name: number for number, (node, _) in enumerate(view.shown)}
    frames = 0
    for node, depth in view.shown:
        lines += ["  " * level + "}" for level in range(frames, depth, -1)]
        frames = depth
        if node.name in parents:
            frames += 1
            lines.append(f"{'  ' * frames}subgraph cluster_{numbers[node.name]} {{")
        label = _quoted(node.name, f"{_type(node)} {_forms(node)}".strip(), _folds(view, node))
        style = ", shape=ellipse" * (node.kind == "parameter") + ", style=bold" * (node.name in parents)
        lines.append(f"{'  ' * (frames + 1)}n{numbers[node.name]} [label={label}{style}];")
    lines += ["  " * level + "}" for level in range(frames, 0, -1)]
    return [*lines, *(f"  n{numbers[source]} -> n{numbers[client]};" for source, client in view.edges()), "}"]


def node_lines(graph: Graph, node: Node) -> list[str]:
    facts = [("op", _type(node)), ("position", node.position), ("module", node.module), ("within", node.parent)]
    facts += [("output", str(output)) for output in node.outputs]
    if node.file and node.line:
        facts += [("made at", f"{node.file}:{node.line}"), ("", code_at(node.file, node.line))]
    children = [child.name for child in graph.children(node)]
    for label, names in (("input", node.inputs), ("client", node.clients), ("child", children)):
        for name in names[:_MAX_NEIGHBOURS]:
            other = graph.nodes.get(name)
            facts.append((label, f"{name}  {_type(other)}  {_forms(other)}".rstrip() if other else name))
        if len(names) > _MAX_NEIGHBOURS:
            facts.append(("", f"and {len(names) - _MAX_NEIGHBOURS:,} more"))
    return [node.name, *(f"  {label:9} {value}" for label, value in facts if value not in (None, ""))]


def code_at(file: str, line: int | None) -> str:
    """The name may come from anyone's file, so nothing but Python source is opened."""
    return linecache.getline(file, line or 0).strip()[:200] if file.endswith(".py") and os.path.isfile(file) else ""


def as_record(node: Node) -> dict[str, Any]:
    """For JSON, with the names of the `nodes` table."""
    record = dataclasses.asdict(node)
    return dict(node=record.pop("name"), **record) | dict(outputs=[output._asdict() for output in node.outputs])


def _type(node: Node) -> str:
    return node.op or node.kind


def _forms(node: Node) -> str:
    more = len(node.outputs) - _MAX_OUTPUTS
    return ", ".join(map(str, node.outputs[:_MAX_OUTPUTS])) + f" and {more:,} more" * (more > 0)


def _folds(view: View, node: Node) -> str:
    counts = {"node": view.folded[node.name], "later call": view.later_calls[node.name]}
    words = [f"+{count:,} {what}{'s' * (count > 1)}" for what, count in counts.items() if count]
    return f"({', '.join(words)})" if words else ""


def _quoted(*lines: str) -> str:
    escapes = {ord("\\"): "\\\\", ord('"'): '\\"', ord("&"): "&amp;"}
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'
