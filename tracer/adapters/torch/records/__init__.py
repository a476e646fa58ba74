"""Graph records of `torch.compile`. Regions compile as they always do, but never come whole from a cache."""

import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import wrapt
from torch.fx import GraphModule

from tracer.adapters.torch.models import Models
from tracer.adapters.torch.records import descriptions, internals, origins
from tracer.adapters.torch.records.changes import Change
from tracer.adapters.torch.records.passes import Passes, Stage, Wrappers
from tracer.adapters.torch.records.region import Origin, Region
from tracer.core import provenance
from tracer.core.assembly import Core
from tracer.core.calls import Step
from tracer.core.nodes import suffixed
from tracer.core.patch import Patch
from tracer.core.steps import StepListener

FEATURE = "graph recording"
_ORIGIN = "nodetrace_origin"
_all: "weakref.WeakSet[Records]" = weakref.WeakSet()


class _Compiling(threading.local):
    origin: Origin | None = None
    """Of the region that Dynamo is handing to its backend."""
    reached_inductor = False
    region: Region | None = None
    depth = 0
    """Of the post-grad passes, which call themselves for each subgraph."""


class Records(Passes, StepListener):
    def __init__(self, core: Core, models: Models) -> None:
        super().__init__()
        self._core = core
        self._origins = origins.Origins(models)
        self._now = _Compiling()
        self._patches: dict[str, list[Patch]] = {}
        self._names: set[str] = set()
        self._awaiting_backward: dict[int, Region] = {}
        self._seen: set[str] = set()
        """Dynamo's names for the regions that have a record."""
        self._may_have_missed = False
        core.steps.subscribe(self)
        _all.add(self)

    def apply(self) -> None:
        if not self._core.features.recording:
            while self._patches:
                for patch in self._patches.popitem()[1]:
                    patch.remove()
            return
        self._may_have_missed = True
        self.guarded(self._missed)
        for module in (internals.DYNAMO, internals.INDUCTOR):
            if module in sys.modules:
                self.loaded(module)
        if internals.INDUCTOR in sys.modules:
            self._patch("passes", self.wrappers())

    def loaded(self, module: str) -> None:
        """Touches only this module, as the others may be in the middle of their own import."""
        for target, wrap in ((internals.BACKEND_CALL, self._wrap_backend), (internals.REGION, self._wrap_region)):
            if target[0] == module:
                self._patch(module, [(target, wrap)])

    def _patch(self, group: str, wrappers: Wrappers) -> None:
        if self._core.features.recording and group not in self._patches:
            self._patches[group] = self.guarded(internals.patches, wrappers) or []

    def begin_step(self, step: Step) -> None:
        self._write_missed_once()

    def _write_missed_once(self) -> None:
        if self._may_have_missed and self._core.features.recording:
            self._may_have_missed = False
            self.guarded(self._write_missed)

    # What the passes report

    def wrappers(self) -> Wrappers:
        return [
            *super().wrappers(),
            (internals.PARTITION, self._wrap_partition),
            (internals.PHASE, self._wrap_phase),
            (internals.LAST_PASSES, self._wrap_last_passes),
        ]

    def guarded(self, handler: Callable[..., Any], *args: Any) -> Any:
        return self._core.faults.call(FEATURE, handler, *args)

    def is_following(self) -> bool:
        return self._now.region is not None and self._core.features.recording

    def changed(self, stage: Stage, changes: list[Change]) -> None:
        if region := self._now.region:
            region.add(stage, changes)

    def before_stage(self, scope: str, module: GraphModule) -> None:
        if scope == "joint" and (region := self._now.region):
            region.restore_pre_grad(module)

    def after_stage(self, scope: str, module: GraphModule) -> None:
        if scope == "pre-grad" and (region := self._now.region):
            region.keep_pre_grad(module)

    # Compiling

    def _wrap_backend(self, call: Any) -> Any:
        def begin(output_graph: Any, module: GraphModule) -> tuple[Region, str] | None:
            frame = internals.frame_of(output_graph, module)
            if frame.is_export:  # nothing runs that graph
                self._seen.add(frame.compiled_name)
                return None
            region = Region(self._origins.of(frame, module), frame.backend)
            module.meta[_ORIGIN] = tuple(region.origin)  # a backend may compile it, or a copy of it, later
            if frame.backend != "inductor":
                region.describe("forward", "before", module)
            if frame.backend == "eager":  # which runs the graph as it is
                region.describe("forward", "after", module)
            return region, frame.compiled_name

        def recorded(output_graph: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            now, begun = self._now, self._core.features.recording and self.guarded(begin, output_graph, module)
            if not begun:
                return call(output_graph, module, *args, **kwargs)
            outer, now.origin, now.reached_inductor = (now.origin, now.reached_inductor), begun[0].origin, False
            try:
                compiled = call(output_graph, module, *args, **kwargs)
                self._seen.add(begun[1])
                if begun[0].listings and not now.reached_inductor:
                    self.guarded(self._write_foreign, begun[0])
                return compiled
            finally:
                now.origin, now.reached_inductor = outer

        return recorded

    def _wrap_region(self, compile: Any) -> Any:
        def begin(module: Any) -> Region:
            module = module if isinstance(module, GraphModule) else module.gm  # compiled autograd wraps it
            kept = module.meta.get(_ORIGIN)
            region = Region(Origin(*kept) if kept else self._now.origin or origins.unknown(), "inductor")
            region.describe("forward", "before", module)
            return region

        def recorded(module: Any, *args: Any, **kwargs: Any) -> Any:
            self._patch("passes", self.wrappers())
            now, outer = self._now, self._now.region
            region = now.region = self.guarded(begin, module) if self._core.features.recording else None
            try:
                compiled = compile(module, *args, **kwargs)
            finally:
                now.region = outer
            if region:
                now.reached_inductor = True
                self.guarded(self._write, region, "forward")
                if ("backward", "after") in region.listings:  # with dynamic shapes, it is compiled at once
                    self.guarded(self._write, region, "backward")
            return compiled

        return recorded

    def _wrap_partition(self, partition: Any) -> Any:
        def describe(region: Region, joint: GraphModule) -> None:
            region.restore_pre_grad(joint)
            region.describe("backward", "before", joint, only_backward=True)

        def recorded(joint: Any, *args: Any, **kwargs: Any) -> Any:
            if region := self._now.region:
                self.guarded(describe, region, joint)
            return partition(joint, *args, **kwargs)

        return recorded

    def _wrap_phase(self, compile: Any) -> Any:
        def recorded(module: Any, *args: Any, **kwargs: Any) -> Any:
            now, outer, number = self._now, self._now.region, kwargs.get("graph_id", -1)
            phase = "backward" if kwargs.get("is_backward") else "forward"
            region = outer or (self._awaiting_backward.get(number) if phase == "backward" else None)
            if not (region and self._core.features.recording) or region.phase:
                return compile(module, *args, **kwargs)
            now.region, region.phase = region, phase
            try:
                compiled = compile(module, *args, **kwargs)
            finally:
                now.region, region.phase = outer, None
            if all(node.op in ("placeholder", "get_attr", "output") for node in module.graph.nodes):
                self.guarded(region.describe, phase, "after", module)  # it gets no passes
            if phase == "backward":
                self._awaiting_backward.pop(number, None)
                if not outer:
                    self.guarded(self._write, region, phase)
            elif ("backward", "before") in region.listings:
                self._awaiting_backward[number] = region
            return compiled

        return recorded

    def _wrap_last_passes(self, run: Any) -> Any:
        def recorded(module: Any, *args: Any, **kwargs: Any) -> Any:
            now = self._now
            now.depth += 1
            try:
                result = run(module, *args, **kwargs)
            finally:
                now.depth -= 1
            if not now.depth and now.region and now.region.phase:
                self.guarded(now.region.describe, now.region.phase, "after", module)
            return result

        return recorded

    # Writing

    def _write(self, region: Region, phase: str) -> None:
        region.name = region.name or self._free_name(region.origin.name)
        self._core.writer.add_record(*region.take_rows(phase))
        self._write_missed_once()  # in a program that calls no model, the step that began before this is the last

    def _write_foreign(self, region: Region) -> None:
        if ("forward", "after") not in region.listings:
            message = f"of a region compiled by {region.backend}, only the graph that Dynamo hands over is recorded."
            self._core.notes.once(
                f"backend {region.backend}", message + " `collector audit` cannot check its rewrites."
            )
        self._write(region, "forward")

    def _missed(self) -> dict[str, CodeType]:
        missed = {name: code for code, name in internals.cached_regions() if name not in self._seen}
        if missed:
            name = "".join(descriptions.function_name(next(iter(missed.values()))))
            self._core.notes.once(
                "unknown rewrites",
                f"{name} was compiled before recording began, so its rewrites are unknown, and `collector audit` "
                "cannot check it. Call torch.compiler.reset() before you switch recording on, to have it "
                "compiled again.",
            )
        return missed

    def _write_missed(self) -> None:
        """One node stands for each, so that an audit of the records alone knows of the gap."""
        for compiled_name, code in self._missed().items():
            self._seen.add(compiled_name)
            name = self._free_name("".join(descriptions.function_name(code)))
            row = dict(graph=name, stage="after", position=0, node=f"{name}/unknown", parent=name, op="unknown")
            row |= dict(inputs=[], outputs=[], rewrites=[], file=code.co_filename, line=code.co_firstlineno, events=0)
            row |= dict(linker="torch.compile", versions=provenance.loaded_versions("torch"))
            self._core.writer.add_record([row], [])

    def _free_name(self, base: str) -> str:
        self._names.add(name := next(name for name in suffixed(base) if name not in self._names))
        return name


def _on_import(module: Any) -> None:
    for records in list(_all):
        records.loaded(module.__name__)


for _module in (internals.DYNAMO, internals.INDUCTOR):
    wrapt.register_post_import_hook(_on_import, _module)
