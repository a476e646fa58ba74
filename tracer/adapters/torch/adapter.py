"""Builds the PyTorch adapter, and installs the hooks that the settings need."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from tracer.adapters.torch import direct, internals, stacks, tensors
from tracer.adapters.torch.checks.checker import Checker
from tracer.adapters.torch.checks.rule import Rule
from tracer.adapters.torch.compiled.context import Context
from tracer.adapters.torch.compiled.loader import Loader
from tracer.adapters.torch.cuda_graphs import CudaGraphs
from tracer.adapters.torch.device import choice
from tracer.adapters.torch.hooks.boundaries import Boundaries
from tracer.adapters.torch.hooks.loaders import install_loader_hook
from tracer.adapters.torch.hooks.module_calls import ModuleCalls
from tracer.adapters.torch.hooks.modules import ModuleHooks
from tracer.adapters.torch.hooks.training import TrainingHooks
from tracer.adapters.torch.metrics.events import Metrics
from tracer.adapters.torch.ops.follower import OpFollower
from tracer.adapters.torch.parts import Parts
from tracer.adapters.torch.patch import Removable
from tracer.adapters.torch.records import Records
from tracer.checks import Checks
from tracer.core.adapter import Adapter, Stack
from tracer.core.assembly import Core
from tracer.core.calls import Call, Step
from tracer.core.gaps import Mark
from tracer.core.nodes import Form, Node
from tracer.core.scalars import Number

Install = Callable[[], list[Removable]]
_MAX_SEARCHED_OPS = 200
_LONG_SKIP_STEPS = 8


class TorchAdapter(Adapter):
    """The session makes one for each run, as soon as the program has imported torch."""

    tensors = (torch.Tensor,)
    records = (torch.distributions.Distribution,)

    def __init__(
        self,
        core: Core,
        checks: Checks,
        watched_name: Callable[[torch.nn.Module], str | None],
        begin_new_run: Callable[[], Core],
    ) -> None:
        """`begin_new_run` ends this run, and returns the core of a new one with the same settings."""

        def calls_of_new_run() -> ModuleCalls:
            successor = begin_new_run().adapters.by_name["torch"]
            assert isinstance(successor, TorchAdapter)
            return successor.modules.calls

        self._core = core
        self._parts = parts = Parts(core, watched_name)
        self.models = parts.models
        self._checker = Checker(parts, checks)
        self._metrics = Metrics(parts)
        self._ops = OpFollower(parts, self._checker, self._metrics.costs)
        boundaries = Boundaries(core, self._ops, self._checker, self._metrics)
        self.modules: ModuleHooks = ModuleHooks(
            core, parts.passes, partial(ModuleCalls, parts, boundaries, calls_of_new_run)
        )
        self._graph_records = Records(core, parts.models)
        self._for_counting_steps: list[Install] = [
            TrainingHooks(parts, boundaries, self.modules).install,
            self._metrics.gradient_norms.install,
            partial(install_loader_hook, core, self._checker),
            CudaGraphs(core, parts.values, parts.measurer).install,
        ]
        self._for_nodes: list[Install] = [
            self.modules.switch.install,
            Loader(Context(core, parts, self.modules.calls, self._checker, self._ops)).install,
        ]
        self._installed: dict[Install, list[Removable]] = {}
        self._was_skipping = False

    def apply(self) -> None:
        features = self._core.features
        choice.serve_cpu(self._core)
        self.modules.switch.restore_pair()
        self._install(self._for_counting_steps, features.tracing or (features.is_armed and not features.is_closed))
        self._install(self._for_nodes, features.tracing)
        self._checker.choose_rules()
        self._metrics.apply()
        self.modules.follow_plan()
        self._follow_skipping()
        self._graph_records.apply()
        has_values = features.tracing and (features.settings.level or features.histograms)
        if not (features.observing or has_values or self._parts.values.captured):
            self._parts.parameters.forget_all()
            self._parts.gradients.remove_leaf_hooks()

    def _install(self, installs: list[Install], is_wanted: bool) -> None:
        for install in installs:
            if not is_wanted:
                for handle in self._installed.pop(install, ()):
                    handle.remove()
            elif install not in self._installed:
                self._installed[install] = install()

    def _follow_skipping(self) -> None:
        self._was_skipping = self._core.sampler.is_skipping
        self._ops.apply()
        if self._was_skipping and _skips_many_steps(self._core):
            self._parts.parameters.forget_all()

    def tick(self) -> None:
        # A traceback that the program keeps also keeps the frames of the failed call, so its end is never seen.
        self.modules.switch.install_idle_hook_if_due()

    def read_stack(self, stack: Stack) -> dict[str, Any]:
        return stacks.read_stack(self._parts, stack)

    def runs_ahead_of_a_device(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def renamed(self, model: object) -> None:
        if isinstance(model, torch.nn.Module):
            self.models.forget(model)

    def output(self, call: Call, position: int, index: int, tensor: torch.Tensor) -> None:
        self._parts.values.record_output(call, position, index, tensor)
        if call.node.site.kind != "op" and tensor.requires_grad and torch.is_grad_enabled():
            self._parts.gradients.watch(call, index, tensor)

    def to_array(self, tensor: torch.Tensor) -> NDArray[Any] | None:
        return tensors.array_of(tensor)

    def number(self, tensor: torch.Tensor) -> Number | None:
        return self._parts.values.number(tensor)

    def form(self, tensor: torch.Tensor) -> Form:
        return tensors.form_of(tensor)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def without_gradients(self) -> torch.no_grad:
        return torch.no_grad()

    def blame(self, error: BaseException) -> None:
        self._checker.blame(error)

    def mark_gaps(self, tensor: torch.Tensor, mark: Mark) -> bool:
        return self._checker.mark_gaps(tensor, mark)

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

    def begin_step(self, step: Step) -> None:
        parts = self._parts
        self.modules.calls.repeated.forget_call()
        self.modules.follow_plan()
        if self._core.sampler.is_skipping != self._was_skipping:
            self._follow_skipping()
        elif self._core.features.costs:  # the step before may have had the dispatch mode on
            self._ops.apply()
        direct.use_threads(torch.get_num_threads())
        parts.gradients.begin_step()
        parts.measurer.begin_step()
        parts.parameters.begin_step()
        parts.recomputation.begin_step()
        self._checker.begin_step()
        self._metrics.begin_step()

    def end_step(self, step: Step) -> None:
        self._parts.gradients.release(step)
        self._checker.run(Rule.end_step)
        self._metrics.end_step(step)
        self._parts.clocks.end_step(step)
        self._core.fetch(self._parts.inbox.exchange)

    def fetch(self) -> bool:
        inbox = self._parts.inbox
        is_whole = inbox.exchange(wait=True)
        if not is_whole and self._core.features.is_closing:
            inbox.give_up("device hangs", "the GPU was still busy when the timeout for ending the run passed.")
        return is_whole


def _skips_many_steps(core: Core) -> bool:
    """True if hooking the parameters anew costs less than their idle hooks, and loses no gradient."""
    if core.steps.has_many_optimizers and not core.settings.budget:
        return False  # a GAN's generator gets its gradients in a step that does not call it
    return core.settings.every / core.budget.rate >= _LONG_SKIP_STEPS
