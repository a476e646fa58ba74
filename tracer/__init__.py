"""Streams what every node of a training graph does to a collector.

import tracer
tracer.set_trace_level(1000)
"""

from tracer.api import (
    bisect_rewrites,
    configure,
    current_run,
    debug_model,
    expect_shape,
    finish,
    flush,
    gradcheck,
    jax_jit,
    log,
    mark_gaps,
    node,
    register_op_hook,
    save_graph,
    set_checked_mode,
    set_graph_recording,
    set_node_costs,
    set_node_timing,
    set_trace_level,
    step,
    watch,
)
from tracer.errors import AlarmError

__all__ = [
    "AlarmError",
    "bisect_rewrites",
    "configure",
    "current_run",
    "debug_model",
    "expect_shape",
    "finish",
    "flush",
    "gradcheck",
    "jax_jit",
    "log",
    "mark_gaps",
    "node",
    "register_op_hook",
    "save_graph",
    "set_checked_mode",
    "set_graph_recording",
    "set_node_costs",
    "set_node_timing",
    "set_trace_level",
    "step",
    "watch",
]
