"""Where a node came from. It is kept in the node's `meta`, which PyTorch copies from graph to graph."""

from collections.abc import Iterable
from typing import NamedTuple

from torch.fx import Node

from tracer.adapters.torch.records import descriptions, internals

_KEY = "nodetrace_lineage"
_MAX_LINES = 16


class Lineage(NamedTuple):
    events: frozenset[int] = frozenset()
    lines: tuple[descriptions.Line, ...] = ()
    module_ids: tuple[str, ...] = ()
    is_backward: bool = False


def of(node: Node) -> Lineage:
    module_ids = tuple(internals.module_ids(node))
    own = Lineage(frozenset(), descriptions.lines_of(node), module_ids, internals.is_backward(node))
    # An input of the backward graph shares the `meta` of the forward node whose value it is.
    kept = Lineage(*node.meta.get(_KEY, ()))
    return joined([own, kept._replace(events=frozenset()) if node.op == "placeholder" else kept])


def add(node: Node, inherited: Lineage) -> None:
    node.meta[_KEY] = tuple(joined([of(node), inherited]))  # plain, as a graph's pickle must open without us


def joined(parts: Iterable[Lineage]) -> Lineage:
    """The first part that has a line, or a module, gives it."""
    parts = list(parts)
    return Lineage(
        frozenset().union(*(part.events for part in parts)),
        tuple(dict.fromkeys(line for part in parts for line in part.lines))[:_MAX_LINES],
        next((part.module_ids for part in parts if part.module_ids), ()),
        any(part.is_backward for part in parts),
    )
