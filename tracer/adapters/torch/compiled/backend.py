"""Has Dynamo compile through our backend while anything is traced. That backend wraps the program's own."""

import contextlib
import sys
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from tracer.adapters.torch import internals
from tracer.adapters.torch.compiled import internals as dynamo
from tracer.adapters.torch.compiled import taps
from tracer.adapters.torch.compiled.calls import RegionCalls
from tracer.adapters.torch.compiled.compile_time import CompileTime
from tracer.adapters.torch.compiled.context import FEATURE, Context
from tracer.adapters.torch.compiled.execution import Execution
from tracer.adapters.torch.compiled.region import Region, Variant
from tracer.adapters.torch.models import Model
from tracer.adapters.torch.patch import Patch
from tracer.core.assembly import Core
from tracer.core.nodes import Site
from tracer.core.settings import STATISTICS, TENSORS

_installed: list["Installation"] = []
"""Dynamo keeps compiled code from run to run, so a region looks up who is listening."""


class _Leader(NamedTuple):
    """The model that a compiled function calls first. Its step must begin before the function's variant is chosen."""

    site: Site
    model: Model
    is_inside: bool
    """Whether its call is compiled too, so that no hook reports it in a step that is passed over."""

    def begin_step(self, core: Core) -> None:
        graph = torch.is_grad_enabled()
        training = graph and getattr(self.model.ref(), "training", False)
        core.steps.begin_if_due(self.site, training)
        if self.is_inside and core.sampler.is_skipping:
            core.steps.at_model_call(self.site, training=training, graph=graph)


def _leader_of(calls: RegionCalls) -> _Leader | None:
    call = calls.outer or next((c for c in calls.at_marks if c and c.model and c.model.has_parameters), None)
    while call and call.parent:
        call = call.parent
    return _Leader(call.node.site, call.model, not calls.outer) if call and call.model else None


class Installation:
    """The patches in Dynamo. For each call of a compiled function it chooses the variant that the step needs."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._patches = [Patch(*place, _unhooked_for_export) for place in dynamo.HOOK_READERS]
        count_apart = partial(dynamo.count_variants_apart, _Backend)
        self._patches += [Patch(*place, count_apart) for place in dynamo.RECOMPILE_COUNTERS]
        self._patches.append(Patch(*dynamo.CALLBACK_IN_FORCE, self._wrap))
        self._patches.append(CompileTime(context.core, context.parts.passes).install())
        self._leaders = weakref.WeakKeyDictionary[Any, _Leader]()
        self._last_variants = weakref.WeakKeyDictionary[Any, Variant | None]()
        self._called: weakref.ref[Any] | None = None
        """The callback of the compiled function that has just been called, if no module's call holds it."""
        _installed.append(self)

    def remove(self) -> None:
        for patch in self._patches:
            patch.remove()
        _installed.remove(self)

    def prepare(self, region: Region, args: Any) -> Execution | None:
        core, module_calls = self.context.core, self.context.module_calls
        thread, frame = core.threads.local.state, region.frame_above(sys._getframe())
        paused_ns = thread.program_ns()
        is_recomputed = internals.running_graph_node() is not None
        if not core.features.tracing or thread.ignores_hooks or is_recomputed or dynamo.is_faking():
            return None
        modules = region.modules(frame)
        if thread.running_call is None and modules and modules[0] is not None:
            module_calls.renew_for(modules[0], frame)
            if _installed[-1] is not self:
                return _installed[-1].prepare(region, args)
        for name in region.plan.unseen:
            message = f"modules that are called inside {name} in a compiled region are not traced as nodes."
            core.notes.once(f"compiled {name}", message)
        if core.settings.nodes == "op":
            core.notes.once("compiled ops", "a compiled region's ops are fused, so only its modules are nodes.")
        calls = RegionCalls(core, module_calls, region, modules, args, frame)
        if self._called and (callback := self._called()) and (leader := _leader_of(calls)):
            self._leaders[callback], self._called = leader, None
        thread.resume(paused_ns)
        return Execution(self.context, region, args, calls)

    def _wrap(self, callback_in_force: Any) -> Any:
        def traced(callback: Any) -> Any:
            callback = callback_in_force(callback)
            try:
                if variant := callback and self._choose_variant(callback):
                    return dynamo.traced_callback(callback, variant, lambda own: _Backend(own, variant), _fault)
            except Exception as error:
                self.context.core.faults.report(FEATURE, error)
            return callback

        return traced

    def _choose_variant(self, callback: Any) -> Variant | None:
        """While a CUDA graph is captured nothing may be compiled, so the variant that ran last runs again."""
        core = self.context.core
        if not dynamo.is_the_programs(callback):
            return None
        if not core.features.is_capturing:
            self._last_variants[callback] = core.faults.call(FEATURE, self._variant, callback)
        return self._last_variants.get(callback)

    def _variant(self, callback: Any) -> Variant | None:
        core = self.context.core
        thread, level = core.threads.local.state, core.settings.level
        if not core.features.tracing or thread.ignores_hooks:
            return None
        if thread.running_call is None and (leader := self._leaders.get(callback)):
            leader.begin_step(core)
        if core.sampler.is_skipping:
            return None
        self._called = None if thread.running_call else weakref.ref(callback)
        step = core.steps.current
        if (
            core.observers.all
            or (step and step.plan.histograms)
            or level >= TENSORS
            or (level >= STATISTICS and core.gaps.marks)
        ):
            return Variant.TENSORS
        return Variant.STATISTICS if level >= STATISTICS else Variant.NOTHING


class _Backend:
    def __init__(self, own: dynamo.Backend, variant: Variant) -> None:
        self.own = own
        self.variant = variant
        self.__name__ = getattr(own, "compiler_name", None) or getattr(own, "__name__", "backend")
        self.get_compiler_config = getattr(own, "get_compiler_config", dict)

    def __eq__(self, other: object) -> bool:
        """Dynamo reuses code whose backend is equal, as that of two blocks that are compiled one by one is."""
        return isinstance(other, _Backend) and (self.own, self.variant) == (other.own, other.variant)

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        try:
            region = Region(module, self.variant)
            region.compile(self.own, inputs, **options)
        except dynamo.RESTARTS:
            raise
        except Exception as error:
            # This raises too, unless the fault was ours.
            compiled = self.own(taps.remove_markers(dynamo.clone(module)), inputs, **options)
            _fault(error)
            return compiled
        return lambda *args: _run(region, args)


def _run(region: Region, args: Any) -> Any:
    latest = _installed[-1] if _installed else None
    execution = latest.context.core.faults.call(FEATURE, latest.prepare, region, args) if latest else None
    if not execution:
        return region.compiled(*args) if region.sink is None else region.compiled(*args, region.sink)[:-2]
    results = execution.run(args)
    _installed[-1].context.core.deferred.raise_now()
    return results


def _unhooked_for_export(read: Any) -> Any:
    """A strict export fails under any global hook."""

    def trace(*args: Any, **kwargs: Any) -> Any:
        with internals.without_our_hooks() if torch.compiler.is_exporting() else contextlib.nullcontext():
            return read(*args, **kwargs)

    return trace


def _fault(error: Exception) -> None:
    if _installed:
        _installed[-1].context.core.faults.report(FEATURE, error)
