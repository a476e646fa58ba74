"""Builds the parts of the adapter that read tensors and keep time, from the bottom."""

from collections.abc import Callable

from torch.nn import Module

from tracer.adapters.torch.clocks import Clocks
from tracer.adapters.torch.device.inbox import Inbox
from tracer.adapters.torch.device.measuring import Measurer
from tracer.adapters.torch.gradients import Gradients
from tracer.adapters.torch.models import Models
from tracer.adapters.torch.node_threads import NodeThreads
from tracer.adapters.torch.parameters import Parameters
from tracer.adapters.torch.passes import BackwardPasses
from tracer.adapters.torch.recomputation import Recomputation
from tracer.adapters.torch.values import Values
from tracer.core.assembly import Core


class Parts:
    """What the hooks, the dispatch mode and the compiled regions all record with."""

    def __init__(self, core: Core, watched_name: Callable[[Module], str | None]) -> None:
        self.core = core
        self.inbox = Inbox(core)
        self.measurer = Measurer(core, self.inbox)
        self.values = Values(core, self.measurer)
        self.passes = BackwardPasses(NodeThreads(core.threads.current))
        self.clocks = Clocks(core, self.inbox, self.passes)
        self.gradients = Gradients(core, self.values)
        self.parameters = Parameters(core, self.values, self.gradients)
        self.models = Models(core.names, watched_name, self.parameters.forget, core.steps.number)
        self.recomputation = Recomputation(core, self.gradients, self.passes)
