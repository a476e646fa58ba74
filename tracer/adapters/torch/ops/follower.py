"""Runs each op, and hands it to whoever wants it: the recorder, as a node, and checked mode."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from time import perf_counter_ns
from typing import Any

import torch

from tracer.adapters.torch import internals
from tracer.adapters.torch.backward_timing import tape_of
from tracer.adapters.torch.checks import TorchChecks
from tracer.adapters.torch.gradients import Gradients
from tracer.adapters.torch.internals import next_sequence, running_graph_node
from tracer.adapters.torch.loop import Loop
from tracer.adapters.torch.op_calls import OpCall, OpLane
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.ops.mode import OpMode
from tracer.adapters.torch.recomputation import Recomputation
from tracer.checks import wants_note
from tracer.core import source
from tracer.core.calls import Call, Lane
from tracer.core.nodes import Node, Site
from tracer.core.recorder import Recorder
from tracer.core.steps import Step

PROBE = "op tracing"


class OpFollower:
    def __init__(
        self, recorder: Recorder, gradients: Gradients, loop: Loop, recomputation: Recomputation, checks: TorchChecks
    ) -> None:
        self._recorder = recorder
        self._gradients = gradients
        self._loop = loop
        self._recomputation = recomputation
        self._checks = checks
        self._alarms = checks.alarms
        self.mode = OpMode(self._fault)
        self._wants_nodes = False
        self._replaying_in: Any = None
        self._may_raise = True
        self._sites: dict[tuple[Node | None, str], Site] = {}

    def apply(self) -> None:
        recorder = self._recorder
        self._wants_nodes = recorder.settings.nodes == "op"
        is_wanted = recorder.tracing and (recorder.checking or self._wants_nodes) and recorder.works(PROBE)
        self.mode.handler = self._run if is_wanted and not (recorder.is_resting and recorder.has_model) else None
        self.mode.must_stay &= is_wanted
        self.mode.enter_thread()
        self.mode.after_outermost()

    @contextlib.contextmanager
    def replaying(self, is_updating: bool) -> Iterator[None]:
        """For ops that run a second time, to be checked. They are no nodes, and may run inside a backward pass."""
        lane, loop = self._recorder.lanes.lane, self._loop
        changes: list[tuple[object, str, object]] = [
            (self, "_wants_nodes", False),
            (self, "_may_raise", False),  # the guard around a replay would take an alarm for a fault of ours
            (self, "_replaying_in", running_graph_node()),
            (loop.threads, "caller", lane),
            (loop, "engine_code", internals.plain_grad.__code__),
            (loop, "passes", loop.passes + 1),
            (self.op_lane(lane), "is_updating", is_updating),
            (self._checks.padding, "flows", []),
        ]
        self.mode.enter_thread()
        with contextlib.ExitStack() as stack:
            for owner, name, value in changes:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield

    def op_lane(self, lane: Lane) -> OpLane:
        ops: OpLane = lane.ops or OpLane()
        lane.ops = ops
        return ops

    def hook_last_outputs(self, lane: Lane) -> None:
        if lane.ops and lane.ops.unhooked:
            (call, outputs), lane.ops.unhooked = lane.ops.unhooked, None
            for index, reference in enumerate(outputs):
                if (tensor := reference()) is not None and tensor.requires_grad:
                    self._gradients.watch_op(call, index, tensor)
        if self._checks.padding.unhooked:
            self._checks.padding.hook_last_outputs()

    def _run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        graph_node = running_graph_node() if self._loop.passes else None
        if graph_node is self._replaying_in:
            graph_node = None
        if graph_node is not None and not operator.makes_values and not torch.is_grad_enabled():
            return operator.run(*args, **kwargs)  # half of a backward pass's ops, and nothing to learn from
        began_ns, recorder, checks = perf_counter_ns(), self._recorder, self._checks
        lane = recorder.lanes.lane
        if lane.is_aside:
            return operator.run(*args, **kwargs)
        op_call = call = saved = None
        try:
            ops = lane.ops or self.op_lane(lane)
            if ops.unhooked or checks.padding.unhooked:
                self.hook_last_outputs(lane)
            if graph_node is None and not ops.is_updating:
                if operator.name != "detach":  # autograd's own, for each tensor that it saves
                    op_call, call = self._begin_forward(lane, ops, operator, args, kwargs)
            elif (sequence := next_sequence()) > ops.sequence:
                op_call = self._call_elsewhere(ops, operator, graph_node)
                ops.tape.begin(recorder.steps.current)
                ops.claim(op_call, sequence, operator, args)
                self._loop.threads.note_work(lane)
            if operator.needs_earlier_values and recorder.checking:
                saved = checks.before_write(operator, args, kwargs)
            if call and call.step.timing:
                recorder.start_clock(lane, call, began_ns, args)
            else:
                lane.own_ns += perf_counter_ns() - began_ns
        except Exception as error:
            self._fault(error)
            if call:
                lane.top = call.parent
            return operator.run(*args, **kwargs)
        try:
            result = operator.run(*args, **kwargs)
        except BaseException as error:
            if call:
                recorder.guarded(PROBE, self._end_node, lane, operator, call, op_call, None, perf_counter_ns())
            recorder.guarded("error notes", self._note_error, error, op_call, ops, graph_node, operator, args, kwargs)
            raise
        began_ns = perf_counter_ns()
        try:
            if call:
                self._end_node(lane, operator, call, op_call, None if operator.is_unwritten else result, began_ns)
            if recorder.checking:
                if operator.makes_values and not checks.is_clean(operator, result):
                    culprit = partial(self._culprit, op_call, ops, operator, graph_node)
                    checks.after_op(culprit, operator, args, kwargs, result, saved)
                if graph_node is None and not ops.is_updating:
                    checks.after_forward_op(op_call, operator, args, kwargs, result)
        except Exception as error:
            self._fault(error)
        lane.own_ns += perf_counter_ns() - began_ns
        if self._alarms.pending and self._may_raise:
            self._alarms.raise_pending()
        return result

    def _begin_forward(
        self, lane: Lane, ops: OpLane, operator: Operator, args: Any, kwargs: Any
    ) -> tuple[OpCall, Call | None]:
        recorder, parent, sequence = self._recorder, lane.top, next_sequence()
        builds_graph = sequence > ops.sequence
        step = parent.step if parent else self._step_outside(builds_graph)
        name = operator.name
        if operator.depends_on_context:
            name = operator.name_in_context(args, parent.node.site.op if parent else None, ops.last_op == "t")
        ops.last_op = name
        key = parent.node if parent else None, name
        site = self._sites.get(key) or self._new_site(parent, name)
        call, repeat, position = None, 0, 0
        if step and self._wants_nodes and (step.reads or step.timing):
            call = recorder.enter(lane, step, site, 0, None, (args, kwargs))
            repeat = step.repeats[site]
            if step.is_observed:
                recorder.observers.keep_inputs(call, (args, kwargs), may_change=bool(operator.written))
        elif step:
            repeat = step.repeats[site] = step.repeats.get(site, -1) + 1
            position = next(step.positions)
        op_call = OpCall(parent, name, repeat, source.user_frame(sys._getframe(3)), position, "forward")
        if builds_graph:
            ops.tape.begin(step)
            ops.claim(op_call, sequence, operator, args)
        return op_call, call

    def _step_outside(self, builds_graph: bool) -> Step | None:
        recorder = self._recorder
        if builds_graph and not recorder.has_model:
            step = recorder.steps.at_graph_op()
        elif recorder.steps.current:
            step = recorder.steps.at_node() if self._wants_nodes else recorder.steps.current
        else:
            return None
        if builds_graph and step.timing:
            tape_of(recorder.lanes.lane).begin(step)
        return step

    def _new_site(self, parent: Call | None, name: str) -> Site:
        prefix, module = (parent.node.name, parent.node.site.module) if parent else ("", None)
        site = self._sites[parent.node if parent else None, name] = self._recorder.names.site(
            f"{prefix}/{name}", "op", module, name
        )
        return site

    def _end_node(self, lane: Lane, operator: Operator, call: Call, op_call: Any, result: Any, began_ns: int) -> None:
        step, ops = call.step, lane.ops
        # A view gets its `_base` only after we return, and without one the kernel would not ask for its sign.
        is_negated = step.reads and operator.is_view and type(result) is torch.Tensor and result.is_neg()
        self._recorder.exit(lane, call, result.resolve_neg() if is_negated else result, began_ns)
        op_call.position = call.position
        # With gradients off, an ATen op that has an autograd node is only the first op of a custom function.
        if not op_call.builds_graph or not (torch.is_grad_enabled() or operator.func.namespace != "aten"):
            return
        call.sequence, call.end_sequence = ops.tape.starts[-1], ops.sequence
        if step.timing:
            tape = tape_of(lane)
            tape.mark(call.sequence, call)
            tape.mark(call.end_sequence, call.parent)
        if step.reads and call.node.selected:
            ops.unhooked = call, [weakref.ref(tensor) for _, tensor in self._recorder.tensors_in(result)]

    def _culprit(self, op_call: OpCall | None, ops: OpLane, operator: Operator, graph_node: Any) -> OpCall:
        return op_call or self._call_elsewhere(ops, operator, graph_node)

    def _call_elsewhere(self, ops: OpLane, operator: Operator, graph_node: Any) -> OpCall:
        step = self._recorder.steps.current
        position = next(step.positions) if step else 0
        if graph_node is None:
            phase = "update" if ops.is_updating else "forward"
            return OpCall(None, operator.name, 0, source.user_frame(sys._getframe()), position, phase)
        maker = self._loop.threads.lane_of(graph_node).ops or ops
        return maker.call_in_backward(
            operator, graph_node, self._recomputation.running(), self._loop.engine_code, position
        )

    def _note_error(self, error: Exception, op_call: OpCall | None, ops: OpLane, graph_node: Any, *op: Any) -> None:
        if wants_note(error):
            self._checks.note_op_error(error, op_call or self._call_elsewhere(ops, op[0], graph_node), *op)

    def _fault(self, error: Exception) -> None:
        self._recorder.fault(PROBE, error)
        self.mode.handler = None
