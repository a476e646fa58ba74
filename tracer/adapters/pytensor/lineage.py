"""Where each Apply node came from: the user's lines, `grad`, and the rewrites on the way.

It is kept in the node's tag, which PyTensor copies to clones. A pickle of it needs none of our code.
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

from tracer.adapters.pytensor import descriptions, internals
from tracer.adapters.pytensor.internals import Apply, Graph
from tracer.core import source

Line = tuple[str, int, str]
"""A file, a line, and the op that was written there."""
Lineage = tuple[bool, tuple[Line, ...], frozenset[Any]]
"""Whether it came from `grad`, its lines, and its rewrite events."""
NONE: Lineage = False, (), frozenset()
_MAX_LINES = 16
_FRAMEWORKS = ("/pymc/", "/functools.py")


def of(node: Apply | None) -> Lineage:
    if node is None:
        return NONE
    found: Lineage | None = getattr(node.tag, "nodetrace", None)
    return found or _from_trace(node)


def put(node: Apply, lineage: Lineage) -> None:
    node.tag.nodetrace = lineage


def joined(is_backward: bool, lineages: Iterable[Lineage], events: Iterable[Any] = ()) -> Lineage:
    lines: dict[Line, None] = {}
    all_events = frozenset(events)
    for _, own_lines, own_events in lineages:
        lines.update(dict.fromkeys(own_lines))
        all_events |= own_events
    return is_backward, tuple(lines)[:_MAX_LINES], all_events


def own_first(node: Apply, lines: tuple[Line, ...]) -> tuple[Line, ...]:
    """Of the lines that went into a node, those where its own op was written say most."""
    op = descriptions.op_name(node.op)
    return tuple(sorted(lines, key=lambda line: line[2] != op))


def spread_backward(graph: Graph) -> None:
    """What is computed from a gradient, as an update is, belongs to the backward pass too."""
    for node in graph.toposort():
        own = of(node)
        put(node, (own[0] or any(of(variable.owner)[0] for variable in node.inputs), *own[1:]))


def mark_as_gradient(node: Apply) -> None:
    """For a node that is being made inside `grad`. It gets the lines of the node whose derivative it is."""
    function, variable = internals.GRADIENT_OF_NODE
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    _, lines, events = of(frame.f_locals[variable] if frame else None)
    put(node, (True, tuple((file, line, descriptions.op_name(node.op)) for file, line, _ in lines), events))


def _from_trace(node: Apply) -> Lineage:
    """PyTensor notes the stack where each variable was made. That serves graphs from before we were armed too."""
    stacks = getattr(node.outputs[0].tag, "trace", None) if node.outputs else None
    is_backward, place = _read_stack(tuple(stacks[0])) if stacks else (False, None)
    return is_backward, ((*place, descriptions.op_name(node.op)),) if place else (), frozenset()


@functools.lru_cache(4096)
def _read_stack(frames: tuple[Any, ...]) -> tuple[bool, tuple[str, int] | None]:
    own = [frame for frame in frames if not source.is_library(frame[0])]
    written = [frame for frame in own if not any(part in frame[0] for part in _FRAMEWORKS)] or own
    return any(frame[2] == internals.GRADIENT_OF_NODE[0] for frame in frames), written[-1][:2] if written else None
