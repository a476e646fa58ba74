"""Records what each module and parameter of your model does in each minibatch. `analysis` reads what it stores.

Example:

    import tracer

    tracer.set_trace_level(1000)
    train()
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
