"""Turns the calls of modules into nodes."""

import itertools
import sys
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Module

from tracer.adapters.torch import internals, owners
from tracer.adapters.torch.hooks.boundaries import Boundaries
from tracer.adapters.torch.hooks.repeated_calls import RepeatedCalls
from tracer.adapters.torch.hooks.switch import HookSwitch
from tracer.adapters.torch.internals import next_sequence
from tracer.adapters.torch.models import Member, Model
from tracer.adapters.torch.parts import Parts
from tracer.core.calls import Call, Step
from tracer.core.nodes import Site
from tracer.core.notebook import current_cell
from tracer.core.threads import ThreadState
from tracer.protocol.tables import FORWARD


class ModuleCalls:
    """Names calls one by one. The module hooks call `enter` and `exit` for those that are in no event log, and a
    compiled region calls `enter` for each module inside it.

    What happens once in a step belongs to the outermost call, so that the code for the others stays short.
    """

    def __init__(
        self, parts: Parts, boundaries: Boundaries, begin_new_run: Callable[[], "ModuleCalls"], switch: HookSwitch
    ) -> None:
        self.models = parts.models
        self._parts = parts
        self._core = parts.core
        self._features = parts.core.features
        self._threads = parts.core.threads
        self._recorder = parts.core.recorder
        self._passes = parts.passes
        self._gradients = parts.gradients
        self._record_directly = parts.values.record_directly
        self.repeated = RepeatedCalls(parts)
        self._boundaries = boundaries
        self._begin_new_run = begin_new_run
        self._switch = switch
        self._trained_in_cell: dict[str, int] = {}

    def enter(self, module: Module, args: Any, frame: FrameType, is_compiled: bool = False) -> None:
        """A call inside a compiled region has no time of its own."""
        thread = self._threads.local.state
        paused_ns = perf_counter_ns() - thread.tracer_ns
        if thread.ignores_hooks or not self._features.tracing:
            return
        if self._passes.running and internals.running_graph_node() is not None:
            self._parts.recomputation.enter(module)
            return
        parent = thread.innermost(frame)
        model = parent and parent.model
        member = model.members.get(id(module)) if model else None
        # Nearly every call is of a known part of the model that is running.
        is_known = member is not None and member.ref() is module and not member.is_wrapper
        if parent and member and is_known and member.site is not parent.node.site and parent.step.plan.is_followed:
            call: Call | None = self._recorder.enter(thread, parent.step, member.site, args, id(module), frame)
        elif parent:
            call = self._enter_other(thread, parent, module, args, frame)
        else:
            call = self._enter_outermost(thread, module, args, frame, is_compiled)
        if call is None:
            thread.resume(paused_ns)
            return
        plan = call.step.plan
        if call.facts or plan.is_observed:
            self._note_inputs(call, module, args, frame)
        if call.parent is None and not is_compiled:
            self.repeated.begin(thread, call, module)
        call.sequence = next_sequence()
        if not is_grad_enabled():
            self._parts.recomputation.note_gradless(call)
        if plan.timing and not is_compiled:
            thread.makers.mark(call.sequence, call)
            self._recorder.start(thread, call, paused_ns, args)
        else:
            thread.tracer_ns = perf_counter_ns() - paused_ns

    def exit(self, module: Module, args: Any, result: object) -> None:
        """Only the hook may call this, since it looks at the frame of the hook's caller."""
        thread = self._threads.local.state
        paused_ns = perf_counter_ns() - thread.tracer_ns
        if thread.ignores_hooks:
            return
        if self._passes.running and internals.running_graph_node() is not None:
            self._parts.recomputation.exit(module, result)
            return
        thread.close_log()
        call = thread.running_call
        if call is None or call.owner != id(module):
            call = thread.innermost(sys._getframe(2))
            if call is None or call.owner != id(module):
                return
        self._recorder.end(thread, call, result, paused_ns)
        self._record_outputs(call, result)
        call.end_sequence = next_sequence()
        if result is None and sys._getframe(2).f_code is internals.FAILED_CALL_CODE:
            self._boundaries.call_failed(call, args, sys._getframe(2))
        elif self._features.checking:
            self._boundaries.after_call(call, module, result)
        if call.parent is None:
            self.repeated.end(call)
            self.after_outermost(call, result)
        if call.began_ns:
            thread.makers.mark(call.end_sequence, call.parent)
        thread.tracer_ns = perf_counter_ns() - paused_ns

    def after_logged(self, call: Call, module: Module, result: object) -> None:
        """A tensor cannot wait for the log to be read, because a later in-place op may overwrite it."""
        thread = self._threads.local.state
        paused_ns = perf_counter_ns() - thread.tracer_ns
        self._record_outputs(call, result)
        if self._features.checking:
            self._boundaries.after_call(call, module, result)
        thread.tracer_ns = perf_counter_ns() - paused_ns

    def _record_outputs(self, call: Call, result: Any) -> None:
        """One plain tensor is the commonest case, and needs no search for tensors and their adapters."""
        step = call.step
        if not (step.plan.statistics_only and type(result) is Tensor and step.producers is None and call.node.selected):
            self._recorder.record_outputs(call, result)
            return
        try:
            if not self._record_directly(step, call.node, call.position, FORWARD, 0, result, 1.0):
                self._parts.values.record_output(call, call.position, 0, result)
            if result.requires_grad and is_grad_enabled():
                self._gradients.watch(call, 0, result)
        except Exception as error:
            self._core.faults.report("values", error)

    def after_outermost(self, call: Call, result: object = None) -> None:
        self._gradients.after_forward()
        self._parts.parameters.after_model(call.step)
        self._boundaries.after_outermost(call, result)

    def renew_for(self, module: Module, frame: FrameType) -> None:
        """Begins the new run that an outermost call of `module` would begin."""
        member = self._find(module, None, frame)
        if member and self._begins_new_run(member, module):
            self._begin_new_run()

    def _enter_other(
        self, thread: ThreadState, parent: Call, module: Module, args: Any, frame: FrameType
    ) -> Call | None:
        step, running = parent.step, parent.model
        if not step.plan.is_followed:
            return None
        member = running.members.get(id(module)) if running else None
        if member is None or member.ref() is not module or member.is_wrapper:
            if internals.is_jit_tracing():
                return None
            member = self._find(module, running, frame, parent.owner)
        if member is None:  # the parent has just made it
            name, outer = owners.class_name(module), parent.node
            site = self._core.names.site(f"{outer.name}/{name}", "module", outer.site.module, name)
            return self._begin_call(thread, step, site, running, module, args, frame)
        if member.site is parent.node.site and parent.owner != id(module):
            return None  # its wrapper stands for it
        if member.model is not running:
            self._read_parameters(member.model, step)
        return self._begin_call(thread, step, member.site, member.model, module, args, frame)

    def _enter_outermost(
        self, thread: ThreadState, module: Module, args: Any, frame: FrameType, is_compiled: bool
    ) -> Call | None:
        member = None if internals.is_jit_tracing() or owners.is_redirected(module) else self._find(module, None, frame)
        if member is None:
            return None
        if self._begins_new_run(member, module):
            self._begin_new_run().enter(module, args, frame, is_compiled)
            return None
        self._boundaries.before_outermost(member, args, frame)
        step = self._step_for(member, module)
        is_training = owners.is_training_call(module)
        if member.model.has_parameters and self._boundaries.before_model(step, member, is_training, args, frame):
            self._switch.follow_plan()
        step.note_recording()
        if step.plan.timing:
            self._parts.clocks.before_outermost(thread, step, itertools.chain(module.parameters(), args))
        if self._switch.skips(module, frame):
            return None
        self._read_parameters(member.model, step)
        call = self._begin_call(thread, step, member.site, member.model, module, args, frame)
        self._boundaries.entered_outermost(call, args, frame)
        return call

    def _begin_call(
        self, thread: ThreadState, step: Step, site: Site, model: Model, module: Module, args: Any, frame: FrameType
    ) -> Call:
        call = self._recorder.enter(thread, step, site, args, id(module), frame)
        call.model = model
        return call

    def _note_inputs(self, call: Call, module: Module, args: Any, frame: FrameType) -> None:
        if call.facts:
            call.facts["inputs"] = list(dict.fromkeys(call.facts["inputs"] + self._other_inputs(call, module, frame)))
        if call.step.plan.is_observed:
            own = owners.unwrapped(module).named_parameters(recurse=False)
            self._core.observers.keep_inputs(call, (args, frame.f_locals.get("kwargs")), own)

    def _find(self, module: Module, running: Model | None, frame: FrameType, caller_id: int = 0) -> Member | None:
        if isinstance(module, torch.jit.ScriptModule):
            self._core.notes.once("scripted", "cannot see inside a TorchScript module: it is traced as one node.")
        return self.models.find(module, running, frame, caller_id)

    def _step_for(self, member: Member, module: Module) -> Step:
        steps, graph = self._core.steps, is_grad_enabled()
        if not member.model.has_parameters:
            return steps.at_node()
        steps.note_model()
        training = owners.is_training_call(module)
        return steps.at_model_call(member.site, training=training, graph=graph, can_repeat=not member.has_parameters)

    def _begins_new_run(self, member: Member, module: Module) -> bool:
        """In a notebook: True if this trains a new model of a class that an earlier cell trained."""
        model = member.model
        if self._features.is_capturing or model.has_trained:
            return False
        model.has_trained = model.has_parameters and owners.is_training_call(module)
        return model.has_trained and self._trained_in_cell.setdefault(model.class_name, current_cell()) < model.cell

    def _read_parameters(self, model: Model, step: Step) -> None:
        if step.plan.reads:
            try:
                self._parts.parameters.before_model(self.models, model, step)
            except Exception as error:
                self._core.faults.report("values", error)

    def _other_inputs(self, call: Call, module: Module, frame: FrameType) -> list[str]:
        """The sources of what a hook is not given: keyword arguments, and the module's own parameters."""
        producers, model = call.step.track_producers(), call.model
        keywords = self._core.adapters.tensors_in(frame.f_locals.get("kwargs"))
        names = [node.name for adapter, tensor in keywords for node in adapter.sources(producers, tensor)]
        if "/" not in call.node.site.name.removeprefix(model.name):
            own = owners.unwrapped(module).named_parameters(recurse=False)
            first = producers.get(model) or producers.setdefault(model, _parameter_names(model))
            names += [first.get(id(tensor), f"{call.node.site.name}.{attribute}") for attribute, tensor in own]
        return names


def _parameter_names(model: Model) -> dict[int, str]:
    """A tied parameter is a node only under its first name."""
    modules = [(member.site.name, member.ref()) for member in reversed(model.members.values())]
    return {
        id(parameter): name
        for prefix, module in modules
        if module is not None
        for name, parameter in module.named_parameters(prefix, recurse=False)
    }
