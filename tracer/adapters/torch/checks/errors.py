"""Finds the autograd node that failed, after the engine has given up."""

import traceback

from tracer.adapters.torch import internals
from tracer.adapters.torch.backward_timing import walk_graph


def failed_node(error: BaseException, roots: list[internals.GraphNode]) -> internals.GraphNode:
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
