"""Follows each change of any graph: hands the lineage on, and notes the event."""

import itertools
import os
import threading
from collections import deque
from typing import Any, NamedTuple

from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import SequentialNodeRewriter

from tracer.adapters.pytensor import descriptions, internals, lineage
from tracer.adapters.pytensor.internals import Apply, Graph, Variable
from tracer.core.assembly import Core
from tracer.core.patch import Patch

FEATURE = "following rewrites"
_TREE_DEPTH = 3
_MAX_TREE_INPUTS = 8
_MAX_LOOSE_EVENTS = 10_000
_serials = itertools.count()


class Event:
    """One replacement. Ops are put into words only if a record is written."""

    __slots__ = ("graph_id", "is_undone", "lines", "new", "old", "rewrite", "serial")

    def __init__(self, rewrite: str, old: Variable, new: Variable | None, graph: Graph, lines: Any) -> None:
        self.serial = next(_serials), os.getpid()
        self.rewrite = rewrite
        self.old, self.new = _tree(old, _TREE_DEPTH), None if new is None else _tree(new, _TREE_DEPTH)
        self.graph_id = id(graph)
        self.lines = lines
        self.is_undone = False

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a graph's pickle must open without us


class Tree(NamedTuple):
    """An expression as it was. The graph itself goes on changing."""

    op: Any
    variable: Variable
    inputs: tuple["Tree", ...]


def _tree(variable: Variable, depth: int) -> Tree:
    if (node := variable.owner) is None or not depth:
        return Tree(node and node.op, variable, ())
    return Tree(node.op, variable, tuple([_tree(part, depth - 1) for part in node.inputs[:_MAX_TREE_INPUTS]]))


