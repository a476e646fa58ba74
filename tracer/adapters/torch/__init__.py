"""PyTorch: module calls and parameters are nodes."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.gradients import Gradients
from tracer.adapters.torch.loop import Loop
from tracer.adapters.torch.modules import ModuleHooks
from tracer.adapters.torch.parameters import Parameters
from tracer.core import source
from tracer.core.adapter import Adapter
from tracer.core.calls import Call
from tracer.core.nodes import Node
from tracer.core.recorder import Recorder
from tracer.core.steps import Step
from tracer.protocol.tables import FORWARD

_MAX_SEARCHED_OPS = 200

source.add_library(torch.__file__)


class TorchAdapter(Adapter):
    tensors = (torch.Tensor,)
    records = (torch.distributions.Distribution,)

    def __init__(self, recorder: Recorder, watched: Callable[[Any], str | None]) -> None:
        self._recorder = recorder
        self._gradients = Gradients(recorder)
        self._parameters = Parameters(recorder, self._gradients)
        self._loop = Loop(recorder, self._gradients, self._parameters)
        self.modules = ModuleHooks(recorder, self._gradients, self._parameters, self._loop, watched)
        self._graphs_before = internals.count_compiled_graphs()
        self._was_traced = False
        self._installed: dict[Any, list[Any]] = {}

    def apply(self) -> None:
        recorder = self._recorder
        for probe, wanted in ((self._loop, not recorder.closed), (self.modules, recorder.tracing)):
            if wanted and probe not in self._installed:
                self._installed[probe] = probe.install()
            elif not wanted:
                for handle in self._installed.pop(probe, ()):
                    handle.remove()
        if not (recorder.tracing and recorder.settings.level):
            self._parameters.forget_all()
            self._gradients.remove_leaf_hooks()

    def renamed(self, model: Any) -> None:
        if isinstance(model, torch.nn.Module):
            self.modules.models.forget(model)

    def output(self, call: Call, position: int, index: int, tensor: torch.Tensor) -> None:
        recorder, step = self._recorder, call.step
        recorder.value(step, call.node, position, FORWARD, index, tensors.read(tensor, step.level, 1.0, recorder.skip))
        if tensor.requires_grad and torch.is_grad_enabled():
            self._gradients.watch(call, index, tensor)

    def produced(self, producers: dict[Hashable, Any], tensor: torch.Tensor, node: Node) -> None:
        if not tensor.requires_grad:
            super().produced(producers, tensor, node)
        elif (graph_node := tensors.graph_node_of(tensor)) is not None:
            producers[graph_node._sequence_nr(), tensor.output_nr] = node

    def sources(self, producers: dict[Hashable, Any], tensor: torch.Tensor) -> Iterable[Node]:
        """Looks through the ops between two modules, such as a residual sum."""
        found = list(super().sources(producers, tensor))
        edges = [(tensors.graph_node_of(tensor), tensor.output_nr)]
        for graph_node, slot in edges:
            if graph_node is None:
                continue
            if node := producers.get((graph_node._sequence_nr(), slot)):
                found.append(node)
            elif len(edges) < _MAX_SEARCHED_OPS:
                edges += [edge for edge in graph_node.next_functions if edge not in edges]
        return found

    def end_step(self, step: Step) -> None:
        self._loop.release(step)
        # No hook fires in a compiled region. Its signs are a new graph, or training with no model in sight.
        graphs = internals.count_compiled_graphs()
        is_blind = step.has_backward and not step.calls and self._was_traced
        if self._recorder.tracing and (graphs > self._graphs_before or (graphs and is_blind)):
            self.modules.note_compiled()

    def begin_step(self) -> None:
        self._was_traced = self._recorder.tracing
        self._gradients.remove_leaf_hooks()
        self._parameters.begin_step()
        self.modules.recomputation.begin_step()
