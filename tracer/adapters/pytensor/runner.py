"""Runs a plan, and turns the function and each Apply node into node events."""

from collections import Counter
from typing import Any

import numpy as np
from pytensor.link.basic import PerformLinker
from pytensor.scan.op import Scan

from tracer.adapters.pytensor import descriptions, internals, kernels
from tracer.adapters.pytensor.checks import Origin, Origins
from tracer.adapters.pytensor.plan import Plan, Task
from tracer.checks import Checks, place_of, wants_note
from tracer.checks.alarms import Place
from tracer.core import steps
from tracer.core.assembly import Core
from tracer.core.calls import Call, Step
from tracer.core.nodes import Site
from tracer.protocol.tables import BACKWARD, FORWARD, PHASES

Known = list[Origin | None]


class Runner:
    """For one call of a function."""

    def __init__(self, core: Core, checks: Checks, step: Step) -> None:
        self._core = core
        self._checks = checks
        self._step = step
        self._thread = core.threads.current
        self._origins = Origins(checks) if core.features.checking else None

    def function(self, site: Site, plan: Plan | None, inputs: list[Any], whole: Any, maker: Any) -> list[Any]:
        """With no plan, the function is one node, and `whole` runs it."""
        paused_ns, core, step, graph = self._thread.program_ns(), self._core, self._step, maker.fgraph
        call = core.recorder.enter(self._thread, step, site, ())
        known = core.faults.call("checked mode", self._check_inputs, call, maker, inputs) if self._origins else None
        if step.plan.reads:
            core.faults.call("values", self._read_parameters, call, maker, inputs)
        if step.plan.is_observed:
            core.observers.keep_inputs(call, inputs)
        is_undone_by_alarm = self._origins and core.settings.on_alarm == "raise"
        updated = [inputs[at] for at in graph.update_mapping.values() if is_undone_by_alarm]
        earlier = [(array, array.copy()) for array in updated if isinstance(array, np.ndarray)]
        core.recorder.start(self._thread, call, paused_ns)
        outputs = None
        try:
            outputs, known = self._graph(plan, call, inputs, known) if plan else (whole(), None)
        finally:
            self._exit(call, outputs)
        if plan and plan.has_backward and call.parent is None:
            step.note_backward()
            scalars = (value for value in outputs if isinstance(value, np.ndarray) and value.shape == ())
            step.set_loss(next((float(value) for value in scalars if value.dtype.kind == "f"), None))
        if self._origins and known:
            names = {out: maker.inputs[at].name or "a shared variable" for out, at in graph.update_mapping.items()}
            core.faults.call("checked mode", self._origins.report, site.name, outputs, known, names)
            for array, values in earlier if core.deferred.error else ():
                array[...] = values  # an update is often computed in place
        return outputs

    def _graph(
        self, plan: Plan, parent: Call | None, inputs: list[Any], known: Known | None
    ) -> tuple[list[Any], Known]:
        """With no `parent`, the nodes only run."""
        values = plan.blank.copy()
        for slot, value in zip(plan.inputs, inputs, strict=True):
            values[slot] = value
        origins: dict[int, Origin | None] = dict(zip(plan.inputs, known or (), strict=False))
        for task in plan.order(values):
            given = [values[slot] for slot in task.inputs]
            if parent:
                outputs = self._task(plan, task, parent, given, origins)
            else:
                outputs = self._inner(task, None, given, None)[0] if task.inner else task.kernel(*given)
            for slot, value in zip(task.outputs, outputs, strict=True):
                values[slot] = value
            for slot in task.frees:
                values[slot] = None
        return [values[slot] for slot in plan.outputs], [origins.get(slot) for slot in plan.outputs]

    def _task(self, plan: Plan, task: Task, parent: Call, given: list[Any], origins: dict[int, Any]) -> list[Any]:
        paused_ns, core, step, thread = self._thread.program_ns(), self._core, self._step, self._thread
        if not task.is_prepared:
            self._prepare(task, given)
        call = core.recorder.enter(thread, step, task.sites.get(parent.node) or self._site(task, parent), ())
        call.line = task.line
        if not call.node.announced:
            makers = dict.fromkeys(plan.makers[slot].label for slot in task.inputs if slot in plan.makers)
            names = [f"{parent.node.name}/{label}" for label in makers]
            call.facts = dict(parent=parent.node.name, inputs=names, file=task.line[0], line=task.line[1])
        before, known = given, None
        if self._origins:
            known = [origins.get(slot) for slot in task.inputs]
            overwritten = {at for places in task.node.op.destroy_map.values() for at in places}
            before = [v.copy() if at in overwritten and isinstance(v, np.ndarray) else v for at, v in enumerate(given)]
        if step.plan.is_observed:
            core.observers.keep_inputs(call, given, may_change=bool(task.node.op.destroy_map))
        core.recorder.start(thread, call, paused_ns)
        try:
            outputs, known = self._inner(task, call, given, known) if task.inner else (task.kernel(*given), known)
        except BaseException as error:
            self._exit(call, None)
            if wants_note(error):
                site = call.node.site
                place = Place(site.name, None, site.op, *task.line, PHASES[site.phase], call.position)
                core.faults.call("error notes", self._checks.note_error_of_call, error, place, before)
            raise
        paused_ns = thread.program_ns()
        if call.node.site.op == "alloc_empty":
            outputs[0].fill(0)  # what happens to lie in that memory would show in statistics and alarms
        core.recorder.exit(thread, call, outputs[0] if len(outputs) == 1 else outputs, paused_ns)
        if self._origins:
            for slot, value in zip(task.outputs, outputs, strict=True):
                origins[slot] = core.faults.call(
                    "checked mode", self._origins.of_output, value, known or [], task, call, before
                )
        thread.resume(paused_ns)
        return outputs

    def _inner(self, task: Task, call: Call | None, given: list[Any], known: Known | None) -> tuple[list[Any], Known]:
        plan = task.inner
        assert plan is not None
        if not isinstance(task.node.op, Scan):
            return self._graph(plan, call, given, known)
        found: Known = list(known or ())

        def iterate(inputs: list[Any]) -> list[Any]:
            iteration = call and self._begin_iteration(task, call)
            # The loop's buffers hide which input comes from where, so a bad one has the first origin so far.
            first = min(filter(None, found), key=lambda origin: origin.birth, default=None) if found else None
            try:
                outputs, origins = self._graph(plan, iteration, inputs, Origins.among(inputs, first))
            finally:
                if iteration:
                    self._exit(iteration, None)
            found[:] = {origin.birth: origin for origin in (*found, *origins) if origin}.values()
            return outputs

        return internals.scan_around(task.node, plan.graph, iterate)(*given), found

    def _begin_iteration(self, task: Task, scan: Call) -> Call | None:
        paused_ns, core, step = self._thread.program_ns(), self._core, self._step
        if len(step.calls) >= steps.MAX_STEP_NODES:
            message = f"a call has over {steps.MAX_STEP_NODES:,} nodes, so a Scan's later iterations are not recorded."
            core.notes.once("long scan", message)
            return None
        site = core.names.site(f"{scan.node.name}/iteration", "function", None, "iteration")
        site.phase = scan.node.site.phase
        call = core.recorder.enter(self._thread, step, site, ())
        if not call.node.announced:
            call.facts = dict(parent=scan.node.name, inputs=[], file=task.line[0], line=task.line[1])
        core.recorder.start(self._thread, call, paused_ns)
        return call

    def _exit(self, call: Call, result: Any) -> None:
        paused_ns = self._thread.program_ns()
        self._core.recorder.exit(self._thread, call, result, paused_ns)
        self._thread.resume(paused_ns)

    def _site(self, task: Task, parent: Call) -> Site:
        name, op = f"{parent.node.name}/{task.label}", descriptions.op_name(task.node.op)
        site = task.sites[parent.node] = self._core.names.site(name, "op", None, op)
        site.phase = BACKWARD if task.is_backward else FORWARD
        return site

    def _prepare(self, task: Task, given: list[Any]) -> None:
        """By now, earlier nodes may have overwritten shared variables, so the call cannot begin again untraced."""
        task.is_prepared = True
        try:
            if task.kernel:
                task.kernel.prepare(given)
        except Exception as error:
            task.kernel = kernels.ThunkKernel(task.node, PerformLinker())
            message = f"Numba could not compile {task.label} alone ({type(error).__name__}), so it runs in Python."
            self._core.notes.once("python kernel", message)

    def _check_inputs(self, call: Call, maker: Any, inputs: list[Any]) -> Known:
        assert self._origins is not None
        given = [value for value, spec in zip(inputs, maker.inputs, strict=True) if not spec.implicit]
        self._checks.keep_batch([value for value in given if isinstance(value, np.ndarray)])
        place = place_of(call, "input")._replace(op=None)
        names = [spec.name or f"input {at}" for at, spec in enumerate(maker.inputs)]
        return [self._origins.of_input(value, name, place) for value, name in zip(inputs, names, strict=True)]

    def _read_parameters(self, call: Call, maker: Any, inputs: list[Any]) -> None:
        """The shared variables that the function updates."""
        core, step, counts = self._core, self._step, Counter[str]()
        for at in maker.fgraph.update_mapping.values():
            if not (adapter := core.adapters.owner_of(value := inputs[at])):
                continue
            name = f"{call.node.name}.{descriptions.numbered(maker.inputs[at].name or 'shared', counts)}"
            node = core.names.node(core.names.site(name, "parameter", None, None))
            position = next(step.positions)
            if not node.announced:
                core.writer.announce(node, step, position, dict(parent=call.node.name, inputs=[]))
            if node.selected:
                adapter.output(Call(node, step, call), position, 0, value)
                if step.plan.is_observed:
                    core.observers.tensor(step, node, None, FORWARD, 0, value)
