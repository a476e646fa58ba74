"""Stands in for the module hooks in steps that record nothing, since even an empty hook slows every module.

It is one hook, and is installed only while a call could begin a step: it leaves as a model's call begins, and comes
back after the backward pass, or in inference when that call returns.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns, time_ns
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from tracer.adapters.torch import internals
from tracer.core.recorder import Recorder
from tracer.core.steps import Step

if TYPE_CHECKING:
    from tracer.adapters.torch.modules import ModuleHooks

_CALL_CODE = internals.FAILED_CALL_CODE
_PRE_HOOKS = internals.GLOBAL_HOOKS[0]


class _AtReturn:
    """Put among a frame's locals, it dies with them. A hook on the module itself would end up in its pickles."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


class Sentry:
    def __init__(self, recorder: Recorder, modules: "ModuleHooks") -> None:
        self._recorder = recorder
        self._modules = modules
        self.is_on_duty = False
        self._relieved: list[tuple[dict[int, Any], int, Any]] = []
        self._key = RemovableHandle(_PRE_HOOKS).id
        self._thread: threading.Thread | None = None
        self._has_many_threads = False
        self._leader: Callable[[], Module | None] = lambda: None
        """The module of the latest outermost call."""
        self._usual_step: Step | None = None
        """The current step, from its backward pass on, if nothing in it was out of the ordinary."""
        # A traceback that the program keeps also keeps the frames of the failed call, so its end is never seen.
        recorder.ticks.append(self.wake)

    def follow(self) -> None:
        """Takes over from the hooks, or hands back to them, as the current step needs."""
        recorder, self._usual_step = self._recorder, None
        if not (recorder.is_resting and recorder.has_model) or self._has_many_threads:
            self.stand_down()
        elif not self.is_on_duty and recorder.lanes.lane.top is None:
            self.is_on_duty = True
            for table in internals.GLOBAL_HOOKS:
                own = [key for key, hook in list(table.items()) if getattr(hook, "__self__", None) is self._modules]
                self._relieved += [(table, key, table.pop(key)) for key in own]
        self.wake()

    def stand_down(self) -> None:
        self.is_on_duty = False
        _PRE_HOOKS.pop(self._key, None)
        while self._relieved:
            table, key, hook = self._relieved.pop()
            table[key] = hook

    def wake(self) -> None:
        """On any thread. Too often does no harm."""
        if self.is_on_duty and self._recorder.steps.awaits_call:
            _PRE_HOOKS[self._key] = self._before
            if not self.is_on_duty:  # another thread has just stood it down
                _PRE_HOOKS.pop(self._key, None)

    def takes(self, module: Module, frame: FrameType) -> bool:
        """Whether the hooks are to leave alone this outermost call, which has its step."""
        self._note_thread()
        if self.is_on_duty and (internals.children_of(module) or not self._recorder.steps.awaits_call):
            self._sleep_through(frame)
        return self.is_on_duty

    def _note_thread(self) -> None:
        if (thread := threading.current_thread()) is not self._thread:
            # Hooks are global, so while they are off for one thread's call they would miss another's.
            self._has_many_threads |= bool(self._thread and self._thread.is_alive())
            self._thread = thread
            self.follow()

    def _sleep_through(self, frame: FrameType) -> None:
        _PRE_HOOKS.pop(self._key, None)
        if self._recorder.steps.awaits_call:
            frame.f_locals["tracer's sentry"] = _AtReturn(partial(self._recorder.guarded, "tracing", self.wake))

    @internals.never_compiled
    def _before(self, module: Module, args: Any) -> None:
        if is_compiling():
            return
        recorder, meter = self._recorder, self._recorder.meter
        began_ns = perf_counter_ns() - meter.ns
        try:
            is_recomputed = self._modules.loop.passes and internals.running_graph_node() is not None
            if self.is_on_duty and recorder.tracing and not is_recomputed:
                step, self._usual_step = self._usual_step, None
                is_alike = module is self._leader() and module.training and torch.is_grad_enabled()
                if step and is_alike and recorder.steps.pass_on(step):
                    _PRE_HOOKS.pop(self._key, None)
                    meter.ns = perf_counter_ns() - began_ns
                    return
                self._at_call(module, args, sys._getframe(1))
        except Exception as error:
            recorder.fault("tracing", error)
        meter.ns = perf_counter_ns() - began_ns
        if self._modules.boundaries.alarms.pending:
            self._modules.boundaries.alarms.raise_pending()

    def _at_call(self, module: Module, args: Any, frame: FrameType) -> None:
        modules, recorder = self._modules, self._recorder
        outer = frame.f_back and frame.f_back.f_back  # past this module's own call
        while outer and outer.f_code is not _CALL_CODE:
            outer = outer.f_back
        if outer or recorder.lanes.lane.top:
            self._sleep_through(outer or frame)
            return
        self._note_thread()
        steps, member, graph = recorder.steps, modules.models.known(module, None), torch.is_grad_enabled()
        training = module.training and graph
        if member and member.model.has_parameters and (member.model.has_trained or not training):
            steps.begin_if_due(member.site, training)
            if self.is_on_duty:
                steps.at_model_call(member.site, training=training, graph=graph, can_repeat=not member.has_parameters)
                self._leader = member.ref
                if training or internals.children_of(module):
                    self._sleep_through(frame)
                return
        modules.enter(module, args, perf_counter_ns(), frame)

    def before_backward(self, roots: Any) -> bool:
        """Does the little that the usual backward pass of a step needs, if this is one, and returns whether it is."""
        recorder, step = self._recorder, self._recorder.steps.current
        began_ns = perf_counter_ns()
        if not (step and step.is_sure_to_train and len(roots) == 1 and recorder.tracing) or step.has_backward:
            return False
        if type(loss := roots[0]) is not torch.Tensor or not loss.is_cpu or loss.ndim:
            return False
        try:
            number: Any = loss.tolist()  # `item` would go through the dispatcher, and any mode of the program's
        except RuntimeError:  # it has no plain memory
            return False
        step.loss, step.has_backward = number.real, True
        self._usual_step = step if step.began_training and step.follows_training else None
        recorder.meter.ns += perf_counter_ns() - began_ns
        return True

    def after_backward(self) -> None:
        self._recorder.steps.last_event_ns = time_ns()
        if self.is_on_duty:
            _PRE_HOOKS[self._key] = self._before

    def after_update(self, optimizer: int) -> bool:
        """Counts the update of a usual step, if this is one, and returns whether it is."""
        recorder, began_ns = self._recorder, perf_counter_ns()
        if not ((step := self._usual_step) and step is recorder.steps.current and recorder.tracing):
            return False
        recorder.steps.count_update(step, optimizer)
        recorder.meter.ns += perf_counter_ns() - began_ns
        return True
