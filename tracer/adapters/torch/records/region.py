"""One compiled region: what is known of it while it compiles, and its rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import GraphModule, Node

from tracer.adapters.torch import markers
from tracer.adapters.torch.records import descriptions, internals, lineage
from tracer.adapters.torch.records.changes import Change, graph_modules
from tracer.adapters.torch.records.lineage import Lineage
from tracer.adapters.torch.records.passes import Stage
from tracer.core import provenance
from tracer.core.rows import Row

_MAX_SIGNATURE = 300


class Origin(NamedTuple):
    """What only Dynamo knows of a region."""

    name: str
    module: str | None
    """Whose own code the region is."""
    paths: dict[str, str | None]
    """Of the modules in it, by `id`."""
    line: descriptions.Line | None
    """That called it. A node of one of PyTorch's own modules may have no other."""


@dataclass
class Region:
    origin: Origin
    backend: str
    name: str | None = None
    """Given when its first rows are written, so that a compilation that is given up takes none."""
    phase: str | None = None
    """Of the graph that is being compiled, once forward and backward are apart."""
    listings: dict[tuple[str, str], list[Row]] = field(default_factory=dict)
    """By phase and stage."""
    _events: dict[int, tuple[str, Row]] = field(default_factory=dict)
    _pre_grad: dict[tuple[int, str], Lineage] = field(default_factory=dict)

    def describe(self, phase: str, stage: str, module: GraphModule, only_backward: bool = False) -> None:
        nodes = _backward_part(module) if only_backward else dict.fromkeys(module.graph.nodes, False)
        self.listings[phase, stage] = []
        self._list(nodes, "", self.listings[phase, stage])

    def add(self, stage: Stage, changes: list[Change]) -> None:
        *outer, rewrite = stage.running
        for change in changes:
            row: Row = dict(rewrite=rewrite.name, defined_at=rewrite.defined_at, within=[each.name for each in outer])
            row |= dict(scope=stage.scope, old=change.old, new=change.new, replaced=change.replaced)
            is_backward = stage.scope == "joint" and change.origin.is_backward
            phase = self.phase or ("backward" if is_backward else "forward")
            self._events[change.serial] = phase, row | self._place(change.origin)

    def keep_pre_grad(self, module: GraphModule) -> None:
        """Autograd traces the graph anew, and its nodes get none of the old ones' `meta` that is ours."""
        pasts = {(id(node.graph), node.name): lineage.of(node) for node in _all_nodes(module)}
        self._pre_grad |= {key: past for key, past in pasts.items() if past.events}

    def restore_pre_grad(self, module: GraphModule) -> None:
        by_number: dict[int | None, Lineage] = {}
        for node in _all_nodes(module) if self._pre_grad else ():
            number = internals.autograd_number(node)
            if pasts := [self._pre_grad[key] for key in internals.traced_from(node) if key in self._pre_grad]:
                by_number[number] = lineage.joined(pasts)
                lineage.add(node, by_number[number])
            elif internals.is_backward(node) and number is not None and number in by_number:
                lineage.add(node, by_number[number])

    def take_rows(self, phase: str) -> tuple[list[Row], list[Row]]:
        """For `graphs` and `rewrites`. The events are those on this phase's nodes, and those that led to them."""
        name = f"{self.name}:backward" if phase == "backward" else str(self.name)
        listings = {stage: self.listings.pop((phase, stage), []) for stage in ("before", "after")}
        inherited = {serial for rows in listings.values() for row in rows for serial in row["rewrites"]}
        events = {serial: row for serial, (own, row) in self._events.items() if own == phase or serial in inherited}
        numbers = {serial: number for number, serial in enumerate(events)}
        versions = provenance.loaded_versions("torch", "triton", "numpy")
        facts = dict(graph=name, phase=phase, linker=self.backend, versions=versions, events=len(events))
        graphs = [
            dict(row, **facts, stage=stage, position=position, node=name + row["node"], parent=name + row["parent"])
            | dict(rewrites=sorted(numbers[serial] for serial in row["rewrites"] if serial in numbers))
            for stage, rows in listings.items()
            for position, row in enumerate(rows)
        ]
        return graphs, [dict(row, graph=name, position=numbers[serial]) for serial, row in events.items()]

    def _list(self, nodes: dict[Node, bool], parent: str, listed: list[Row]) -> None:
        """In the graph's order, each subgraph before the node that stands for it. True marks a node as an input."""
        places: dict[Node, str] = {}
        for node, is_input in nodes.items():
            if node.op == "output" or node.target is markers.marker:  # no backend sees the tracer's markers
                continue
            name, call, past = f"{parent}/{node.name}", descriptions.call_of(node), _with_module(node)
            if subgraph := descriptions.subgraph_of(node):
                self._list(dict.fromkeys(subgraph.graph.nodes, False), name, listed)
            row: Row = dict(node=name, parent=parent, outputs=descriptions.types_of(node), inputs=[], rewrites=())
            row["is_output"] = not is_input and any(user.op == "output" for user in node.users)
            if is_input or descriptions.is_leaf(node):
                row["op"] = call.op if descriptions.is_leaf(node) else "input"
                row["rewrites"] = () if is_input else past.events
            else:
                row |= dict(op=call.op, signature=call.signature()[:_MAX_SIGNATURE], value=call.value)
                row |= dict(rewrites=past.events, lines=[f"{file}:{line}" for file, line in self._lines(past)])
                row |= dict(self._place(past), inputs=[places[source] for source in call.inputs if source in places])
            places[node] = str(len(listed))
            listed.append(row)

    def _lines(self, past: Lineage) -> tuple[descriptions.Line, ...]:
        return past.lines or ((self.origin.line,) if self.origin.line and past.module_ids else ())

    def _place(self, past: Lineage) -> Row:
        paths = [self.origin.paths[key] for key in reversed(past.module_ids) if key in self.origin.paths]
        file, line = next(iter(self._lines(past)), (None, None))
        return dict(module=paths[0] if paths else self.origin.module if past.lines else None, file=file, line=line)


def _all_nodes(module: GraphModule) -> list[Node]:
    return [node for _, inner in graph_modules(module) for node in inner.graph.nodes]


def _with_module(node: Node) -> Lineage:
    """A sum of gradients has a line but no module. It gets that of an input from the same line."""
    past = lineage.of(node)
    if past.lines and not past.module_ids and internals.is_backward(node):
        same_line = (other for other in map(lineage.of, node.all_input_nodes) if other.lines == past.lines)
        lineage.add(node, Lineage(module_ids=lineage.joined(same_line).module_ids))
        return lineage.of(node)
    return past


def _backward_part(joint: GraphModule) -> dict[Node, bool]:
    """With the forward nodes that it reads, as inputs."""
    own = {node for node in joint.graph.nodes if internals.is_backward(node)}
    read = {source for node in own for source in node.all_input_nodes}
    return {node: node not in own for node in joint.graph.nodes if node in own or node in read}
