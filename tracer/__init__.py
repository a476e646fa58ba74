"""Streams what every node of a training graph does to a collector.

import tracer
tracer.set_trace_level(1000)
"""

from tracer.api import configure, current_run, finish, flush, node, set_node_timing, set_trace_level, step, watch

__all__ = ["configure", "current_run", "finish", "flush", "node", "set_node_timing", "set_trace_level", "step", "watch"]
