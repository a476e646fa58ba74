"""PyTorch: module calls, parameters and, on request, operations are nodes."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from numpy.typing import NDArray

from tracer.adapters.torch import direct, internals, tensors
from tracer.adapters.torch.checks import TorchChecks
from tracer.adapters.torch.clocks import Clocks
from tracer.adapters.torch.compiled.probe import Compiled, Parts
from tracer.adapters.torch.cuda_graphs import CudaGraphs
from tracer.adapters.torch.device import choice
from tracer.adapters.torch.device.inbox import Inbox
from tracer.adapters.torch.device.measuring import Measurer
from tracer.adapters.torch.gradients import Gradients
from tracer.adapters.torch.loop import Loop
from tracer.adapters.torch.modules import ModuleHooks
from tracer.adapters.torch.ops.boundaries import Boundaries
from tracer.adapters.torch.ops.follower import OpFollower
from tracer.adapters.torch.parameters import Parameters
from tracer.adapters.torch.records import Records
from tracer.adapters.torch.values import Values
from tracer.checks import Checks
from tracer.core import source
from tracer.core.adapter import Adapter
from tracer.core.calls import Call
from tracer.core.gaps import Mark
from tracer.core.nodes import Form, Node
from tracer.core.recorder import Recorder
from tracer.core.steps import Step
from tracer.protocol.tables import FORWARD

_MAX_SEARCHED_OPS = 200
_LONG_REST_STEPS = 8

source.add_library(torch.__file__)


class TorchAdapter(Adapter):
    tensors = (torch.Tensor,)
    records = (torch.distributions.Distribution,)

    def __init__(self, recorder: Recorder, checks: Checks, watched: Callable[[Any], str | None]) -> None:
        self._recorder = recorder
        self._inbox = Inbox(recorder)
        self._measurer = Measurer(recorder, self._inbox)
        self._values = Values(recorder, self._measurer)
        self._clocks = Clocks(recorder, self._inbox)
        self._gradients = Gradients(recorder, self._values)
        self._parameters = Parameters(recorder, self._values, self._gradients)
        self._loop = Loop(recorder, self._values, self._gradients, self._parameters)
        self.modules = ModuleHooks(recorder, self._gradients, self._parameters, self._loop, self._clocks, watched)
        self._checks = TorchChecks(recorder, checks, self.modules.models.alive, self._measurer, self._loop.threads)
        self._ops = OpFollower(recorder, self._gradients, self._loop, self.modules.recomputation, self._checks)
        self._loop.boundaries = self.modules.boundaries = Boundaries(recorder, self._ops, self._checks)
        self._cuda_graphs = CudaGraphs(recorder, self._values, self._measurer)
        self._compiled = Compiled(Parts(recorder, self.modules, self._values, self._gradients, self._checks, self._ops))
        self._graph_records = Records(recorder, self.modules.models)
        self._installed: dict[Any, list[Any]] = {}
        self._was_resting = False
        recorder.meter.include(self.modules, "enter")
        recorder.meter.include(recorder, "exit", when=_has_no_clock)
        recorder.meter.include(self.modules.boundaries, "after_call", when=lambda call, *_: not call.began_ns)
        recorder.meter.include(self._gradients, "record")

    def apply(self) -> None:
        recorder = self._recorder
        choice.serve_cpu(recorder)
        self.modules.sentry.stand_down()
        counts_steps = recorder.tracing or (recorder.is_armed and not recorder.closed)
        probes: dict[Any, bool] = dict.fromkeys([self._loop, self._cuda_graphs], counts_steps)
        probes[self.modules] = probes[self._compiled] = recorder.tracing
        for probe, wanted in probes.items():
            if wanted and probe not in self._installed:
                self._installed[probe] = probe.install()
            elif not wanted:
                for handle in self._installed.pop(probe, ()):
                    handle.remove()
        self.modules.sentry.follow()
        self._follow_rest()
        self._graph_records.apply()
        if not (recorder.observing or (recorder.tracing and recorder.settings.level) or self._values.captured):
            self._parameters.forget_all()
            self._gradients.remove_leaf_hooks()

    def _follow_rest(self) -> None:
        self._was_resting = self._recorder.is_resting
        self._ops.apply()
        if self._was_resting and _is_long_rest(self._recorder):
            self._parameters.forget_all()

    def renamed(self, model: Any) -> None:
        if isinstance(model, torch.nn.Module):
            self.modules.models.forget(model)

    def output(self, call: Call, position: int, index: int, tensor: torch.Tensor) -> None:
        if not self._values.record_directly(call.step, call.node, position, FORWARD, index, tensor, 1.0):
            self._values.record_output(call, position, index, tensor)
        if call.node.site.kind != "op" and tensor.requires_grad and torch.is_grad_enabled():
            self._gradients.watch(call, index, tensor)

    def to_array(self, tensor: torch.Tensor) -> NDArray[Any] | None:
        return tensors.array_of(tensor)

    def form(self, tensor: torch.Tensor) -> Form:
        return tensors.form_of(tensor)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def without_gradients(self) -> torch.no_grad:
        return torch.no_grad()

    def blame(self, error: BaseException) -> None:
        self._checks.sinks.exception(error)

    def mark_gaps(self, tensor: torch.Tensor, mark: Mark) -> bool:
        return self._checks.mark_gaps(tensor, mark)

    def produced(self, producers: dict[Hashable, Any], tensor: torch.Tensor, node: Node) -> None:
        if node.site.kind != "op" and any(maker.site.kind == "op" for maker in super().sources(producers, tensor)):
            return  # a module only hands on what an op made
        if not tensor.requires_grad or node.site.kind == "op":
            super().produced(producers, tensor, node)
        elif (graph_node := tensors.graph_node_of(tensor)) is not None:
            producers[internals.sequence_of(graph_node), tensor.output_nr] = node

    def anchor(self, tensor: torch.Tensor) -> Any:
        storage = tensors.storage_of(tensor)  # `swap_tensors` forbids weak references to the tensor itself
        return tensor if storage is None else storage

    def sources(self, producers: dict[Hashable, Any], tensor: torch.Tensor) -> Iterable[Node]:
        """Looks through the ops between two modules, such as a residual sum."""
        if found := list(super().sources(producers, tensor)):
            return found
        edges = [(tensors.graph_node_of(tensor), tensor.output_nr)]
        for graph_node, slot in edges:
            if graph_node is None:
                continue
            if node := producers.get((internals.sequence_of(graph_node), slot)):
                found.append(node)
            elif len(edges) < _MAX_SEARCHED_OPS:
                edges += [edge for edge in graph_node.next_functions if edge not in edges]
        return found

    def end_step(self, step: Step) -> None:
        self._loop.release(step)
        if self._recorder.checking:
            self._recorder.guarded("checked mode", self._checks.end_step, step)
        self._clocks.end_step()
        self._recorder.fetching(self._inbox.exchange)

    def fetch(self) -> bool:
        is_whole = self._inbox.exchange(wait=True)
        if not is_whole and self._recorder.is_closing:
            self._inbox.give_up("device hangs", "the GPU had not done its work when the time to finish ran out.")
        return is_whole

    def begin_step(self) -> None:
        recorder = self._recorder
        self.modules.sentry.follow()
        if recorder.is_resting != self._was_resting:
            self._follow_rest()
        direct.use_threads(torch.get_num_threads())
        self._gradients.usual_pass.clear()
        self._gradients.remove_leaf_hooks()
        self._measurer.begin_step()
        self._parameters.begin_step()
        self._checks.begin_step()
        self.modules.recomputation.begin_step()


def _has_no_clock(lane: Any, call: Call, *_: Any) -> bool:
    """Ops, functions and timed calls count the tracer's time themselves."""
    return call.node.site.kind == "module" and not call.began_ns


def _is_long_rest(recorder: Recorder) -> bool:
    """Whether hooking the parameters anew costs less than their idle hooks, and loses no gradient."""
    if recorder.steps.has_many_optimizers and not recorder.settings.budget:
        return False  # a GAN's generator gets its gradients in a step that does not call it
    return recorder.settings.every / recorder.budget.rate >= _LONG_REST_STEPS
