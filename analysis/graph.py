"""A graph in memory, wherever it was read from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

from numpy.typing import NDArray

from analysis.errors import NotFound, near


class Output(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...]
    """None is an axis whose size varies."""

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


def parse_output(text: str) -> Output:
    dtype, _, sizes = text.rstrip("]").partition("[")
    return Output(dtype, tuple(None if size == "?" else int(size) for size in sizes.replace(",", " ").split()))


@dataclass
class Node:
    name: str
    kind: str
    op: str | None = None
    position: int | None = None
    """None for a module that only holds others, or whose call never ended."""
    module: str | None = None
    parent: str | None = None
    inputs: list[str] = field(default_factory=list)
    clients: list[str] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    file: str | None = None
    line: int | None = None


class Graph:
    """`nodes` maps names to nodes, in the order of execution. `print` gives the tree."""

    def __init__(self, title: str, nodes: Iterable[Node]) -> None:
        self.title = title
        self.nodes = {node.name: node for node in nodes}
        self.parameters: dict[str, NDArray[Any]] = {}
        self.buffers: dict[str, NDArray[Any]] = {}
        self._children: dict[str | None, list[Node]] = defaultdict(list)
        listed = list(self.nodes.values())
        for node in listed:
            self._attach(node)
        for node in listed:
            for name in node.inputs:
                if name in self.nodes:
                    self.nodes[name].clients.append(node.name)
        if sum(1 for _ in self.walk()) < len(self.nodes):
            raise ValueError(f"{title} is damaged: a node lies within itself")

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes):,} nodes, from {self.title}>"

    def __str__(self) -> str:
        from analysis.graph_text import tree_lines
        from analysis.graph_view import View

        return "\n".join(tree_lines(View(self)))

    def node(self, key: str | int) -> Node:
        """Returns a node by its name or its position. Where steps differ, a position is that of the first node to have
        it.

        Example:

            graph.node("Net.head").inputs
        """
        if not isinstance(key, str | Integral):
            raise TypeError(f"a node is given by its name or its position, not {key!r:.100}")
        if isinstance(key, str) and key.isdecimal() and key not in self.nodes:
            key = int(key)
        if isinstance(key, str):
            if key not in self.nodes:
                raise NotFound(f"{self.title} has no node {key!r}. {near(key, self.nodes)}")
            return self.nodes[key]
        for node in self.nodes.values():
            if node.position == key:
                return node
        last = max((node.position or 0 for node in self.nodes.values()), default=0)
        raise NotFound(f"{self.title} has no node at position {key}. Its last is at {last}.")

    def children(self, key: Node | str | int | None) -> list[Node]:
        """Returns the nodes directly inside a node. For None, it returns the outermost nodes.

        Example:

            [node.name for node in graph.children("Net")]
        """
        name = None if key is None else (key if isinstance(key, Node) else self.node(key)).name
        return self._children.get(name, [])

    def walk(self) -> Iterator[tuple[Node, int]]:
        """Each node before its children, with its depth.

        Example:

            for node, depth in graph.walk():
                print("  " * depth + node.name)
        """
        stack = [(node, 0) for node in reversed(self.children(None))]
        while stack:
            node, depth = stack.pop()
            yield node, depth
            stack += [(child, depth + 1) for child in reversed(self.children(node.name))]

    def _attach(self, node: Node) -> None:
        """A parent that never ran, such as a ParameterList, is made up from its name."""
        while node.parent is not None and node.parent not in self.nodes:
            name, path = node.parent, node.module or ""
            if node.kind == "module":
                path = path.rpartition(".")[0]
            self._children[name].append(node)
            node = self.nodes[name] = Node(name, "module", module=path, parent=name.rpartition(".")[0] or None)
        self._children[node.parent].append(node)
