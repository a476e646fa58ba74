"""Has Dynamo compile through our backend while anything is traced. That backend wraps the program's own."""

import sys
from time import perf_counter_ns
from typing import Any

from torch import fx

from tracer.adapters.torch.compiled import dynamo, taps
from tracer.adapters.torch.compiled.calls import RegionCalls
from tracer.adapters.torch.compiled.execution import PROBE, Execution, Parts
from tracer.adapters.torch.compiled.region import Region, Variant
from tracer.adapters.torch.patch import Patch
from tracer.core.settings import STATISTICS, TENSORS

_installed: list[Parts] = []
"""Dynamo keeps compiled code from run to run, so a region looks up who is listening."""


class Installation:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._patch = Patch(*dynamo.CALLBACK_IN_FORCE, self._wrap)
        _installed.append(parts)

    def remove(self) -> None:
        self._patch.remove()
        _installed.remove(self._parts)

    def _wrap(self, callback_in_force: Any) -> Any:
        def traced(callback: Any) -> Any:
            callback = callback_in_force(callback)
            variant = callback and self._parts.recorder.guarded(PROBE, self._variant, callback)
            if not variant:
                return callback
            return dynamo.traced_callback(callback, variant, lambda own: _Backend(own, variant), _fault)

        return traced

    def _variant(self, callback: Any) -> Variant | None:
        recorder = self._parts.recorder
        lane, level = recorder.lanes.lane, recorder.settings.level
        if not recorder.tracing or lane.is_aside or not dynamo.is_the_programs(callback):
            return None
        if lane.top and not lane.top.step.is_followed:
            return None
        if recorder.observers.all or level >= TENSORS or (level >= STATISTICS and recorder.gaps.marks):
            return Variant.TENSORS
        return Variant.STATISTICS if level >= STATISTICS else Variant.NOTHING


class _Backend:
    def __init__(self, own: dynamo.Backend, variant: Variant) -> None:
        self._own = own
        self._variant = variant
        self.__name__ = getattr(own, "compiler_name", None) or getattr(own, "__name__", "backend")
        self.get_compiler_config = getattr(own, "get_compiler_config", dict)

    def __eq__(self, other: object) -> bool:
        """Dynamo reuses code whose backend is equal, as that of two blocks that are compiled one by one is."""
        return isinstance(other, _Backend) and (self._own, self._variant) == (other._own, other._variant)

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        spare = dynamo.clone(module)
        try:
            region = Region(module, self._variant)
            region.compile(self._own, module, inputs, **options)
        except dynamo.RESTARTS:
            raise
        except Exception as error:
            compiled = self._own(taps.remove_markers(spare), inputs, **options)  # raises if the fault was not ours
            _fault(error)
            return compiled
        return lambda *args: _run(region, args)


def _run(region: Region, args: Any) -> Any:
    execution = _installed[-1].recorder.guarded(PROBE, _prepare, region, args) if _installed else None
    if execution is None:
        return region.compiled(*args) if region.sink is None else region.compiled(*args, region.sink)[:-2]
    results = execution.run(args)
    _installed[-1].hooks.boundaries.alarms.raise_pending()
    return results


def _prepare(region: Region, args: Any) -> Execution | None:
    if dynamo.is_faking():
        return None
    began_ns, frame = perf_counter_ns(), region.frame_above(sys._getframe())
    _installed[-1].hooks.renew_for(region, frame)
    parts = _installed[-1]
    recorder, lane = parts.recorder, parts.recorder.lanes.lane
    if not recorder.tracing or lane.is_aside or parts.hooks.is_recomputing():
        return None
    for name in region.plan.unseen:
        message = f"modules that are called inside {name} in a compiled region are not traced as nodes."
        recorder.notes.once(f"compiled {name}", message)
    if recorder.settings.nodes == "op":
        recorder.notes.once(
            "compiled ops", "ops inside a compiled region are fused, and are no nodes; its modules are."
        )
    execution = Execution(parts, region, args, RegionCalls(recorder, parts.hooks, region, args, frame))
    lane.own_ns += perf_counter_ns() - began_ns
    return execution


def _fault(error: Exception) -> None:
    if _installed:
        _installed[-1].recorder.fault(PROBE, error)
