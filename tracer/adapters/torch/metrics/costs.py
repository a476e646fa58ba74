"""Counts the FLOPs of each module, and the tensors that it saves for the backward pass."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.backward_timing import walk_graph
from tracer.adapters.torch.internals import GraphNode
from tracer.adapters.torch.model_state import ModelState
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.parts import Parts
from tracer.core.calls import Call, Step
from tracer.core.makers import Makers
from tracer.core.nodes import Node
from tracer.core.rows import Row
from tracer.core.threads import ThreadState
from tracer.protocol.tables import BACKWARD, FORWARD, OUTSIDE, PHASES

FEATURE = "costs"
MAX_SHAPES = 1000
_UNKNOWN: Any = object()
Lineage = tuple[Node, ...]
"""A node, and then the nodes that it runs in. It is empty for code outside any module."""


class _Count:
    """The costs of the step that is being measured."""

    def __init__(self, shapes: Hashable) -> None:
        self.shapes = shapes
        self.own = defaultdict[tuple[Lineage, int], list[int]](lambda: [0, 0])
        """The FLOPs and the saved bytes, for each node and phase."""
        self.graph_nodes: set[int] = set()

    def rows(self, step: Step) -> list[Row]:
        found: dict[tuple[Node | None, int], list[int]] = {}
        for call in step.calls:
            if call.node.site.kind != "op":
                found[call.node, FORWARD] = [0, 0, 0, 0]
        for (lineage, phase), (flops, saved_bytes) in self.own.items():
            for depth, node in enumerate(lineage or [None]):
                sums = found.setdefault((node, phase), [0, 0, 0, 0])
                for column, amount in enumerate([flops * (depth == 0), flops, saved_bytes * (depth == 0), saved_bytes]):
                    sums[column] += amount
        positions = {call.node: call.position for call in step.calls}
        return [
            dict(position=positions.get(node, len(positions)) if node else len(positions), phase=PHASES[phase])
            | dict(node=node.name if node else OUTSIDE)
            | dict(zip(("flops", "total_flops", "saved_bytes", "total_saved_bytes"), sums, strict=True))
            for (node, phase), sums in found.items()
            if node is None or node.selected
        ]


class Costs:
    """Writes the `costs` table. A step is measured if its first call of a model has inputs of new shapes. One whose
    shapes have been seen before, but not in the last step, gets the rows that were measured then."""

    def __init__(self, parts: Parts, state: ModelState) -> None:
        self._core = parts.core
        self._parts = parts
        self._state = state
        self._known: dict[Hashable, tuple[list[Row], int]] = {}
        self._last_shapes: Hashable = _UNKNOWN
        self._decided_step = -1
        self._count: _Count | None = None
        self._makers: dict[ThreadState, Makers[Lineage]] = defaultdict(Makers)
        self._sequences: dict[ThreadState, int] = {}

    def before_model(self, step: Step, call: Hashable, inputs: Iterable[Tensor]) -> bool:
        """Returns whether the step is to be measured. `call` tells the model and its mode."""
        if step.number == self._decided_step:
            return False
        self._decided_step = step.number
        shapes = call, torch.is_grad_enabled(), *((tensors.form_of(x), x.requires_grad) for x in inputs)
        if shapes in self._known:
            rows, flops = self._known[shapes]
            self._write(step, shapes, rows if shapes != self._last_shapes else [], flops)
        elif len(self._known) < MAX_SHAPES:
            self._count = _Count(shapes)
        else:
            message = f"costs were counted for {MAX_SHAPES:,} shapes of input. Steps with yet other shapes have none."
            self._core.notes.once("many shapes", message)
        return self._count is not None

    def before_backward(self, roots: list[GraphNode]) -> None:
        """A storage counts for the first node that saves it."""
        if not self._count:
            return
        count = self._count
        counted = {id(storage): storage for storage in map(tensors.storage_of, self._state.parameters())}
        for sequence, node in reversed(walk_graph(roots)[0]):
            if sequence in count.graph_nodes:  # an earlier pass has run through it
                continue
            count.graph_nodes.add(sequence)
            for storage in map(tensors.storage_of, internals.saved_tensors_of(node)):
                if storage is not None and id(storage) not in counted:
                    counted[id(storage)] = storage
                    count.own[self._maker_of(node), FORWARD][1] += storage.nbytes()

    def end_step(self, step: Step) -> None:
        count, self._count = self._count, None
        if count and step.plan.costs and (step.trained or not step.has_training_call):
            rows, flops = self._known[count.shapes] = count.rows(step), sum(own[0] for own in count.own.values())
            self._write(step, count.shapes, rows, flops)

    def forget(self) -> None:
        """For when costs are switched off."""
        self._known, self._last_shapes, self._count = {}, _UNKNOWN, None

    def _write(self, step: Step, shapes: Hashable, rows: list[Row], flops: int) -> None:
        self._last_shapes = shapes
        step.set_flops(flops)
        for row in rows:
            self._core.rows.add("costs", dict(row, step=step.number))

    def add_op(self, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        from tracer.adapters.torch.metrics import flops

        if not (count := self._count):
            return
        thread, step = self._core.threads.current, self._core.steps.current
        paused_ns = thread.program_ns()
        graph_node = internals.running_graph_node() if self._parts.passes.running else None
        if graph_node is None:
            owner = _lineage_of(thread.running_call)
        else:
            recomputed = self._parts.recomputation.running()
            owner = _lineage_of(recomputed) if recomputed else self._maker_of(graph_node)
        sequence = internals.next_sequence()
        if sequence > self._sequences.get(thread, -1):  # autograd makes an op's node just before the op reaches us
            self._sequences[thread] = sequence
            self._makers[thread].begin(step)
            self._makers[thread].mark(sequence - 1, owner)
        is_between_steps = graph_node is None and not owner and step is not None and step.trained
        found = 0 if is_between_steps or operator.is_view else flops.flops_of(operator.func, args, kwargs, result)
        count.own[owner, FORWARD if graph_node is None else BACKWARD][0] += found or 0
        if not found and flops.is_worth_a_note(operator):
            name = operator.aten_name.removesuffix("_backward")
            self._core.notes.once(
                f"no FLOPs for {name}",
                f"PyTorch has no FLOP formula for {name}, so costs leave it out, as FlopCounterMode does. "
                "torch.utils.flop_counter.register_flop_formula adds one.",
            )
        thread.resume(paused_ns)

    def _maker_of(self, node: GraphNode) -> Lineage:
        if type(node) is internals.AccumulateGrad:
            return ()
        thread = self._parts.passes.node_threads.thread_of(node)
        return self._makers[thread].maker_of(internals.sequence_of(node)) or ()


def _lineage_of(call: Call | None) -> Lineage:
    found = []
    while call:
        found.append(call.node)
        call = call.parent
    return tuple(found)
