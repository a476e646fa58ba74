"""A function's record: its graph before and after rewriting, and the events between, as rows."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tracer.adapters.pytensor import descriptions, internals, lineage
from tracer.adapters.pytensor.internals import Graph, Variable
from tracer.adapters.pytensor.rewrites import Event, Tree
from tracer.core import provenance
from tracer.core.rows import Row


@dataclass
class Compilation:
    """Kept on the function's graph. Its pickle is its rows, so a function that is loaded keeps its history."""

    maker: Any = None
    before: list[Row] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    graph_id: int = 0
    earlier: int = 0
    """How many of the events came before the function was compiled, as PyMC's before `grad` do."""

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return tuple, (_unnamed_rows(self.maker, self),)
        except Exception:  # the program's pickle matters more; the record then says that the rewrites are unknown
            return tuple, ()

    def begin(self, graph: Graph) -> None:
        self.graph_id, self.before = id(graph), list(_listing(graph, None, "", lineage.NONE, []))
        earlier = {event for row in self.before for event in row["rewrites"] if isinstance(event, Event)}
        self.events[:0] = sorted(earlier, key=lambda event: event.serial)
        self.earlier = len(earlier)


def rows(name: str, maker: Any) -> tuple[list[Row], list[Row]]:
    """For `graphs` and `rewrites`. Of a function that was not seen to compile, there is only the graph after."""
    history: Any = getattr(maker.fgraph, "nodetrace_compilation", None) or Compilation()
    graphs, rewrites = history if isinstance(history, tuple) else _unnamed_rows(maker, history)
    named = [dict(row, graph=name, node=name + row["node"], parent=name + row["parent"]) for row in graphs]
    return named, [dict(row, graph=name) for row in rewrites]


def _unnamed_rows(maker: Any, compilation: Compilation) -> tuple[list[Row], list[Row]]:
    after = list(_listing(maker.fgraph, maker.linker, "", lineage.NONE, []))
    earlier = set(compilation.events[: compilation.earlier])
    events = [event for event in dict.fromkeys(compilation.events) if not event.is_undone]
    numbers = {event: number for number, event in enumerate(events)}
    versions = provenance.loaded_versions("pytensor", "pymc", "numba", "numpy")
    facts = dict(linker=type(maker.linker).__name__, versions=versions, events=len(events))
    graphs = [
        dict(row, **facts, stage=stage, position=position)
        | dict(rewrites=sorted(numbers[event] for event in row["rewrites"] if event in numbers))
        for stage, listed in (("before", compilation.before), ("after", after))
        for position, row in enumerate(listed)
    ]
    rewrites = [
        dict(position=number, rewrite=event.rewrite, **_place(event.lines))
        | dict(scope="earlier" if event in earlier else "outer" if event.graph_id == compilation.graph_id else "inner")
        | dict(old=_text(event.old), new=event.new and _text(event.new))
        | dict(replaced=json.dumps(_plain(event.old)))
        for event, number in numbers.items()
    ]
    return graphs, rewrites


def _listing(graph: Graph, linker: Any, parent: str, outer: lineage.Lineage, listed: list[Any]) -> Iterator[Row]:
    """In topological order, each inner graph before its op. Names are those of a trace, less the function's."""
    places: dict[Variable, str] = {}
    counts: Counter[str] = Counter()
    outputs = set(graph.outputs)

    def row(node: str, op: str, variables: list[Variable], **facts: Any) -> Row:
        places.update((v, f"{len(listed)}.{at}" if at else str(len(listed))) for at, v in enumerate(variables))
        listed.append(None)
        types = [descriptions.type_text(variable.type) for variable in variables]
        is_output = not outputs.isdisjoint(variables)
        return dict(node=node, parent=parent, op=op, outputs=types, is_output=is_output, **facts)

    def leaves(variables: list[Variable]) -> Iterator[Row]:
        for variable in variables:
            if variable not in places:
                kind = descriptions.leaf_kind(variable)
                name = f"{parent}.{descriptions.numbered(variable.name or kind, counts)}"
                yield row(name, kind, [variable], value=descriptions.constant_text(variable), inputs=[], rewrites=())

    yield from leaves(graph.inputs)
    for node, label in descriptions.labels(graph.toposort()).items():
        yield from leaves(node.inputs)
        is_backward, lines, events = lineage.of(node)
        own = is_backward or outer[0], lines or outer[1], events
        inner = linker and internals.linked_inner_graph(node.op, linker)
        if (inner := inner or (internals.inner_graph(node.op), None))[0] is not None:
            yield from _listing(inner[0], inner[1], f"{parent}/{label}", own, listed)
        inputs = [places[variable] for variable in node.inputs]
        facts = dict(signature=descriptions.signature(node.op), inputs=inputs, rewrites=events)
        facts |= dict(phase="backward" if own[0] else "forward", lines=list({f"{f}:{n}": 0 for f, n, _ in own[1]}))
        facts |= _place(lineage.own_first(node, own[1]))
        yield row(f"{parent}/{label}", descriptions.op_name(node.op), node.outputs, **facts)
    yield from leaves(graph.outputs)


def _place(lines: Any) -> Row:
    return dict(file=lines[0][0], line=lines[0][1]) if lines else {}


def _text(tree: Tree) -> str:
    if tree.op is None:
        leaf = tree.variable
        return descriptions.constant_text(leaf) or leaf.name or descriptions.type_text(leaf.type)
    inputs = ", ".join(map(_text, tree.inputs)) or "..."
    return f"{descriptions.op_name(tree.op)}({inputs})"[:1000]


def _plain(tree: Tree) -> Row:
    op = descriptions.leaf_kind(tree.variable) if tree.op is None else descriptions.op_name(tree.op)
    plain: Row = dict(op=op, type=descriptions.type_text(tree.variable.type))
    if tree.inputs:
        plain["inputs"] = list(map(_plain, tree.inputs))
    if value := descriptions.constant_text(tree.variable):
        plain["value"] = value
    return plain
