"""Finds the place of an exception that an op or a backward pass has raised."""

import traceback
from typing import Any

from tracer.adapters.torch import internals
from tracer.adapters.torch.backward_timing import walk_graph
from tracer.adapters.torch.checks import evidence
from tracer.adapters.torch.node_threads import NodeThreads
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks import Checks, describing, error_alarm, place_of
from tracer.checks.alarms import Place
from tracer.core import source
from tracer.core.assembly import Core


class ErrorNotes:
    """Adds a note to the program's exception, in any mode: which node raised it, and with what inputs."""

    def __init__(self, core: Core, common: Checks, node_threads: NodeThreads) -> None:
        self._core = core
        self._common = common
        self._node_threads = node_threads

    def note_op(self, error: BaseException, op_call: OpCall, operator: Operator, args: Any, kwargs: Any) -> None:
        alarm = error_alarm(error, op_call.place())
        self._common.note_error(error, evidence.attach(alarm, operator, args, kwargs, None, self._common.describe))

    def note_backward(self, error: Exception, roots: list[internals.GraphNode]) -> None:
        """For an error that no op raised, or whose op we did not see."""
        step, node = self._core.steps.current, _failed_node(error, roots)
        calls = [call for call in step.calls if call.end_sequence > call.sequence] if step else []
        place, details = None, []
        if node is None:  # the last call that the backward pass was seen to reach
            calls = sorted((call for call in calls if call.backward_position >= 0), key=lambda c: c.backward_position)
        else:
            sequence, thread = internals.sequence_of(node), self._node_threads.thread_of(node)
            is_own = thread is self._node_threads.caller  # another thread's numbers say nothing of the calls
            calls = [call for call in calls if is_own and call.sequence <= sequence < call.end_sequence]
            op_call = thread.ops and thread.ops.makers.maker_of(sequence)
            place = op_call.place("backward") if op_call else None
            gradients = internals.gradient_metadata_of(node)[:4]
            details = [("autograd node", node.name())]
            details += [("gradient", describing.form(str(m.dtype).removeprefix("torch."), m.shape)) for m in gradients]
        if place is None and calls:
            place = place_of(calls[-1], "backward")
        place = place or Place("/backward", None, "backward", *source.user_line(), "backward", 0)
        self._common.note_error(error, error_alarm(error, place, details))


def _failed_node(error: BaseException, roots: list[internals.GraphNode]) -> internals.GraphNode:
    """None if nothing tells."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(node := frame.f_locals.get("self"), internals.CustomBackward):
            return node
    # Otherwise autograd refused a saved tensor, because it was overwritten or freed. Reading it fails the same way.
    complaint = str(error)[:60]
    for _, node in walk_graph(roots)[0]:
        if _refusal(node).startswith(complaint):
            return node
    return None


def _refusal(node: internals.GraphNode) -> str:
    try:
        for name in internals.saved_tensor_names(node):
            getattr(node, name)
    except RuntimeError as refusal:
        return str(refusal)
    return "-"
