"""What the module hooks do while Dynamo traces them: they mark each call's two ends in the graph, if it is ours."""

import threading
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx.node import has_side_effect

from tracer.adapters.torch import internals
from tracer.guard import current_session

KEY = "nodetrace"
"""In a marker's `meta`, its `Mark`; or the name of an op inside which calls cannot be marked."""


class _Compilation(threading.local):
    mark: Any = None
    """Set while Dynamo compiles a traced variant on this thread."""


compilation = _Compilation()


@has_side_effect
def marker(*outputs: torch.Tensor) -> None:
    """Stands in the graph, and is taken out before any backend sees it."""


def entry(module: torch.nn.Module) -> None:
    if is_dynamo_compiling():
        internals.comptime()(_at_compile_time)


def exit(module: torch.nn.Module, result: object) -> None:
    if is_dynamo_compiling():
        internals.comptime()(_at_compile_time)


def _at_compile_time(context: Any) -> None:
    if compilation.mark:
        compilation.mark(context)


def leave_graph() -> None:
    """Has the optimizer's hooks run eagerly. PyTorch's own optimizers break the graph at their `step` anyway."""
    if is_dynamo_compiling():
        internals.comptime()(_break_if_allowed)


def log_outside_graph() -> None:
    """For `tracer.log` in a compiled function. While a run is armed, it ends the graph, as `print` does."""
    if is_dynamo_compiling():
        internals.comptime()(_break_to_log)


def _break_to_log(context: Any) -> None:
    session = current_session()
    if not (session and session.core.features.is_armed):
        return
    if internals.may_break_graph(context):
        internals.never_compile_caller(context)
        context.graph_break("tracer.log stores its numbers")
    session.core.scalars.refuse(
        "its numbers", "fullgraph=True allows no graph break. Return them, and log them outside"
    )


def _break_if_allowed(context: Any) -> None:
    if internals.may_break_graph(context):
        context.graph_break("nodetrace counts the optimizer's update")
