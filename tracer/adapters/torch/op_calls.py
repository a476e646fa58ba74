"""One forward op's place in the program, and the way back to it from its autograd node."""

import sys
from types import CodeType
from typing import Any

import torch

from tracer.adapters.torch import internals
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Place
from tracer.core import source
from tracer.core.calls import Call
from tracer.core.makers import Makers


class OpCall:
    """Cheap to make: its name is spelled only for an alarm."""

    __slots__ = ("builds_graph", "file", "line", "op", "parent", "phase", "position", "repeat")

    def __init__(self, parent: Call | None, op: str, repeat: int, frame: Any, position: int, phase: str) -> None:
        self.parent = parent
        self.op = op
        self.repeat = repeat
        self.file: str | None = frame and frame.f_code.co_filename
        self.line: int | None = frame and frame.f_lineno
        self.position = position
        self.phase = phase
        self.builds_graph = False

    def place(self, phase: str | None = None) -> Place:
        node, module = (self.parent.node.name, self.parent.node.site.module) if self.parent else ("", None)
        name = f"{node}/{self.op}" + (f"#{self.repeat + 1}" if self.repeat else "")
        return Place(name, module, self.op, self.file, self.line, phase or self.phase, self.position)


class ThreadOps:
    """One thread's ops."""

    def __init__(self) -> None:
        self.makers = Makers[OpCall]()
        self.sequence = internals.next_sequence()
        self.last_op = ""
        self.is_updating = False
        self.unhooked: tuple[Call, list[Any]] | None = None
        """The last op node and weak references to its outputs, which get their autograd node only after we return."""

    def claim(self, op_call: OpCall, sequence: int, operator: Operator, args: Any) -> None:
        """Autograd makes an op's node just before the op reaches us."""
        self.makers.mark(sequence - 1, op_call)
        # An in-place op on a view gets two more nodes afterwards.
        is_in_place = operator.written and isinstance(args[0], torch.Tensor)
        in_place_on_view = is_in_place and internals.base_of(args[0]) is not None
        self.sequence = sequence + 2 if in_place_on_view and torch.is_grad_enabled() else sequence
        op_call.builds_graph = True

    def call_in_backward(
        self, operator: Operator, graph_node: Any, recomputed: Call | None, engine: CodeType | None, position: int
    ) -> OpCall:
        """A derivative has the place of its forward op. The user's own code in a backward pass has its own."""
        is_leaf = type(graph_node) is internals.AccumulateGrad
        made = None if is_leaf else self.makers.maker_of(internals.sequence_of(graph_node))
        if frame := source.user_frame(sys._getframe(), boundary=engine):
            phase = "forward" if recomputed or torch.is_grad_enabled() else "backward"
            return OpCall(recomputed or (made.parent if made else None), operator.name, 0, frame, position, phase)
        if recomputed or made is None:
            op_call = OpCall(recomputed, operator.name, 0, source.user_frame(sys._getframe()), position, "backward")
            if recomputed:
                op_call.phase, (op_call.file, op_call.line) = "forward", recomputed.node.source
            return op_call
        op_call = OpCall(made.parent, made.op, made.repeat, None, made.position, "backward")
        op_call.file, op_call.line = made.file, made.line
        return op_call
