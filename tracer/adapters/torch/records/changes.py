"""Finds what a pass did to a graph by comparing the graph with its last state, so that no way of editing is missed."""

import itertools
import json
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from tracer.adapters.torch.records import descriptions, internals, lineage
from tracer.adapters.torch.records.lineage import Lineage
from tracer.core.rows import Row

Key = tuple[str, str]
"""The path of a node's subgraph, and its name. A copy of the graph has the same keys."""
_TREE_DEPTH = 3
_MAX_TREE_INPUTS = 8
_MAX_TEXT = 1000
_serials = itertools.count()


class Change(NamedTuple):
    """One value that was replaced, removed, added or moved."""

    serial: int
    old: str
    new: str
    replaced: str
    origin: Lineage


class _Shot(NamedTuple):
    """A node as it was."""

    node: Node
    target: Any
    call: descriptions.Call
    inputs: tuple[Key, ...]


Shots = dict[Key, _Shot]


class Follower:
    """It looks before and after each match of a pattern, so no Python code runs for an unchanged node."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self._shots: Shots = {}
        self._keys: dict[Node, Key] = {}
        self._nodes: dict[str, list[Node]] = {}
        self._states: dict[str, list[Any]] = {}
        """Those of a graph's nodes, end to end."""
        self._look()

    def has(self, graph: Any) -> bool:
        """Patterns also rewrite small graphs of their own."""
        return any(graph is inner.graph for _, inner in graph_modules(self.module))

    def changes(self) -> list[Change]:
        """Those since the last call. The nodes that they made or edited get them in their lineage."""
        before, old_nodes = self._shots, self._nodes
        dropped, touched = self._look()
        if not touched and old_nodes == self._nodes:
            return []
        # A subgraph that comes or goes as a whole is a part of the change of its op.
        paths = old_nodes.keys() & self._nodes.keys()
        comparison = _Comparison(
            before, self._shots, *([k for k in keys if k[0] in paths] for keys in (dropped, touched))
        )
        for path in sorted(paths) if not comparison.changes else ():
            for old, new in zip(old_nodes[path], self._nodes[path], strict=False):
                if old.name != new.name:
                    comparison.add_move((path, new.name))
                    break
        return comparison.changes

    def _look(self) -> tuple[list[Key], list[Key]]:
        """The keys of the nodes that are gone, and of those that are new or may be edited, in the graph's order."""
        old_nodes, old_states = self._nodes, self._states
        self._nodes = {path: list(inner.graph.nodes) for path, inner in graph_modules(self.module)}
        self._states = {path: _states(nodes) for path, nodes in self._nodes.items()}
        touched = [
            (path, node)
            for path, nodes in self._nodes.items()
            for node in _edited(old_nodes.get(path, []), old_states.get(path, []), nodes, self._states[path])
        ]
        if not touched and old_nodes == self._nodes:
            return [], []
        present = set(itertools.chain(*self._nodes.values()))
        left = list(itertools.filterfalse(present.__contains__, itertools.chain(*old_nodes.values())))
        if any(self._keys.get(node, (path, node.name)) != (path, node.name) for path, node in touched):
            # A new name leaves the `args` of the node's clients as they were.
            touched = [(path, node) for path, nodes in self._nodes.items() for node in nodes]
            left = list(self._keys)
        shots = self._shots = self._shots.copy()
        dropped = [self._keys.pop(node) for node in left]
        for key in dropped:
            shots.pop(key, None)
        for path, node in touched:
            call, self._keys[node] = descriptions.call_of(node), (path, node.name)
            shots[path, node.name] = _Shot(node, node.target, call, tuple((path, part.name) for part in call.inputs))
        return [key for key in dropped if key not in shots], [self._keys[node] for _, node in touched]


def _states(nodes: list[Node]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(internals.node_state, nodes)))


def _edited(old_nodes: list[Node], old_states: list[Any], nodes: list[Node], states: list[Any]) -> list[Node]:
    """New nodes too. By identity, since 2 equals 2.0, and comparing a symbolic size adds a guard."""
    if old_nodes == nodes and all(map(operator.is_, old_states, states)):
        return []
    width = len(states) // max(len(nodes), 1)
    was = dict(zip(old_nodes, zip(*[map(id, old_states)] * width, strict=True), strict=False))
    now = zip(*[map(id, states)] * width, strict=True)
    return list(itertools.compress(nodes, map(operator.ne, map(was.get, nodes), now)))


def graph_modules(module: GraphModule) -> list[tuple[str, GraphModule]]:
    return [(path, inner) for path, inner in module.named_modules() if isinstance(inner, GraphModule)]


