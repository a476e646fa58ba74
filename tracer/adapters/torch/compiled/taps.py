"""Puts a tap in place of each marker, which measures a module's output and its gradient inside the compiled graph.

A backend sees the taps run on fake tensors, and compiles what they do. On a GPU they reduce each tensor to its totals,
which Inductor fuses into its own kernels. Elsewhere, and for full tensors, they call the op `hand_over`.

The forward totals leave as one more output. The backward ones leave as the gradient of one more input, the sink.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tracer.adapters.torch import internals, markers
from tracer.adapters.torch.compiled import internals as dynamo
from tracer.adapters.torch.compiled.plan import Plan, graphs_in
from tracer.adapters.torch.device import totals
from tracer.adapters.torch.tensors import PLAIN
from tracer.protocol.tables import BACKWARD, FORWARD


class _Running(threading.local):
    take: Callable[[int, int, Tensor], None] | None = None
    """Takes a slot, a phase and a tensor from the compiled code that this thread is running."""
    watch: Callable[[int, Tensor], None] | None = None
    """Takes a slot and a tensor whose gradient autograd will compute by itself."""
    trace: "_Trace"


running = _Running()


def _hand_over(tensor: Tensor, after: Tensor | None, slot: int, phase: int) -> Tensor:
    if running.take:
        running.take(slot, phase, tensor)
    return torch.empty(1, dtype=torch.float64, device="cpu")


# Each call takes the result of the one before, which keeps them alive and in order.
_library = torch.library.Library("nodetrace", "DEF")
_library.define(
    "hand_over(Tensor tensor, Tensor? after, int slot, int phase) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)
_library.impl("hand_over", _hand_over, "CompositeExplicitAutograd")
torch.library.register_fake(
    "nodetrace::hand_over", lambda *_: torch.empty(1, dtype=torch.float64, device="cpu"), lib=_library
)


class _Trace:
    """One run of a tapped graph in Python."""

    def __init__(self, slots: int, is_fused: bool) -> None:
        self.slots = slots
        self.is_fused = is_fused
        self.found: tuple[dict[int, Tensor], ...] = ({}, {})

    def measure(self, slot: int, phase: int, tensor: Tensor | None) -> None:
        if tensor is None:
            return
        found = self.found[phase]
        if self.is_fused:
            result = totals.totals_in_graph(tensor.detach())
        else:
            result = torch.ops.nodetrace.hand_over(tensor.detach(), next(reversed(found.values()), None), slot, phase)
        found.setdefault(slot, result)  # a checkpoint runs its taps again, and insists on the same ops

    def gathered(self, phase: int, like: Tensor) -> Tensor:
        found = self.found[phase]
        if not self.is_fused:
            return next(reversed(found.values())) if found else torch.zeros_like(like)
        missing = like.new_full([totals.WIDTH], totals.MISSING)
        return torch.stack([found.get(slot, missing) for slot in range(self.slots)])


class _Gather(torch.autograd.Function):
    """Autograd runs nodes in the reverse order of their making, so this one's backward follows all hooks."""

    @staticmethod
    def forward(context: Any, sink: Tensor, trace: _Trace) -> Tensor:
        context.trace = trace
        return torch.zeros_like(sink)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.trace.gathered(BACKWARD, gradient), None


def begin(sink: Tensor, slots: int, is_fused: bool) -> Tensor:
    running.trace = _Trace(slots, is_fused)
    return _Gather.apply(sink, running.trace)  # type: ignore[no-any-return]


def tap(tensor: Tensor, slot: int, is_overwritten: bool) -> None:
    if type(tensor) in PLAIN:  # the backend runs the graph as it is
        if running.watch:
            running.watch(slot, tensor)
        return
    trace, base = running.trace, internals.base_of(tensor)
    is_repeat = slot in trace.found[FORWARD]
    trace.measure(slot, FORWARD, tensor)
    if is_repeat or not (tensor.requires_grad and torch.is_grad_enabled()):
        return
    if not is_overwritten or base is None or base.dtype != tensor.dtype:
        tensor.register_hook(lambda gradient: trace.measure(slot, BACKWARD, gradient))
        return
    # An in-place op on a view takes the view's node out of the graph. The gradient then reaches only the base.
    layout = base.shape, base.stride()
    window = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

    def on_base(gradient: Tensor) -> None:
        trace.measure(slot, BACKWARD, gradient.new_empty_strided(*layout).copy_(gradient).as_strided(*window))

    base.register_hook(on_base)


def end(anchor: Tensor) -> Tensor:
    return running.trace.gathered(FORWARD, anchor.detach())


fx.node.has_side_effect(tap)


def insert(module: fx.GraphModule, inputs: list[Any], plan: Plan, fused_on: torch.device | None) -> Tensor:
    """Appends the sink to `inputs`, and returns it. The graph's last outputs become the anchor and the totals."""
    graph = module.graph
    output = graph.output_node()
    examples = [node.meta.get("example_value") for node in output.all_input_nodes]
    trains = any(getattr(example, "requires_grad", False) for example in examples)
    shape = [len(plan.slots), totals.WIDTH] if fused_on else [1]
    with torch.inference_mode(False):
        sink = torch.zeros(shape, dtype=torch.float64, device=fused_on or "cpu", requires_grad=trains)
    placeholder = dynamo.add_input(module, inputs, sink)
    with graph.inserting_after(placeholder):
        anchor = graph.call_function(begin, (placeholder, len(plan.slots), fused_on is not None))
    for number, slot in enumerate(plan.slots):
        is_overwritten = internals.version_of(slot.value.meta["example_value"]) != slot.output.version
        with slot.marker.graph.inserting_before(slot.marker):
            slot.marker.graph.call_function(tap, (slot.value, number, is_overwritten))
    with graph.inserting_before(output):
        found = graph.call_function(end, (anchor,))
    anchor.meta["example_value"] = found.meta["example_value"] = placeholder.meta["example_value"]
    output.args = ((*output.args[0], anchor, found),)  # type: ignore[misc]
    return sink


def remove_markers(module: fx.GraphModule) -> fx.GraphModule:
    for part in graphs_in(module):
        for node in part.graph.find_nodes(op="call_function", target=markers.marker):
            part.graph.erase_node(node)
        part.recompile()
    return module
