"""The global module hooks. Unlike hooks on each module, they stay out of pickles and leave fused kernels on."""

import itertools
import sys
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from tracer.adapters.torch import internals, markers, owners
from tracer.adapters.torch.backward_timing import tape_of
from tracer.adapters.torch.clocks import Clocks
from tracer.adapters.torch.gradients import Gradients
from tracer.adapters.torch.internals import is_in_compiler, is_jit_tracing, next_sequence
from tracer.adapters.torch.loop import Loop
from tracer.adapters.torch.models import Member, Model, Models
from tracer.adapters.torch.ops.boundaries import Boundaries
from tracer.adapters.torch.parameters import Parameters
from tracer.adapters.torch.patch import Patch
from tracer.adapters.torch.recomputation import Recomputation
from tracer.adapters.torch.sentry import Sentry
from tracer.core.calls import Call, Lane
from tracer.core.notebook import current_cell
from tracer.core.recorder import Recorder
from tracer.core.steps import Step


class ModuleHooks:
    boundaries: Boundaries

    def __init__(
        self,
        recorder: Recorder,
        gradients: Gradients,
        parameters: Parameters,
        loop: Loop,
        clocks: Clocks,
        watched: Callable[[Any], str | None],
    ) -> None:
        self._recorder = recorder
        self._gradients = gradients
        self._parameters = parameters
        self.loop = loop
        self.clocks = clocks
        self.models = Models(recorder.names, watched, parameters.forget, self._step_number)
        self.recomputation = Recomputation(recorder, gradients, loop.threads)
        self.sentry = loop.sentry = Sentry(recorder, self)
        self._trained_in_cell: dict[str, int] = {}

    def install(self) -> list[Any]:
        return [
            internals.GlobalHooks(self._before, self._after),
            # torch.compile(module) warns of any global hook, which would be an error under `-W error`.
            Patch(*internals.HAS_GLOBAL_HOOK, lambda _: _has_hooks_of_others),
        ]

    @internals.never_compiled
    def _before(self, module: Module, args: Any) -> None:
        if is_dynamo_compiling() or is_in_compiler():
            markers.entry(module)
            return
        try:
            self.enter(module, args, perf_counter_ns(), sys._getframe(1))
        except Exception as error:
            self._recorder.fault("tracing", error)
        if self.boundaries.alarms.pending:
            self.boundaries.alarms.raise_pending()

    def enter(self, module: Module, args: Any, began_ns: int, frame: FrameType) -> None:
        """`began_ns` is 0 for a call inside a compiled region, which has no time of its own."""
        recorder = self._recorder
        lane = recorder.lanes.lane
        if not recorder.tracing or lane.is_aside:
            return
        if self.loop.passes and internals.running_graph_node() is not None:
            self.recomputation.enter(module, self.loop.stopwatch())
            return
        parent = lane.innermost(frame)
        running: Model | None = parent.scope if parent else None
        if parent and not parent.step.is_followed:
            return
        member = running.members.get(id(module)) if running else None
        if member is None or member.ref() is not module or member.is_wrapper:
            if is_jit_tracing():
                return
            member = self._find(module, running, frame, parent.owner if parent else 0)
        if parent is None:
            assert member is not None
            if self._begins_new_run(member, module):
                successor: Any = recorder.renew().adapters["torch"]
                successor.modules.enter(module, args, perf_counter_ns(), frame)
                return
            self.boundaries.before_outermost(member, args, frame)
            step = self._step_for(lane, member, module, args)
            if self.sentry.takes(module, frame):
                return
        else:
            step = parent.step
            if member and member.site is parent.node.site and parent.owner != id(module):
                return  # its wrapper stands for it
        if member is None:
            assert parent is not None
            name = owners.class_name(module)
            site = recorder.names.site(f"{parent.node.name}/{name}", "module", parent.node.site.module, name)
        else:
            site = member.site
            if member.model is not running and step.reads:
                self._read_parameters(member.model, step)
        call = recorder.enter(lane, step, site, id(module), frame, args)
        if member:
            call.scope = member.model
        if not call.node.announced:
            self._describe(call, module, frame)
        if parent is None:
            self.boundaries.entered_outermost(call, args, frame)
        if step.is_observed:
            own = owners.unwrapped(module).named_parameters(recurse=False)
            recorder.observers.keep_inputs(call, (args, frame.f_locals.get("kwargs")), own)
        call.sequence = next_sequence()
        if not torch.is_grad_enabled():
            step.has_gradless_call = True
            self.recomputation.gradless.add(call)
        if step.timing and began_ns:
            (lane.tape or tape_of(lane)).mark(call.sequence, call)
            recorder.start_clock(lane, call, began_ns, args)

    @internals.never_compiled
    def _after(self, module: Module, args: Any, result: Any) -> None:
        if is_dynamo_compiling() or is_in_compiler():
            markers.exit(module, result)
            return
        recorder = self._recorder
        lane = recorder.lanes.lane
        began_ns = perf_counter_ns() if lane.tape else 0  # only a thread that has been timed has a tape
        if lane.is_aside:
            return
        try:
            if self.loop.passes and internals.running_graph_node() is not None:
                self.recomputation.exit(module, result, self.loop.stopwatch())
                return
            call = lane.top
            if call and call.owner != id(module):
                call = lane.innermost(sys._getframe(1))
            if call is None or call.owner != id(module):
                return
            recorder.exit(lane, call, result, began_ns)
            call.end_sequence = next_sequence()
            if result is None and (caller := sys._getframe(1)).f_code is internals.FAILED_CALL_CODE:
                self.boundaries.call_failed(call, args, caller)
            elif recorder.checking:
                self.boundaries.after_call(call, module, result)
            if call.parent is None:
                self.after_outermost(call)
            if call.began_ns:
                lane.tape.mark(call.end_sequence, call.parent)
                lane.own_ns += perf_counter_ns() - began_ns
        except Exception as error:
            recorder.fault("tracing", error)
        if self.boundaries.alarms.pending and sys._getframe(1).f_code is not internals.FAILED_CALL_CODE:
            self.boundaries.alarms.raise_pending()

    def after_outermost(self, call: Call) -> None:
        self._gradients.after_forward()
        self._parameters.after_model(call.step)
        self.boundaries.after_outermost()

    def renew_for(self, module: Module, frame: FrameType) -> None:
        """Begins the new run that an outermost call of `module` would begin."""
        if (member := self._find(module, None, frame)) and self._begins_new_run(member, module):
            self._recorder.renew()

    def _find(self, module: Module, running: Model | None, frame: FrameType, caller_id: int = 0) -> Member | None:
        if isinstance(module, torch.jit.ScriptModule):
            self._recorder.notes.once("scripted", "cannot see inside a TorchScript module: it is traced as one node.")
        return self.models.find(module, running, frame, caller_id)

    def _step_number(self) -> int:
        step = self._recorder.steps.current
        return step.number if step else 0

    def _step_for(self, lane: Lane, member: Member, module: Module, args: Any) -> Step:
        recorder, graph = self._recorder, torch.is_grad_enabled()
        if member.model.has_parameters:
            recorder.has_model = True
            step = recorder.steps.at_model_call(
                member.site, training=module.training and graph, graph=graph, can_repeat=not member.has_parameters
            )
        else:
            step = recorder.steps.at_node()
        step.recorded_level = max(step.recorded_level, step.level)
        if step.timing:
            self.clocks.before_outermost(lane, step, itertools.chain(module.parameters(), args))
        return step

    def _begins_new_run(self, member: Member, module: Module) -> bool:
        """In a notebook: whether this trains a new model of a class that an earlier cell trained."""
        model = member.model
        if self._recorder.is_capturing:
            return False
        if model.has_trained or not (model.has_parameters and module.training and torch.is_grad_enabled()):
            return False
        model.has_trained = True
        earlier = self._trained_in_cell.setdefault(model.class_name, current_cell())
        return earlier < model.cell

    def _read_parameters(self, model: Model, step: Step) -> None:
        try:
            self._parameters.before_model(self.models, model, step)
        except Exception as error:
            self._recorder.fault("values", error)

    def _describe(self, call: Call, module: Module, frame: FrameType) -> None:
        """Adds the inputs that a hook is not given: keyword arguments, and the module's own parameters."""
        if (producers := call.step.producers) is None or not hasattr(call, "facts"):
            return
        keywords = self._recorder.tensors_in(frame.f_locals.get("kwargs"))
        names = [node.name for adapter, tensor in keywords for node in adapter.sources(producers, tensor)]
        if "/" not in call.node.site.name.removeprefix(call.scope.name):
            own = owners.unwrapped(module).named_parameters(recurse=False)
            first = producers.get(call.scope) or producers.setdefault(call.scope, _parameter_names(call.scope))
            names += [first.get(id(tensor), f"{call.node.site.name}.{attribute}") for attribute, tensor in own]
        call.facts["inputs"] = list(dict.fromkeys(call.facts["inputs"] + names))


def _parameter_names(model: Model) -> dict[int, str]:
    """A tied parameter is a node only under its first name."""
    modules = [(member.site.name, module) for member in model.members.values() if (module := member.ref()) is not None]
    return {id(p): name for at, module in modules[::-1] for name, p in module.named_parameters(at, recurse=False)}


def _has_hooks_of_others() -> bool:
    return internals.count_global_hooks() > 2