class _State(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        """Of compilations and calls. A function within either is an op's own business."""
        self.compilation: Any = None
        self.log: list[Event] | None = None
        """Of the function that this thread is compiling."""
        self.recent: deque[Event] = deque(maxlen=_MAX_LOOSE_EVENTS)
        self.replacement: tuple[Any, ...] = (None, None, None)
        self.events: list[Event] = []
        self.changes: list[tuple[Apply, int, list[Event]]] = []
        self.grouped: list[Event] = []


class Rewrites:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.state = _State()

    def install(self) -> list[Patch]:
        return [
            Patch(FunctionGraph, "change_node_input", self._wrap_change),
            Patch(SequentialNodeRewriter, "transform", self._wrap_group),
        ]

    def forget(self) -> None:
        """Lets go of the last graph."""
        self.state.replacement, self.state.changes, self.state.grouped = (None, None, None), [], []
        self.state.recent.clear()

    def _wrap_change(self, change: Any) -> Any:
        def followed(
            graph: Graph, node: Apply, i: int, new_var: Variable, reason: Any = None, *more: Any, **named: Any
        ) -> Any:
            if node.inputs[i] is not new_var:
                self._core.faults.call(FEATURE, self._before_change, graph, node, i, new_var, reason)
            return change(graph, node, i, new_var, reason, *more, **named)

        return followed

    def _before_change(self, graph: Graph, client: Apply, at: int, new: Variable, reason: Any) -> None:
        state, old = self.state, client.inputs[at]
        if isinstance(reason, tuple) and reason[:1] == ("Revert",):
            self._undo(client, at)
            return
        # One replacement changes each client in turn.
        if any(now is not before for now, before in zip((old, new, reason), state.replacement, strict=True)):
            if reason is not state.replacement[2]:
                state.changes = []
            state.replacement = old, new, reason
            state.events = self._replace(graph, old, new, reason)
        state.changes.append((client, at, state.events))
        if new.owner is None and state.events:  # nothing computes it any more, so its client keeps the history
            is_backward, lines, events = lineage.of(client)
            lineage.put(client, (is_backward, lines, events.union(state.events, lineage.of(old.owner)[2])))

    def _replace(self, graph: Graph, old: Variable, new: Variable, reason: Any) -> list[Event]:
        made, kept = _ancestors([new], lambda variable: variable in graph.variables)
        gone, _ = _ancestors([old], lambda v: v in kept or (v is not old and not _dies_with(graph, v)))
        is_backward = lineage.of(old.owner)[0]
        past = lineage.joined(is_backward, map(lineage.of, gone))
        events, inner = self._events(graph, old, new, reason, past[1]) if self._core.features.recording else ([], [])
        inherited = lineage.joined(is_backward, [past], events + inner)
        for node in made:
            lineage.put(node, inherited)
        if new.owner and not made:
            # A merge with a forward node stays forward. A fused node that takes on a gradient is backward.
            own, is_another_output = lineage.of(new.owner), not graph.clients.get(new)
            is_backward = own[0] or is_backward if is_another_output else own[0] and is_backward
            lineage.put(new.owner, (is_backward, lineage.joined(False, [own, past])[1], own[2] | inherited[2]))
        return events

    def _events(
        self, graph: Graph, old: Variable, new: Variable, reason: Any, lines: Any
    ) -> tuple[list[Event], list[Event]]:
        """Those of this replacement, and those in the inner graph of what it replaces."""
        state = self.state
        if isinstance(reason, SequentialNodeRewriter) and state.grouped:
            events = state.grouped
            for event in events:
                event.lines = lines
        else:
            events = [Event(descriptions.rewrite_name(reason), old, new, graph, lines)]
        inner = []
        if old.owner and internals.inner_graph(old.owner.op) is not None:
            inner = list(itertools.takewhile(lambda event: event.graph_id != id(graph), reversed(state.recent)))
        state.recent.extend(events)
        if state.log is not None:
            state.log += events
        return events, inner

    def _undo(self, client: Apply, at: int) -> None:
        changes = self.state.changes
        if changes and changes[-1][0] is client and changes[-1][1] == at:
            for event in changes.pop()[2]:
                event.is_undone = True
        self.state.replacement = None, None, self.state.replacement[2]

    def _wrap_group(self, transform: Any) -> Any:
        """A group of rewrites gives only itself as the reason for a change."""

        def followed(group: Any, *args: Any, **kwargs: Any) -> Any:
            tracker = group.tracker
            if not self._core.features.recording or isinstance(tracker, _Spy):
                return transform(group, *args, **kwargs)
            group.tracker = spy = _Spy(tracker, [])
            try:
                return transform(group, *args, **kwargs)
            finally:
                group.tracker, self.state.grouped = tracker, spy.fired

        return followed


class _Spy(NamedTuple):
    """Stands for a group's tracker, and for each rewrite that the tracker returns."""

    real: Any
    fired: list[Event]

    def get_trackers(self, op: Any) -> list["_Spy"]:
        return [_Spy(rewriter, self.fired) for rewriter in self.real.get_trackers(op)]

    def transform(self, graph: Graph, node: Apply, **options: Any) -> Any:
        if result := self.real.transform(graph, node, **options):
            pairs = result.items() if isinstance(result, dict) else zip(node.outputs, result, strict=False)
            old, new = next((pair for pair in pairs if not isinstance(pair[0], str)), (node.outputs[0], None))
            self.fired.append(Event(descriptions.rewrite_name(self.real), old, new, graph, ()))
        return result

    def __hash__(self) -> int:
        return hash(self.real)  # a group that is being profiled counts by rewrite

    def __eq__(self, other: object) -> bool:
        return self.real is other

    def __str__(self) -> str:
        return str(self.real)


def _ancestors(variables: list[Variable], stops: Any) -> tuple[list[Apply], set[Variable]]:
    """The nodes behind `variables` as far as those where `stops`, and the variables where it did."""
    nodes: dict[Apply, None] = {}
    ends = set()
    for variable in variables:
        if stops(variable):
            ends.add(variable)
        elif variable.owner and variable.owner not in nodes:
            nodes[variable.owner] = None
            variables += variable.owner.inputs
    return list(nodes), ends


def _dies_with(graph: Graph, variable: Variable) -> bool:
    return len(graph.clients.get(variable, ())) == 1
