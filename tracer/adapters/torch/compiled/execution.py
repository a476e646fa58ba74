"""One run of a region: its rows, forward and backward."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.compiled import taps
from tracer.adapters.torch.compiled.calls import RegionCalls
from tracer.adapters.torch.compiled.context import FEATURE, Context
from tracer.adapters.torch.compiled.region import Region, Variant
from tracer.adapters.torch.compiled.replay import Replay
from tracer.adapters.torch.gradients import Target
from tracer.checks import wants_note
from tracer.core.calls import Call
from tracer.core.nodes import Form
from tracer.protocol.tables import FORWARD


class Execution:
    """Runs a region's compiled code once, and gives the tensors that come out of it to their calls."""

    def __init__(self, context: Context, region: Region, args: Any, calls: RegionCalls) -> None:
        self._context = context
        self._core = context.core
        self._region = region
        self._calls = calls
        self._forms = region.plan.forms(args)
        self._replay: Replay | None = None
        self._sink_at: int | None = None
        """Which of the gradients of the compiled backward pass is the sink's."""
        self._outer: dict[int, tuple[Form, list[Target]]] = {}
        """For a slot that is a result, the calls around the region that return it."""
        self._result_tangents: list[int | None] = []
        """For each result, its place among the gradients that the compiled backward pass is given."""
        self._unreached_slots: frozenset[int] = frozenset()

    def run(self, args: Any) -> Any:
        core, region, thread = self._core, self._region, self._core.threads.local.state
        if core.features.checking:
            self._replay = core.faults.call("checked mode", Replay, self._context, region, self._calls, args)
            if self._replay and region.is_eager:
                return self._replay.run_for_real(self._watch)
        top, sequence = thread.running_call, internals.next_sequence()
        timed = core.faults.call("timing", self._begin_timing, args)
        thread.ignores_hooks, taps.running.take, taps.running.watch = True, self._take, self._watch
        try:
            results = region.compiled(*args) if region.sink is None else region.compiled(*args, region.sink)
        except Exception as error:
            if wants_note(error):
                core.faults.call("error notes", self._note_error, error, args)
            raise
        finally:
            paused_ns = perf_counter_ns() - thread.tracer_ns
            thread.ignores_hooks, taps.running.take, taps.running.watch = False, None, None
            if timed:
                core.faults.call("timing", self._end_timing, timed, paused_ns)
            thread.running_call = top
        results, extras = (results, ()) if region.sink is None else (results[:-2], results[-2:])
        core.faults.call(FEATURE, self._after_forward, results, extras, sequence)
        if self._replay:
            core.faults.call("checked mode", self._replay.after_forward, results)
        thread.tracer_ns = perf_counter_ns() - paused_ns
        return results

    def _note_error(self, error: Exception, args: Any) -> None:
        (self._replay or Replay(self._context, self._region, self._calls, args)).note_error(error)

    def _begin_timing(self, args: Any) -> Call | None:
        core, thread, parent = self._core, self._core.threads.local.state, self._calls.outer
        if not core.settings.timing:
            return None
        paused_ns = thread.program_ns()
        while parent and parent.step.plan.timing and not parent.began_ns:  # DDP cuts a graph in the middle of a call
            parent = parent.parent
        trains = torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)
        if not parent and trains and not core.steps.has_model:
            core.steps.at_graph_op()
        step = parent.step if parent else core.steps.at_node()
        if not step.plan.timing:
            return None
        prefix, module = (parent.node.name, parent.node.site.module) if parent else ("", None)
        thread.running_call = parent
        site = core.names.site(f"{prefix}/compiled", "region", module, "compiled region")
        call = core.recorder.enter(thread, step, site, args)
        if call.facts:
            call.facts["contains"] = self._calls.names()
            core.notes.once(
                "compiled timing",
                f"a compiled region such as {call.node.name} is timed whole, as its kernels are fused across modules. "
                "The column `contains` of run.nodes() lists the modules in each.",
            )
        if not parent:
            self._context.parts.clocks.before_outermost(thread, step, args)
        call.sequence = internals.next_sequence()
        thread.makers.mark(call.sequence, call)
        core.recorder.start(thread, call, paused_ns)
        return call

    def _end_timing(self, call: Call, paused_ns: int) -> None:
        thread = self._core.threads.local.state
        self._core.recorder.exit(thread, call, None, paused_ns)
        call.end_sequence = internals.next_sequence()
        thread.makers.mark(call.end_sequence, call.parent)

    def _after_forward(self, results: Any, extras: Any, sequence: int) -> None:
        core, region = self._core, self._region
        for number, mark in enumerate(region.plan.marks):
            for index, output in enumerate(mark.outputs):
                if (call := self._reading_call(number)) and (output.unreadable or region.sink is None):
                    reading = self._forms[number][index], None, None
                    core.writer.value(call.step, call.node, call.position, FORWARD, index, reading)
                    if output.unreadable and region.variant is not Variant.NOTHING:
                        core.writer.skip(output.unreadable)
        if region.is_fused and not region.is_eager:
            for slot, packed in enumerate(self._context.parts.values.of_totals(extras[1], 1.0)):
                for number, index, call in self._owners(slot):
                    form = self._forms[number][index]
                    core.writer.value(call.step, call.node, call.position, FORWARD, index, (form, packed, None))
        for result, makers in zip(results, region.plan.output_makers, strict=False):
            maker = max((maker for maker in makers if maker.is_call), default=None)
            call = maker and self._calls.at_marks[maker.number]
            if call and call.step.producers is not None and isinstance(result, Tensor):
                core.adapters.by_name["torch"].produced(call.step.producers, result, call.node)
        if (graph_node := _backward_node([*extras, *results], sequence)) is not None:
            if self._replay:
                self._replay.expect_backward(graph_node)
            for at, slot in region.plan.shared_results.items() if region.sink is not None else ():
                if self._calls.outer and isinstance(result := results[at], Tensor):
                    targets = self._outer.setdefault(slot, (tensors.form_of(result), []))[1]
                    self._context.parts.gradients.divert(result, targets)
            self._result_tangents = [_tangent_of(result, graph_node) for result in results]
            graph_node.register_prehook(self._before_backward)
            graph_node.register_hook(self._after_backward)
            edges = enumerate(graph_node.next_functions)
            self._sink_at = next((at for at, (node, _) in edges if getattr(node, "variable", 0) is region.sink), None)

    def _before_backward(self, gradients: Any) -> None:
        thread = self._core.threads.local.state
        self._undo = partial(setattr, thread, "ignores_hooks", thread.ignores_hooks)
        self._context.parts.passes.undo_on_failure(self._undo)
        thread.ignores_hooks, taps.running.take = True, self._take
        self._core.faults.call(FEATURE, self._find_unreached_slots, gradients)

    def _find_unreached_slots(self, tangents: Any) -> None:
        """The compiled pass takes zeros for a result that the loss does not use, where eager mode computes nothing."""
        given = {at for at, tangent in enumerate(tangents) if tangent is not None}
        unused = frozenset(number for number, at in enumerate(self._result_tangents) if not (at is None or at in given))
        # A gradient that is no result's is that of an input which the region has overwritten.
        is_known = given <= set(self._result_tangents)
        self._unreached_slots = self._region.reach.slots_without_gradient(unused) if is_known else frozenset()

    def _after_backward(self, gradients: Any, tangents: Any) -> Any:
        core = self._core
        taps.running.take = None
        self._context.parts.passes.undo(self._undo)
        core.faults.call(FEATURE, self._record_gradients, None if self._sink_at is None else gradients[self._sink_at])
        if self._replay:
            core.faults.call("checked mode", self._replay.after_backward, gradients, tangents)
        if not internals.keeps_graph():
            self._replay = None  # it has the region's inputs, and the program may keep its loss
        return tuple(None if at == self._sink_at else gradient for at, gradient in enumerate(gradients))

    def _record_gradients(self, found: Tensor | None) -> None:
        region, gradients = self._region, self._context.parts.gradients
        if region.sink is not None and not region.is_fused:
            return
        slots = range(len(region.plan.slots))
        packed = (
            [None for _ in slots] if found is None else self._context.parts.values.of_totals(found, gradients.divisor)
        )
        for slot in reversed(slots):
            if (targets := self._targets(slot)) and region.plan.slots[slot].output.requires_grad:
                forms = (self._forms[number][index] for number, index, _ in self._owners(slot))
                gradients.record_reading(targets, (next(forms, None) or self._outer[slot][0], packed[slot], None))

    def _take(self, slot: int, phase: int, tensor: Tensor) -> None:
        core, thread = self._core, self._core.threads.local.state
        thread.ignores_hooks = False
        try:
            paused_ns = thread.program_ns()
            if core.observers.all:
                with internals.unseen():
                    tensor = tensor.clone()  # the compiled code will use its memory again
            if phase == FORWARD:
                for _, index, call in self._owners(slot):
                    self._context.parts.values.record_output(call, call.position, index, tensor)
                    if call.step.plan.is_observed:
                        core.observers.tensor(call.step, call.node, call, FORWARD, index, tensor)
                thread.resume(paused_ns)
            elif targets := self._targets(slot):
                self._context.parts.gradients.record(targets, tensor)
        except Exception as error:
            core.faults.report("values", error)
        finally:
            thread.ignores_hooks = True

    def _watch(self, slot: int, tensor: Tensor) -> None:
        self._take(slot, FORWARD, tensor)
        for _, index, call in self._owners(slot) if tensor.requires_grad and torch.is_grad_enabled() else ():
            self._core.faults.call("values", self._context.parts.gradients.watch, call, index, tensor)

    def _reading_call(self, mark: int) -> Call | None:
        call = self._calls.at_marks[mark]
        return call if call and call.step.plan.reads and call.node.selected else None

    def _owners(self, slot: int) -> Iterator[tuple[int, int, Call]]:
        for mark, index in self._region.plan.slots[slot].owners:
            if call := self._reading_call(mark):
                yield mark, index, call

    def _targets(self, slot: int) -> list[Target]:
        """A parent's gradient comes before its child's."""
        if slot in self._unreached_slots:
            return []
        outer = self._outer[slot][1] if slot in self._outer else []
        return outer + [(call.node, index, call) for _, index, call in reversed(list(self._owners(slot)))]


def _backward_node(results: list[Any], sequence: int) -> internals.GraphNode:
    """The one autograd node of a compiled backward pass. A result that is a view has nodes of its own before it."""
    nodes = [tensors.graph_node_of(result) for result in results if isinstance(result, Tensor)]
    for node in nodes:
        if node is not None and type(node) is not internals.AccumulateGrad and internals.sequence_of(node) >= sequence:
            if type(node).__name__ == "CompiledFunctionBackward":
                return node
            nodes += [following for following, _ in node.next_functions if following not in nodes]
    return None


def _tangent_of(result: Any, graph_node: internals.GraphNode) -> int | None:
    """Which output of the compiled function the result is, or is a view of."""
    if isinstance(result, Tensor):
        for tensor in (result, internals.base_of(result)):
            if tensor is not None and tensors.graph_node_of(tensor) is graph_node:
                return tensor.output_nr
    return None
