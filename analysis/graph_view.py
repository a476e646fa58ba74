"""The part of a graph that is shown: what the globs choose, folded at a depth."""

import re
from collections import Counter
from collections.abc import Sequence

from analysis.errors import NotFound, near
from analysis.graph import Graph, Node
from tracer.protocol import globs

_SHOWN_CALLS = 3


def _resolved(graph: Graph, pattern: str) -> str:
    """A ModuleList is never called and so is no node: its name stands for what it holds."""
    for candidate in (pattern, f"{pattern}.*"):
        if any(globs.matches(name, [candidate]) for name in graph.nodes):
            return candidate
    raise NotFound(f"{graph.title} has no node {pattern!r}. {near(pattern, graph.nodes)}")


class View:
    def __init__(
        self,
        graph: Graph,
        depth: int | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        folds_calls: bool = True,
    ) -> None:
        """A node that is included brings its ancestors, and one that is excluded takes its children with it."""
        include, exclude = ([_resolved(graph, pattern) for pattern in given] for given in (include, exclude))
        self.graph = graph
        self.shown: list[tuple[Node, int]] = []
        """Each node before its children, with its depth."""
        self.folded: Counter[str] = Counter()
        """How many hidden nodes lie within each shown one."""
        self.later_calls: Counter[str] = Counter()
        """How many hidden calls of the same thing follow each shown one."""
        self.stands_for: dict[str, str] = {}
        """For each node that is shown or folded, the shown one that it is, or is within."""
        walked = list(graph.walk())
        chosen: set[str | None] = set()
        for node, _ in reversed(walked):
            if not include or node.name in chosen or globs.matches(node.name, include):
                chosen |= {node.name, node.parent}
        calls: dict[tuple[str | None, str], list[str]] = {}
        repeated: set[str | None] = set()
        for node, level in walked:
            within = self.stands_for.get(node.parent or "")
            if (level and not within) or globs.matches(node.name, exclude):
                continue
            if within and (within != node.parent or node.name not in chosen or (depth is not None and level > depth)):
                self.stands_for[node.name] = within
                self.folded[within] += node.parent not in repeated
                if node.parent in repeated:
                    repeated.add(node.name)
            elif node.name in chosen:
                earlier = calls.setdefault((node.parent, re.sub(r"#\d+$", "", node.name)), [])
                if folds_calls and not include and len(earlier) >= _SHOWN_CALLS:
                    self.stands_for[node.name] = earlier[-1]
                    self.later_calls[earlier[-1]] += 1
                    repeated.add(node.name)
                else:
                    earlier.append(node.name)
                    self.stands_for[node.name] = node.name
                    self.shown.append((node, level))

    def edges(self) -> list[tuple[str, str]]:
        """From each input to its client. A folded node takes over the edges of what lies within it."""
        found = {}
        for node in self.graph.nodes.values():
            for name in node.inputs:
                source, client = self.stands_for.get(name), self.stands_for.get(node.name)
                if source and client and source != client:
                    found[source, client] = True
        return list(found)
