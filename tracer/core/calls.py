"""The calls in progress on each thread."""

import threading
from types import FrameType
from typing import Any

from tracer.core.nodes import Node
from tracer.core.steps import Step


class Call:
    """One execution of a node."""

    __slots__ = (
        *("backward_position", "began_ns", "children_ns", "end_sequence", "facts", "frame"),
        *("node", "owner", "parent", "position", "scope", "sequence", "start_ns", "step"),
        *("__weakref__", "inputs", "line"),
    )
    start_ns: int
    facts: dict[str, Any]
    """The row for `nodes`, if this is the node's first call."""
    position: int
    inputs: dict[str, Any]
    line: tuple[str | None, int | None]
    """This and `inputs` are set only for observers."""

    def __init__(self, node: Node, step: Step, parent: "Call | None", owner: int, frame: FrameType | None) -> None:
        self.node = node
        self.step = step
        self.parent = parent
        self.owner = owner
        """The `id` of what was called."""
        self.frame = frame
        """The frame that makes the call, if it may end without telling us."""
        self.scope: Any = parent.scope if parent else None
        """The adapter's own record of the model that is running."""
        self.sequence = self.end_sequence = -1
        """Where the framework's tape stood when the call began and ended."""
        self.began_ns = 0
        self.children_ns = 0
        self.backward_position = -1


class Lane:
    """One thread's state."""

    __slots__ = ("is_aside", "ops", "own_ns", "tape", "top")

    def __init__(self) -> None:
        self.top: Call | None = None
        self.own_ns = 0
        """The time spent in the tracer so far, which node times leave out."""
        self.tape: Any = None
        self.ops: Any = None
        self.is_aside = False
        """Whether an observer's code is running."""

    def innermost(self, frame: FrameType | None) -> Call | None:
        """The call that `frame` runs in. Forgets calls that a KeyboardInterrupt ended, since no hook reports it."""
        top = self.top
        while top and top.frame:
            wanted, seen = top.frame, frame
            while seen and seen is not wanted:
                seen = seen.f_back
            if seen:
                break
            top.frame = None
            top = self.top = top.parent
        return top


class Lanes(threading.local):
    def __init__(self) -> None:
        self.lane = Lane()