class _Comparison:
    def __init__(self, before: Shots, after: Shots, dropped: list[Key], touched: list[Key]) -> None:
        self.changes: list[Change] = []
        self._before, self._after = before, after
        self._gone = dict.fromkeys(dropped)
        self._made = {key: None for key in touched if key not in before}
        self._explained: set[Key] = set()
        for (old, new), clients in self._replacements([key for key in touched if key in before]).items():
            self._add(old, new, clients)
        for key in reversed(self._gone):
            if key not in self._explained:
                self._add(key, None)
        for key in reversed(self._made):
            if key not in self._explained:
                self._add(None, key)

    def add_move(self, key: Key) -> None:
        self._add(key, key, new_text="(moved, as later nodes may be)")

    def _replacements(self, kept: list[Key]) -> dict[tuple[Key, Key], list[Key]]:
        """Each with the nodes that took the new value. A node that was edited in place replaces itself."""
        found: dict[tuple[Key, Key], list[Key]] = {}
        for key in kept:
            old, new = self._before[key], self._after[key]
            if new.node is not old.node:  # a copy may have lost its `meta`
                lineage.add(new.node, lineage.of(old.node))
            if old.target != new.target or old.call.arguments != new.call.arguments:
                found[key, key] = [key]
                continue
            for pair in zip(old.inputs, new.inputs, strict=True):
                if pair[0] != pair[1] and pair[0] in self._before and pair[1] in self._after:
                    found.setdefault(pair, []).append(key)
        return found

    def _add(self, old: Key | None, new: Key | None, clients: Collection[Key] = (), new_text: str = "") -> None:
        before, after = self._before, self._after
        gone, made = _ancestors(old, before, self._gone, old == new), _ancestors(new, after, self._made, old == new)
        self._explained.update(gone, made)
        sources = [before[key] for key in (old, *gone)] if old else [after[key] for key in made]
        origin = lineage.joined(lineage.of(shot.node) for shot in sources)
        old_text = _text(old, before, self._gone) if old else "nothing"
        new_text = new_text or (_text(new, after, self._made) if new else "nothing")
        replaced = json.dumps(_plain(old, before, _TREE_DEPTH) if old else dict(op="nothing", type=""))
        self.changes.append(change := Change(next(_serials), old_text, new_text, replaced, origin))
        inherited = origin._replace(events=origin.events | {change.serial})
        for key in made:
            lineage.add(after[key].node, inherited)
        if new and (not made or old == new):  # nothing new computes the value, so its clients keep the history
            heirs = [key for key in clients if after[key].node.op != "output"] or [new]
            for key in heirs:
                lineage.add(after[key].node, Lineage(inherited.events))


def _ancestors(root: Key | None, shots: Shots, among: Collection[Key], is_edited: bool) -> list[Key]:
    """`root` and what it is computed from, as far as those are `among` the given ones."""
    found: dict[Key, None] = {}
    keys = [] if root is None else list(shots[root].inputs) if is_edited else [root]
    for key in keys:
        if key in among and key not in found:
            found[key] = None
            keys += shots[key].inputs
    return list(found)


def _text(key: Key, shots: Shots, changed: Collection[Key], depth: int = _TREE_DEPTH) -> str:
    """An expression whose leaves are the names of nodes that stayed."""
    shot = shots.get(key)
    if shot is None or descriptions.is_leaf(shot.node) or (depth < _TREE_DEPTH and key not in changed):
        return key[1]
    if not depth:
        return f"{shot.call.op}(...)"
    parts = _filled(shot.call.arguments, shot.inputs, lambda part: _text(part, shots, changed, depth - 1))
    return f"{shot.call.op}({parts})"[:_MAX_TEXT]


def _filled(arguments: str, inputs: Iterable[Key], describe: Callable[[Key], str]) -> str:
    text, *rest = arguments.split(descriptions.HOLE)
    for key, tail in zip(inputs, rest, strict=True):
        if len(text) > _MAX_TEXT:
            break
        text += describe(key) + tail
    return text


def _plain(key: Key, shots: Shots, depth: int) -> Row:
    node, call, inputs = shots[key].node, shots[key].call, shots[key].inputs
    plain: Row = dict(op=call.op, type=next(iter(descriptions.types_of(node)), ""))
    if not descriptions.is_leaf(node):
        plain["signature"] = call.signature()[:_MAX_TEXT]
    if depth and inputs:
        # In the middle of a pass, a node may still name one that is gone.
        plain["inputs"] = [_plain(part, shots, depth - 1) for part in inputs[:_MAX_TREE_INPUTS] if part in shots]
    if call.value:
        plain["value"] = call.value
    return plain
