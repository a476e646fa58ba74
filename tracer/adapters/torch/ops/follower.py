"""Runs each op, and hands it to whoever wants it: the recorder, as a node, and checked mode."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from time import perf_counter_ns
from typing import Any

import torch

from tracer.adapters.torch.checks.checker import Checker
from tracer.adapters.torch.internals import GraphNode, next_sequence, running_graph_node
from tracer.adapters.torch.metrics.costs import FEATURE as COSTS
from tracer.adapters.torch.metrics.costs import Costs
from tracer.adapters.torch.op_calls import OpCall, ThreadOps
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.ops.mode import FEATURE as FEATURE
from tracer.adapters.torch.ops.mode import Handler, OpMode
from tracer.adapters.torch.parts import Parts
from tracer.checks import wants_note
from tracer.core import source
from tracer.core.calls import Call, Step
from tracer.core.nodes import Node, Site
from tracer.core.stacks import is_out_of_memory
from tracer.core.threads import ThreadState


class OpFollower:
    """The handler of the dispatch mode, which is installed only for op nodes, checked mode and costs."""

    def __init__(self, parts: Parts, checker: Checker, costs: Costs) -> None:
        self._costs = costs
        self._parts = parts
        self._core = parts.core
        self._features = parts.core.features
        self._threads = parts.core.threads
        self._passes = parts.passes
        self._checker = checker
        self._tracker = checker.tracker
        self._padding = checker.padding
        self.mode = OpMode(parts.core.faults)
        self._wants_nodes = self._is_replaying = False
        self._replaying_in: GraphNode = None
        self._sites: dict[tuple[Node | None, str], Site] = {}

    def apply(self) -> None:
        core, features = self._core, self._features
        self._wants_nodes = features.settings.nodes == "op"
        is_wanted = features.tracing and (features.checking or self._wants_nodes) and features.works(FEATURE)
        is_skipped = core.sampler.is_skipping and core.steps.has_model
        handler: Handler | None = self._run if is_wanted and not is_skipped else None
        if core.steps.current and core.steps.current.plan.costs and features.works(FEATURE):
            handler = partial(self._run_counting, handler)
        self.mode.use(handler, is_wanted or features.costs)

    @contextlib.contextmanager
    def replaying(self, is_updating: bool) -> Iterator[None]:
        """For ops that run a second time, to be checked. They are no nodes, and may run inside a backward pass."""
        thread = self._threads.current
        ops = self.ops_of(thread)
        before = self._wants_nodes, self._is_replaying, self._replaying_in, ops.is_updating
        self._wants_nodes, self._is_replaying = False, True
        self._replaying_in, ops.is_updating = running_graph_node(), is_updating
        self.mode.enter_thread()
        try:
            with self._passes.replaying(thread), self._padding.paused():
                yield
        finally:
            self._wants_nodes, self._is_replaying, self._replaying_in, ops.is_updating = before

    def set_updating(self, is_updating: bool) -> None:
        """Says whether this thread's next ops are an optimizer's."""
        thread = self._threads.current
        if is_updating or thread.ops:
            self.ops_of(thread).is_updating = is_updating

    def ops_of(self, thread: ThreadState) -> ThreadOps:
        ops: ThreadOps = thread.ops or ThreadOps()
        thread.ops = ops
        return ops

    def hook_last_outputs(self, thread: ThreadState) -> None:
        if thread.ops and thread.ops.unhooked:
            (call, outputs), thread.ops.unhooked = thread.ops.unhooked, None
            for index, reference in enumerate(outputs):
                if (tensor := reference()) is not None and tensor.requires_grad:
                    self._parts.gradients.watch_op(call, index, tensor)
        if self._padding.has_unhooked_outputs:
            self._padding.hook_last_outputs()

    def _run_counting(self, run: Handler | None, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """The handler in a step whose costs are measured. `run` is the handler that it would have had."""
        result = run(operator, args, kwargs) if run else operator.run(*args, **kwargs)
        if not self._is_replaying:
            self._core.faults.call(COSTS, self._costs.add_op, operator, args, kwargs, result)
        return result

    def _run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        graph_node = running_graph_node() if self._passes.running else None
        if graph_node is self._replaying_in:
            graph_node = None
        if graph_node is not None and not operator.makes_values and not torch.is_grad_enabled():
            return operator.run(*args, **kwargs)  # half of a backward pass's ops, and nothing to learn from
        thread, is_checking = self._threads.local.state, self._features.checking
        paused_ns = perf_counter_ns() - thread.tracer_ns
        if thread.ignores_hooks:
            return operator.run(*args, **kwargs)
        op_call = call = saved = None
        try:
            ops = thread.ops or self.ops_of(thread)
            if ops.unhooked or self._padding.has_unhooked_outputs:
                self.hook_last_outputs(thread)
            is_forward = graph_node is None and not ops.is_updating
            if is_forward and operator.name != "detach":  # autograd's own, for each tensor that it saves
                op_call, call = self._begin_forward(thread, ops, operator, args, kwargs)
            elif not is_forward and next_sequence() > ops.sequence:
                op_call = self._claim_elsewhere(thread, operator, graph_node, args)
            if operator.needs_earlier_values and is_checking:
                saved = self._tracker.before_write(operator, args, kwargs)
            if call:
                self._core.recorder.start(thread, call, paused_ns, args)
            else:
                thread.tracer_ns = perf_counter_ns() - paused_ns
        except Exception as error:
            self.mode.fail(error)
            if call:
                thread.running_call = call.parent
            return operator.run(*args, **kwargs)
        try:
            result = operator.run(*args, **kwargs)
        except BaseException as error:
            faults = self._core.faults
            if call:
                faults.call(
                    FEATURE, self._end_node, thread, operator, call, op_call, None, perf_counter_ns() - thread.tracer_ns
                )
            faults.call("error notes", self._note_error, error, op_call, ops, graph_node, operator, args, kwargs)
            raise
        paused_ns = perf_counter_ns() - thread.tracer_ns
        try:
            if call:
                self._end_node(thread, operator, call, op_call, None if operator.is_unwritten else result, paused_ns)
            if is_checking:
                if operator.makes_values and not self._tracker.is_clean(operator, result):
                    culprit = partial(self._culprit, op_call, ops, operator, graph_node)
                    self._tracker.after_op(culprit, operator, args, kwargs, result, saved)
                if is_forward:
                    self._checker.after_op(op_call, operator, args, kwargs, result)
        except Exception as error:
            self.mode.fail(error)
        thread.tracer_ns = perf_counter_ns() - paused_ns
        # The guard around a replay would take an alarm for a fault of ours.
        if self._core.deferred.error and not self._is_replaying:
            self._core.deferred.raise_now()
        return result

    def _claim_elsewhere(self, thread: ThreadState, operator: Operator, graph_node: GraphNode, args: Any) -> OpCall:
        """For an op that makes an autograd node in a backward pass or in an update."""
        ops: ThreadOps = thread.ops
        op_call = self._call_elsewhere(ops, operator, graph_node)
        ops.makers.begin(self._core.steps.current)
        ops.claim(op_call, next_sequence(), operator, args)
        self._passes.node_threads.note_work(thread)
        return op_call

    def _begin_forward(
        self, thread: ThreadState, ops: ThreadOps, operator: Operator, args: Any, kwargs: Any
    ) -> tuple[OpCall, Call | None]:
        core, parent, sequence = self._core, thread.running_call, next_sequence()
        builds_graph = sequence > ops.sequence
        step = parent.step if parent else self._step_outside(builds_graph)
        name = operator.name
        if operator.depends_on_context:
            name = operator.name_in_context(args, parent.node.site.op if parent else None, ops.last_op == "t")
        ops.last_op = name
        key = parent.node if parent else None, name
        site = self._sites.get(key) or self._new_site(parent, name)
        call, repeat, position = None, 0, 0
        if step and self._wants_nodes and (step.plan.reads or step.plan.timing):
            call = core.recorder.enter(thread, step, site, (args, kwargs))
            repeat = step.repeats[site]
            if step.plan.is_observed:
                core.observers.keep_inputs(call, (args, kwargs), may_change=bool(operator.written))
        elif step:
            repeat = step.count_repeat(site)
            position = next(step.positions)
        op_call = OpCall(parent, name, repeat, source.user_frame(sys._getframe(3)), position, "forward")
        if builds_graph:
            ops.makers.begin(step)
            ops.claim(op_call, sequence, operator, args)
        return op_call, call

    def _step_outside(self, builds_graph: bool) -> Step | None:
        core, before = self._core, self._core.steps.current
        if builds_graph and not core.steps.has_model:
            step = core.steps.at_graph_op()
        elif core.steps.current:
            step = core.steps.at_node() if self._wants_nodes else core.steps.current
        else:
            return None
        if step is not before:
            self.mode.undo_entry_in_handler()
        if builds_graph and step.plan.timing:
            core.threads.current.makers.begin(step)
        return step

    def _new_site(self, parent: Call | None, name: str) -> Site:
        prefix, module = (parent.node.name, parent.node.site.module) if parent else ("", None)
        site = self._sites[parent.node if parent else None, name] = self._core.names.site(
            f"{prefix}/{name}", "op", module, name
        )
        return site

    def _end_node(
        self, thread: ThreadState, operator: Operator, call: Call, op_call: Any, result: Any, paused_ns: int
    ) -> None:
        step, ops = call.step, thread.ops
        # A view gets its `_base` only after we return, and without one the kernel would not ask for its sign.
        is_negated = step.plan.reads and operator.is_view and type(result) is torch.Tensor and result.is_neg()
        self._core.recorder.exit(thread, call, result.resolve_neg() if is_negated else result, paused_ns)
        op_call.position = call.position
        # With gradients off, an ATen op that has an autograd node is only the first op of a custom function.
        if not op_call.builds_graph or not (torch.is_grad_enabled() or operator.func.namespace != "aten"):
            return
        call.sequence, call.end_sequence = ops.makers.starts[-1], ops.sequence
        if step.plan.timing:
            thread.makers.mark(call.sequence, call)
            thread.makers.mark(call.end_sequence, call.parent)
        if step.plan.reads and call.node.selected:
            ops.unhooked = call, [weakref.ref(tensor) for _, tensor in self._core.adapters.tensors_in(result)]

    def _culprit(self, op_call: OpCall | None, ops: ThreadOps, operator: Operator, graph_node: GraphNode) -> OpCall:
        return op_call or self._call_elsewhere(ops, operator, graph_node)

    def _call_elsewhere(self, ops: ThreadOps, operator: Operator, graph_node: GraphNode) -> OpCall:
        step = self._core.steps.current
        position = next(step.positions) if step else 0
        if graph_node is None:
            phase = "update" if ops.is_updating else "forward"
            return OpCall(None, operator.name, 0, source.user_frame(sys._getframe()), position, phase)
        maker = self._passes.node_threads.thread_of(graph_node).ops or ops
        return maker.call_in_backward(
            operator, graph_node, self._parts.recomputation.running(), self._passes.entry_code, position
        )

    def _note_error(
        self, error: BaseException, op_call: OpCall | None, ops: ThreadOps, graph_node: GraphNode, *op: Any
    ) -> None:
        if op_call and not op_call.parent and is_out_of_memory(error):  # no module's hook will see it
            self._core.stacks.note_failure(error)
        if wants_note(error):
            self._checker.errors.note_op(error, op_call or self._call_elsewhere(ops, op[0], graph_node), *op)
