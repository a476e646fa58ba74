"""A region is one graph of Dynamo's, compiled by the program's own backend."""

import enum
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import fx

from tracer.adapters.torch import accelerator
from tracer.adapters.torch.compiled import internals as dynamo
from tracer.adapters.torch.compiled import taps
from tracer.adapters.torch.compiled.plan import Plan
from tracer.adapters.torch.compiled.reach import Reach


class Variant(enum.Enum):
    """What a region gives beside its results. Each variant is compiled once."""

    NOTHING = "the graph is the program's own"
    STATISTICS = "totals on a GPU, and the tensors elsewhere"
    TENSORS = "the tensors"


class Region:
    def __init__(self, module: fx.GraphModule, variant: Variant) -> None:
        self.marked = dynamo.clone(module)
        """With its markers, for checked mode to run op by op."""
        self._tapped = dynamo.clone(module)  # Dynamo goes on using its own
        self.plan = Plan(self._tapped, dynamo.output_of)
        self.reach = Reach(self._tapped, self.plan)
        self.variant = variant
        self.is_eager = False
        self.compiled: Callable[..., Any]
        self.sink: torch.Tensor | None = None
        self.is_fused = False
        self._code = dynamo.compiling_code()
        sources = "".join(f"{mark.source}, " for mark in self.plan.marks)
        self._modules = compile(f"({sources})", "<modules>", "eval")

    def compile(self, backend: dynamo.Backend, inputs: list[Any], **options: Any) -> None:
        module = self._tapped
        self.is_eager = getattr(backend, "compiler_name", None) == "eager"
        if self.variant is not Variant.NOTHING and self.plan.slots:
            outputs, inputs = [slot.output for slot in self.plan.slots], list(inputs)
            place = outputs[0].device
            self.is_fused = self.variant is Variant.STATISTICS and all(
                output.device == place and accelerator.can_measure(place, output.dtype) and 0 not in output.shape
                for output in outputs
            )
            self.sink = taps.insert(module, inputs, self.plan, place if self.is_fused else None)
        self.compiled = backend(taps.remove_markers(module), inputs, **options)

    def frame_above(self, frame: FrameType) -> FrameType:
        """The frame of the function that this graph was made from."""
        found: FrameType | None = frame
        while found and (found.f_code.co_filename, found.f_code.co_name) != self._code:
            found = found.f_back
        return found or frame

    def modules(self, frame: FrameType) -> Any:
        """The module at each mark; None for one that the function makes itself."""
        try:
            return eval(self._modules, dict(dynamo.SOURCE_HELPERS, L=frame.f_locals, G=frame.f_globals))
        except (LookupError, AttributeError, NameError, TypeError):  # Dynamo's code has let go of a variable
            return [mark.module and mark.module() for mark in self.plan.marks]
