"""One run of a region, as the module calls that eager mode would have made."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from tracer.adapters.torch.compiled.plan import Mark
from tracer.adapters.torch.compiled.region import Region
from tracer.adapters.torch.hooks.module_calls import ModuleCalls
from tracer.core.assembly import Core
from tracer.core.calls import Call

_MADE_INSIDE = -1
"""Stands for the `id` of a module that the compiled function makes itself."""


class RegionCalls:
    """Enters and ends all calls before the region runs, so that each tensor finds its step, node and position."""

    def __init__(
        self, core: Core, module_calls: ModuleCalls, region: Region, modules: Any, args: Any, frame: FrameType
    ) -> None:
        self._core = core
        self._module_calls = module_calls
        self._frame = frame
        self._args = args
        self.are_training = [getattr(module, "training", True) for module in modules]
        self.at_marks: list[Call | None] = []
        self._thread = core.threads.current
        self.outer = self._thread.innermost(frame)
        had_grad = torch.is_grad_enabled()
        try:
            for mark, module in zip(region.plan.marks, modules, strict=True):
                if mark.has_grad != torch.is_grad_enabled():
                    torch.set_grad_enabled(mark.has_grad)
                self.at_marks.append(self._enter(mark, module) if mark.is_entry else self._exit(module))
        finally:
            torch.set_grad_enabled(had_grad)
            # The graph's hooks keep this object, and the frame's callers keep the graph. The garbage collector cannot
            # see a cycle through autograd, so it would keep all their locals for good.
            del self._frame, self._args

    def names(self) -> list[str]:
        return list(dict.fromkeys(call.node.name for call in self.at_marks if call))

    def _enter(self, mark: Mark, module: Any) -> Call | None:
        core, thread, parent = self._core, self._thread, self._thread.running_call
        if module is not None:
            self._module_calls.enter(module, () if parent else list(self._inputs(mark)), self._frame, is_compiled=True)
        elif parent is None or parent.step.plan.is_followed:
            name, path = (f"{parent.node.name}/", parent.node.site.module) if parent else ("", "")
            site = core.names.site(name + mark.class_name, "module", path, mark.class_name)
            step = parent.step if parent else core.steps.at_node()
            core.recorder.enter(thread, step, site, (), _MADE_INSIDE, self._frame)
        if (call := thread.running_call) is parent or call is None:
            return None
        if mark.line:
            call.line = mark.line
        if call.facts:
            call.facts["inputs"] = list(dict.fromkeys([*self._sources(mark, call), *call.facts["inputs"]]))
            if mark.line:
                call.facts["file"], call.facts["line"] = mark.line
        return call

    def _exit(self, module: Any) -> Call | None:
        call, owner = self._thread.running_call, _MADE_INSIDE if module is None else id(module)
        while call and call.owner != owner and call.frame is self._frame:  # an exception has ended it
            call = call.parent
        if call is None or call.owner != owner or call.frame is not self._frame:
            return None
        self._core.recorder.exit(self._thread, call, None, 0)
        if call.parent is None:
            self._module_calls.after_outermost(call)
        return call

    def _inputs(self, mark: Mark) -> Iterator[torch.Tensor]:
        given = (self._args[maker.number] for maker in sorted(mark.makers) if not maker.is_call)
        return (tensor for tensor in given if type(tensor) is torch.Tensor)

    def _sources(self, mark: Mark, call: Call) -> Iterator[str]:
        for adapter, tensor in self._core.adapters.tensors_in(list(self._inputs(mark))):
            yield from (node.name for node in adapter.sources(call.step.producers or {}, tensor))
        makers = (self.at_marks[maker.number] for maker in sorted(mark.makers) if maker.is_call)
        yield from (maker.node.name for maker in makers if maker)
