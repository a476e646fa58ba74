"""Finds what a pass did to a graph by comparing the graph with its last state, so that no way of editing is missed."""

import itertools
import json
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from tracer.adapters.torch.records import lineage, words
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
    """A node as it was. FX gives a node new `args` and `kwargs` at each edit, so their identity tells of one."""

    node: Node
    target: Any
    args: Any
    kwargs: Any
    call: words.Call
    inputs: tuple[Key, ...]


Shots = dict[Key, _Shot]


class Follower:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self._shots = _shoot(module, {})

    def has(self, graph: Any) -> bool:
        """Patterns also rewrite small graphs of their own."""
        return any(graph is inner.graph for _, inner in graph_modules(self.module))

    def changes(self) -> list[Change]:
        """Those since the last call. The nodes that they made or edited get them in their lineage."""
        before, after = self._shots, _shoot(self.module, self._shots)
        self._shots = after
        if len(before) == len(after) and all(a is b for a, b in zip(before.values(), after.values(), strict=True)):
            return []
        if any(shot.node.name != name for (_, name), shot in before.items()):
            after = self._shots = _shoot(self.module, {})  # a new name leaves its clients' `args` as they were
        return _Comparison(before, after).changes


def graph_modules(module: GraphModule) -> list[tuple[str, GraphModule]]:
    return [(path, inner) for path, inner in module.named_modules() if isinstance(inner, GraphModule)]


def _shoot(module: GraphModule, last: Shots) -> Shots:
    shots = {}
    for path, inner in graph_modules(module):
        for node in inner.graph.nodes:
            shot = last.get(key := (path, node.name))
            if not (shot and shot.args is node.args and shot.kwargs is node.kwargs and shot.target is node.target):
                call = words.call_of(node)
                shot = _Shot(
                    node, node.target, node.args, node.kwargs, call, tuple((path, n.name) for n in call.inputs)
                )
            shots[key] = shot
    return shots


class _Comparison:
    def __init__(self, before: Shots, after: Shots) -> None:
        self.changes: list[Change] = []
        self._before, self._after = before, after
        # A subgraph that comes or goes as a whole is a part of the change of its op.
        paths = {path for path, _ in before} & {path for path, _ in after}
        self._gone = {key: None for key in before if key not in after and key[0] in paths}
        self._made = {key: None for key in after if key not in before and key[0] in paths}
        self._explained: set[Key] = set()
        kept = [key for key in after if key in before]
        for (old, new), clients in self._replacements(kept).items():
            self._add(old, new, clients)
        for key in reversed(self._gone):
            if key not in self._explained:
                self._add(key, None)
        for key in reversed(self._made):
            if key not in self._explained:
                self._add(None, key)
        order = zip((key for key in before if key in after), kept, strict=True)
        if not self.changes and (moved := next((new for old, new in order if old != new), None)):
            self._add(moved, moved, new_text="(moved, as later nodes may be)")

    def _replacements(self, kept: list[Key]) -> dict[tuple[Key, Key], list[Key]]:
        """Each with the nodes that took the new value. A node that was edited in place replaces itself."""
        found: dict[tuple[Key, Key], list[Key]] = {}
        for key in kept:
            old, new = self._before[key], self._after[key]
            if old is new:
                continue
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
    if shot is None or words.is_leaf(shot.node) or (depth < _TREE_DEPTH and key not in changed):
        return key[1]
    if not depth:
        return f"{shot.call.op}(...)"
    parts = _filled(shot.call.arguments, shot.inputs, lambda part: _text(part, shots, changed, depth - 1))
    return f"{shot.call.op}({parts})"[:_MAX_TEXT]


def _filled(arguments: str, inputs: Iterable[Key], describe: Callable[[Key], str]) -> str:
    text, *rest = arguments.split(words.HOLE)
    for key, tail in zip(inputs, rest, strict=True):
        if len(text) > _MAX_TEXT:
            break
        text += describe(key) + tail
    return text


def _plain(key: Key, shots: Shots, depth: int) -> Row:
    node, call, inputs = shots[key].node, shots[key].call, shots[key].inputs
    plain: Row = dict(op=call.op, type=next(iter(words.types_of(node)), ""))
    if not words.is_leaf(node):
        plain["signature"] = call.signature()[:_MAX_TEXT]
    if depth and inputs:
        # In the middle of a pass, a node may still name one that is gone.
        plain["inputs"] = [_plain(part, shots, depth - 1) for part in inputs[:_MAX_TREE_INPUTS] if part in shots]
    if call.value:
        plain["value"] = call.value
    return plain
