"""One run of a region: its rows, forward and backward."""

from collections.abc import Iterator
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.compiled import taps
from tracer.adapters.torch.compiled.calls import RegionCalls
from tracer.adapters.torch.compiled.probe import PROBE, Parts
from tracer.adapters.torch.compiled.region import Region, Variant
from tracer.adapters.torch.compiled.replay import Replay
from tracer.adapters.torch.gradients import Target
from tracer.checks import wants_note
from tracer.core.calls import Call
from tracer.core.nodes import Form
from tracer.protocol.tables import FORWARD


class Execution:
    def __init__(self, parts: Parts, region: Region, args: Any, calls: RegionCalls) -> None:
        self._parts = parts
        self._recorder = parts.recorder
        self._region = region
        self._calls = calls
        self._forms = region.plan.forms(args)
        self._replay: Replay | None = None
        self._was_aside = False
        self._outer: dict[int, tuple[Form, list[Target]]] = {}
        """For a slot that is a result, the calls around the region that return it."""
        self._result_tangents: list[int | None] = []
        """For each result, its place among the gradients that the compiled backward pass is given."""
        self._unreached_slots: frozenset[int] = frozenset()

    def run(self, args: Any) -> Any:
        recorder, region, lane = self._recorder, self._region, self._recorder.lanes.lane
        if recorder.checking:
            self._replay = recorder.guarded("checked mode", Replay, self._parts, region, self._calls, args)
            if self._replay and region.is_eager:
                return self._replay.run_for_real(self._watch)
        top, sequence = lane.top, internals.next_sequence()
        timed = recorder.guarded("timing", self._begin_timing, args)
        lane.is_aside, taps.running.take, taps.running.watch = True, self._take, self._watch
        try:
            results = region.compiled(*args) if region.sink is None else region.compiled(*args, region.sink)
        except Exception as error:
            if wants_note(error):
                recorder.guarded("error notes", self._note_error, error, args)
            raise
        finally:
            ended_ns = perf_counter_ns()
            lane.is_aside, taps.running.take, taps.running.watch = False, None, None
            if timed:
                recorder.guarded("timing", self._end_timing, timed, ended_ns)
            lane.top = top
        results, extras = (results, ()) if region.sink is None else (results[:-2], results[-2:])
        recorder.guarded(PROBE, self._after_forward, results, extras, sequence)
        if self._replay:
            recorder.guarded("checked mode", self._replay.after_forward, results)
        lane.own_ns += perf_counter_ns() - ended_ns
        return results

    def _note_error(self, error: Exception, args: Any) -> None:
        (self._replay or Replay(self._parts, self._region, self._calls, args)).note_error(error)

    def _begin_timing(self, args: Any) -> Call | None:
        recorder, lane, parent = self._recorder, self._recorder.lanes.lane, self._calls.outer
        if not recorder.settings.timing:
            return None
        began_ns = perf_counter_ns()
        while parent and parent.step.timing and not parent.began_ns:  # DDP cuts a graph in the middle of a call
            parent = parent.parent
        trains = torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)
        if not parent and trains and not recorder.has_model:
            recorder.steps.at_graph_op()
        step = parent.step if parent else recorder.steps.at_node()
        if not step.timing:
            return None
        prefix, module = (parent.node.name, parent.node.site.module) if parent else ("", None)
        lane.top = parent
        site = recorder.names.site(f"{prefix}/compiled", "region", module, "compiled region")
        call = recorder.enter(lane, step, site, 0, None, args)
        if hasattr(call, "facts"):
            call.facts["contains"] = self._calls.names()
            recorder.notes.once(
                "compiled timing",
                f"a compiled region such as {call.node.name} is timed whole, as its kernels are fused across modules. "
                "nodes.contains lists the modules in each.",
            )
        if not parent:
            self._parts.hooks.clocks.before_outermost(lane, step, args)
        self._parts.hooks.clocks.start(lane, call, began_ns)
        return call

    def _end_timing(self, call: Call, ended_ns: int) -> None:
        lane = self._recorder.lanes.lane
        self._recorder.exit(lane, call, None, ended_ns)
        self._parts.hooks.clocks.stop(lane, call)

    def _after_forward(self, results: Any, extras: Any, sequence: int) -> None:
        recorder, region = self._recorder, self._region
        for number, mark in enumerate(region.plan.marks):
            for index, output in enumerate(mark.outputs):
                if (call := self._reading_call(number)) and (output.unreadable or region.sink is None):
                    reading = self._forms[number][index], None, None
                    recorder.value(call.step, call.node, call.position, FORWARD, index, reading)
                    if output.unreadable and region.variant is not Variant.NOTHING:
                        recorder.skip(output.unreadable)
        if region.is_fused and not region.is_eager:
            for slot, packed in enumerate(self._parts.values.of_totals(extras[1], 1.0)):
                for number, index, call in self._owners(slot):
                    form = self._forms[number][index]
                    recorder.value(call.step, call.node, call.position, FORWARD, index, (form, packed, None))
        for result, makers in zip(results, region.plan.output_makers, strict=False):
            maker = max((maker for maker in makers if maker.is_call), default=None)
            call = maker and self._calls.at_marks[maker.number]
            if call and call.step.producers is not None and isinstance(result, Tensor):
                recorder.adapters["torch"].produced(call.step.producers, result, call.node)
        if (graph_node := _backward_node([*extras, *results], sequence)) is not None:
            if self._replay:
                self._replay.expect_backward(graph_node)
            for at, slot in region.plan.shared_results.items() if region.sink is not None else ():
                if self._calls.outer and isinstance(result := results[at], Tensor):
                    targets = self._outer.setdefault(slot, (tensors.form_of(result), []))[1]
                    self._parts.gradients.divert(result, targets)
            self._result_tangents = [_tangent_of(result, graph_node) for result in results]
            graph_node.register_prehook(self._before_backward)
            graph_node.register_hook(self._after_backward)
            edges = enumerate(graph_node.next_functions)
            self._sink_at = next((at for at, (node, _) in edges if getattr(node, "variable", 0) is region.sink), None)

    def _before_backward(self, gradients: Any) -> None:
        lane = self._recorder.lanes.lane
        self._was_aside, lane.is_aside, taps.running.take = lane.is_aside, True, self._take
        self._parts.hooks.loop.on_failure.append(lambda: setattr(lane, "is_aside", self._was_aside))
        self._recorder.guarded(PROBE, self._find_unreached_slots, gradients)

    def _find_unreached_slots(self, tangents: Any) -> None:
        """The compiled pass takes zeros for a result that the loss does not use, where eager mode computes nothing."""
        given = {at for at, tangent in enumerate(tangents) if tangent is not None}
        unused = frozenset(number for number, at in enumerate(self._result_tangents) if not (at is None or at in given))
        # A gradient that is no result's is that of an input which the region has overwritten.
        is_known = given <= set(self._result_tangents)
        self._unreached_slots = self._region.reach.slots_without_gradient(unused) if is_known else frozenset()

    def _after_backward(self, gradients: Any, tangents: Any) -> Any:
        recorder = self._recorder
        recorder.lanes.lane.is_aside, taps.running.take = self._was_aside, None
        self._parts.hooks.loop.on_failure.pop()
        recorder.guarded(PROBE, self._record_gradients, None if self._sink_at is None else gradients[self._sink_at])
        if self._replay:
            recorder.guarded("checked mode", self._replay.after_backward, gradients, tangents)
        if not internals.keeps_graph():
            self._replay = None  # it has the region's inputs, and the program may keep its loss
        return tuple(None if at == self._sink_at else gradient for at, gradient in enumerate(gradients))

    def _record_gradients(self, found: Tensor | None) -> None:
        region, gradients = self._region, self._parts.gradients
        if region.sink is not None and not region.is_fused:
            return
        slots = range(len(region.plan.slots))
        packed = [None for _ in slots] if found is None else self._parts.values.of_totals(found, gradients.divisor)
        for slot in reversed(slots):
            if (targets := self._targets(slot)) and region.plan.slots[slot].output.requires_grad:
                forms = (self._forms[number][index] for number, index, _ in self._owners(slot))
                gradients.record_reading(targets, (next(forms, None) or self._outer[slot][0], packed[slot], None))

    def _take(self, slot: int, phase: int, tensor: Tensor) -> None:
        recorder, lane, began_ns = self._recorder, self._recorder.lanes.lane, perf_counter_ns()
        lane.is_aside = False
        try:
            if recorder.observers.all:
                with internals.unseen():
                    tensor = tensor.clone()  # the compiled code will use its memory again
            if phase == FORWARD:
                for _, index, call in self._owners(slot):
                    self._parts.values.record_output(call, call.position, index, tensor)
                    if call.step.is_observed:
                        recorder.observers.tensor(call.step, call.node, call, FORWARD, index, tensor)
                lane.own_ns += perf_counter_ns() - began_ns
            elif targets := self._targets(slot):
                self._parts.gradients.record(targets, tensor)
        except Exception as error:
            recorder.fault("values", error)
        finally:
            lane.is_aside = True

    def _watch(self, slot: int, tensor: Tensor) -> None:
        self._take(slot, FORWARD, tensor)
        for _, index, call in self._owners(slot) if tensor.requires_grad and torch.is_grad_enabled() else ():
            self._recorder.guarded("values", self._parts.gradients.watch, call, index, tensor)

    def _reading_call(self, mark: int) -> Call | None:
        call = self._calls.at_marks[mark]
        return call if call and call.step.reads and call.node.selected else None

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
