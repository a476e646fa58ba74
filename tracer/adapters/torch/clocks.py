"""Chooses a step's clock, the host's or that of the model's device, and writes the times that come later."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from tracer.adapters.torch import accelerator
from tracer.adapters.torch.backward_timing import Stopwatch, write_rows
from tracer.adapters.torch.device.inbox import Inbox
from tracer.adapters.torch.device.timeline import Spent, Timeline
from tracer.adapters.torch.node_threads import graph_nodes
from tracer.adapters.torch.passes import BackwardPasses
from tracer.core.assembly import Core
from tracer.core.calls import Step
from tracer.core.threads import ThreadState
from tracer.protocol.tables import BACKWARD


class Clocks:
    """The hooks call it in a step that is timed: before each outermost call, and around each backward pass."""

    def __init__(self, core: Core, inbox: Inbox, passes: BackwardPasses) -> None:
        self._core = core
        self._inbox = inbox
        self._passes = passes
        self._backward_times: Spent = {}

    def before_outermost(self, thread: ThreadState, step: Step, tensors: Iterable[object]) -> None:
        """The first of the step's calls that has a tensor on a device makes that device's clock the step's."""
        thread.makers.begin(step)
        first = next((tensor for tensor in tensors if isinstance(tensor, torch.Tensor)), None)
        if first is None or step.device_clock or self._inbox.is_given_up:
            return
        if first.device.type in accelerator.TYPES:
            step.time_with(Timeline(first.device, partial(write_rows, self._core.writer, step)))

    def before_backward(self, step: Step, roots: Any, is_nested: bool, builds_graph: bool, is_partial: bool) -> None:
        thread = self._core.threads.current
        paused_ns = thread.program_ns()
        if not is_nested:
            node_threads = self._passes.node_threads
            self._passes.time_with(Stopwatch(self._core, node_threads, self._backward_times, step, builds_graph))
        stopwatch = self._passes.stopwatch()
        if stopwatch:
            stopwatch.credit_running_node()
            stopwatch.hook(graph_nodes(roots), every_node=is_partial)
            thread.resume(paused_ns)
            stopwatch.credit(None)

    def write_backward_times(self, step: Step) -> None:
        write_rows(self._core.writer, step, self._backward_times, BACKWARD)

    def end_step(self, step: Step) -> None:
        self.write_backward_times(step)
        if isinstance(step.device_clock, Timeline):
            self._inbox.send(step.device_clock)
            step.time_with(None)
