"""Follows the training loop: backward passes, loss scaling and updates. These hooks stay on at level 0."""

import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tracer.adapters.torch import backward_timing, internals, markers
from tracer.adapters.torch.backward_timing import Stopwatch
from tracer.adapters.torch.gradients import Gradients
from tracer.adapters.torch.node_threads import NodeThreads, graph_nodes
from tracer.adapters.torch.parameters import Parameters
from tracer.adapters.torch.patch import Patch
from tracer.adapters.torch.values import Scale, Values
from tracer.core.calls import Call
from tracer.core.recorder import Recorder
from tracer.core.steps import Step
from tracer.protocol.tables import BACKWARD

if TYPE_CHECKING:
    from tracer.adapters.torch.ops.boundaries import Boundaries
    from tracer.adapters.torch.sentry import Sentry

PROBE = "step counting"


class Loop:
    boundaries: "Boundaries"
    sentry: "Sentry"

    def __init__(self, recorder: Recorder, values: Values, gradients: Gradients, parameters: Parameters) -> None:
        self._recorder = recorder
        self._values = values
        self._gradients = gradients
        self._parameters = parameters
        self.passes = 0
        """How many backward passes are running, on any thread."""
        self.stopwatches: dict[int, Stopwatch] = {}
        self._spent: dict[Call, list[int]] = {}
        self._scale: Scale | None = None
        self.on_failure: list[Callable[[], None]] = []
        """What undoes the work of hooks whose counterparts do not run if the backward pass raises."""
        self.threads = NodeThreads(recorder.lanes.lane)

    def install(self) -> list[Any]:
        return [
            Patch(*internals.ENGINE, self._wrap_engine),
            Patch(torch.amp.GradScaler, "scale", self._wrap_scale),
            Patch(torch.amp.GradScaler, "step", self._wrap_scaler_step),
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ]

    def stopwatch(self) -> Stopwatch | None:
        """A device's backward pass runs on a thread of its own."""
        return self.stopwatches.get(threading.get_ident()) or next(iter(self.stopwatches.values()), None)

    def release(self, step: Step) -> None:
        self._gradients.release(step)
        backward_timing.write_rows(self._recorder, step, self._spent, BACKWARD)

    def _wrap_engine(self, run_backward: Any) -> Any:
        def traced_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return run_backward(roots, *args, **kwargs)
            final = kwargs.get("accumulate_grad", False)
            is_usual = self.sentry.is_on_duty and final and not self.passes and self._scale is None
            if is_usual and self._recorder.guarded(PROBE, self.sentry.before_backward, roots):
                self.passes += 1
                try:
                    return run_backward(roots, *args, **kwargs)
                finally:
                    self.passes -= 1
                    self._recorder.guarded(PROBE, self.sentry.after_backward)
            nested = internals.running_graph_node() is not None
            if not self._recorder.works(PROBE):
                return run_backward(roots, *args, **kwargs)
            self._guarded(self._before_backward, roots, args, nested, final)
            self.passes += 1
            try:
                self.boundaries.alarms.raise_pending()
                result = run_backward(roots, *args, **kwargs)
                if not nested and self.threads.worker:
                    self._guarded(self._mark_new_nodes, roots, args, result)
            except Exception as error:
                while self.on_failure:
                    self.on_failure.pop()()
                if not nested:
                    self._recorder.guarded("error notes", self._note_failure, error, roots)
                raise
            finally:
                self.passes -= 1
                if not nested:
                    self._guarded(self._after_backward, final)
            self.boundaries.alarms.raise_pending()
            return result

        self.engine_code = traced_backward.__code__
        return traced_backward

    def _note_failure(self, error: Exception, roots: Any) -> None:
        if stopwatch := self.stopwatch():
            stopwatch.read_log()  # which shows how far the pass came
        self.boundaries.backward_failed(error, graph_nodes(roots))

    def _before_backward(self, roots: Any, args: Any, nested: bool, final: bool) -> None:
        steps = self._recorder.steps
        step = steps.at_backward() if final and not nested else steps.current
        if step is None:
            return
        if not nested:
            self.threads.begin_pass(self._recorder.lanes.lane)
            self.boundaries.before_backward(roots, final)
            self._gradients.begin_pass(step, final, self._scale)
        elif step.is_followed:
            self.threads.before_nested_pass(self._recorder.lanes.lane, roots)
        if final and not nested:
            scale, self._scale = self._scale, None
            step.recorded_level = max(step.recorded_level, step.level)
            for root in roots:
                self._values.add_loss(step, root, scale)
        if step.timing and step.has_graph | step.has_gradless_call and (final or not step.has_backward or nested):
            try:
                self._start_stopwatch(step, roots, nested, builds_graph=args[2], is_partial=bool(args[3]))
            except Exception as error:
                self._recorder.fault("timing", error)

    def _mark_new_nodes(self, roots: Any, args: Any, gradients: Any) -> None:
        if args[2]:  # create_graph
            self.threads.after_graph_building_pass((*roots, *args[0]), gradients)

    def _start_stopwatch(self, step: Step, roots: Any, nested: bool, builds_graph: bool, is_partial: bool) -> None:
        if not nested:
            stopwatch = Stopwatch(self._recorder, self.threads, self._spent, step, builds_graph)
            self.stopwatches[threading.get_ident()] = stopwatch
        if running := self.stopwatch():
            running.credit_running_node()
            running.hook(graph_nodes(roots), every_node=is_partial)
            running.credit(None)

    def _after_backward(self, final: bool) -> None:
        if stopwatch := self.stopwatches.pop(threading.get_ident(), None):
            stopwatch.stop()
        self._gradients.end_pass()
        self.boundaries.after_backward(final)
        if final and (step := self._recorder.steps.current):
            self._parameters.after_backward()
            self.release(step)
            self._recorder.steps.after_backward()
            self.sentry.wake()

    def _wrap_scale(self, scale: Any) -> Any:
        def traced_scale(scaler: Any, outputs: Any) -> Any:
            scaled = scale(scaler, outputs)
            if not is_compiling() and scaler.is_enabled():
                self._guarded(self._note_scale, scaler, outputs)
            return scaled

        return traced_scale

    def _note_scale(self, scaler: Any, loss: Any) -> None:
        self._scale = self._values.scale_of(internals.loss_scale(scaler))
        self.boundaries.scaled(loss)

    def _wrap_scaler_step(self, step: Any) -> Any:
        def traced_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            result = step(scaler, optimizer, *args, **kwargs)
            if not is_compiling():
                self._guarded(self.boundaries.scaler_stepped, scaler, optimizer)
                self.boundaries.alarms.raise_pending()
            return result

        return traced_step

    @internals.never_compiled
    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if is_compiling():
            markers.leave_graph()
            return None
        if self.sentry.is_on_duty and len(args) == 1 and not kwargs:
            return None
        self._recorder.guarded(PROBE, self._recorder.steps.before_update)
        if step := self._recorder.steps.current:
            self._guarded(self._parameters.before_update, step, optimizer)
        arguments = self._recorder.guarded(PROBE, self.boundaries.before_update, optimizer, args, kwargs)
        self.boundaries.alarms.raise_pending()
        return arguments

    @internals.never_compiled
    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        try:
            if _is_inner_update(sys._getframe(1)):
                return
            if len(args) == 1 and not kwargs and self.sentry.after_update(id(optimizer)):
                return
            self._guarded(self._recorder.steps.after_update, id(optimizer))
            self.sentry.wake()
            self._guarded(self.boundaries.after_update, optimizer)
        except Exception as error:
            self._recorder.fault(PROBE, error)
        self.boundaries.alarms.raise_pending()

    def _guarded(self, handler: Callable[..., None], *args: Any) -> None:
        recorder, began_ns = self._recorder, perf_counter_ns()
        spent_ns = recorder.meter.ns
        recorder.guarded(PROBE, handler, *args)
        recorder.meter.ns = spent_ns + perf_counter_ns() - began_ns
        if (lane := recorder.lanes.lane).top and not self.stopwatches:
            lane.own_ns += perf_counter_ns() - began_ns


def _is_inner_update(hook_caller: FrameType) -> bool:
    """Whether another optimizer's `step` called this one, as a wrapper or a subclass does."""
    frame = hook_caller.f_back
    while frame and frame.f_code is not hook_caller.f_code:
        frame = frame.f_back
    return frame is not None
