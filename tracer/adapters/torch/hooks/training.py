"""Follows the training loop: backward passes, loss scaling and updates. These hooks stay on at level 0."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tracer.adapters.torch import internals, markers
from tracer.adapters.torch.hooks.boundaries import Arguments, Boundaries
from tracer.adapters.torch.hooks.modules import ModuleHooks
from tracer.adapters.torch.node_threads import graph_nodes
from tracer.adapters.torch.parts import Parts
from tracer.adapters.torch.patch import Patch, Removable
from tracer.adapters.torch.stacks import is_distributed
from tracer.adapters.torch.values import Scale
from tracer.core.assembly import PLACES
from tracer.protocol.place_file import BACKWARD, LOOP, REDUCING, UPDATE

_T = TypeVar("_T")
FEATURE = "step counting"


class _Pass(NamedTuple):
    """One call of the autograd engine."""

    roots: tuple[Tensor, ...]
    root_gradients: tuple[Tensor, ...]
    builds_graph: bool
    is_partial: bool
    """True if only the gradients of some inputs are wanted."""
    is_final: bool
    """True for `backward`, and False for `autograd.grad`."""
    is_nested: bool


class TrainingHooks:
    """Wraps the autograd engine and the GradScaler, and hooks all optimizers. It tells the step counter of each
    backward pass and update, and has the gradients, the clocks and the checks get ready for them."""

    def __init__(self, parts: Parts, boundaries: Boundaries, modules: ModuleHooks) -> None:
        self._parts = parts
        self._core = parts.core
        self._passes = parts.passes
        self._place = parts.core.threads.place
        self._boundaries = boundaries
        self._switch = modules.switch
        self._skipped_steps = modules.skipped_steps
        self._scale: Scale | None = None

    def install(self) -> list[Removable]:
        return [
            Patch(*internals.ENGINE, self._wrap_engine),
            Patch(GradScaler, "scale", self._wrap_scale),
            Patch(GradScaler, "step", self._wrap_scaler_step),
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ]

    def _guarded(self, work: Callable[..., _T], *args: object) -> _T | None:
        """Runs a hook's work under the guard, and counts its time as the tracer's."""
        try:
            if not self._core.features.works(FEATURE):
                return None
            thread = self._core.threads.local.state
            paused_ns = thread.program_ns()
            result = work(*args)
            thread.resume(paused_ns)
            return result
        except Exception as error:
            self._core.faults.report(FEATURE, error)
            return None

    # Backward passes

    def _wrap_engine(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        core, passes, place = self._core, self._passes, self._place

        def traced_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not core.features.works(FEATURE):
                return run_backward(roots, *args, **kwargs)
            before = core.faults.call(PLACES, place.set_phase, BACKWARD)
            is_final = kwargs.get("accumulate_grad", False)
            if is_final and not passes.running:
                core.faults.call(PLACES, self._mark_reducing, roots)
            try:
                return follow_backward(is_final, roots, *args, **kwargs)
            except BaseException as error:
                core.faults.call(PLACES, core.stacks.note_failure, error)
                raise
            finally:
                if before:
                    core.faults.call(PLACES, place.set_phase, *before)

        @internals.never_compiled
        def follow_backward(is_final: bool, roots: Any, *args: Any, **kwargs: Any) -> Any:
            is_idle = self._switch.is_idle and not core.features.keeping_batches
            may_skip = is_idle and is_final and not passes.running and self._scale is None
            if may_skip and self._guarded(self._skipped_steps.before_backward, roots):
                passes.enter(entry_code)
                try:
                    return run_backward(roots, *args, **kwargs)
                finally:
                    passes.leave()
                    core.faults.call(FEATURE, self._skipped_steps.after_backward)
            this = _Pass(roots, args[0], args[2], bool(args[3]), is_final, internals.running_graph_node() is not None)
            self._guarded(self._before_backward, this)
            core.faults.call("timing", self._start_clock, this)
            passes.enter(entry_code)
            try:
                core.deferred.raise_now()
                gradients = run_backward(roots, *args, **kwargs)
                if this.builds_graph and not this.is_nested:
                    self._guarded(passes.node_threads.after_graph_building_pass, (*roots, *args[0]), gradients)
            except Exception as error:
                passes.undo_all()
                core.faults.call("error notes", self._note_failure, this, error)
                raise
            finally:
                passes.leave()
                if not this.is_nested:
                    self._guarded(self._after_backward, is_final)
            core.deferred.raise_now()
            return gradients

        entry_code = traced_backward.__code__
        return traced_backward

    def _mark_reducing(self, roots: Any) -> None:
        """DDP waits for its gradients in C++, after all nodes have run. No frame of Python's shows that."""
        if not is_distributed():
            return

        def at_start(_: object) -> None:
            handle.remove()
            internals.after_all_nodes(partial(self._place.set_phase, REDUCING))

        for root in graph_nodes(roots)[:1]:
            handle = root.register_prehook(self._core.faults.guard(PLACES, at_start))

    def _before_backward(self, this: _Pass) -> None:
        steps, thread = self._core.steps, self._core.threads.current
        thread.close_log()  # a model may take gradients in its own forward pass
        step = steps.at_backward() if this.is_final and not this.is_nested else steps.current
        if step is None:
            return
        if this.is_nested:
            if step.plan.is_followed:
                self._passes.node_threads.before_nested_pass(thread, this.roots)
            return
        self._passes.node_threads.begin_pass(thread)
        self._boundaries.before_backward(this.roots, this.is_final)
        self._parts.gradients.begin_pass(step, this.is_final, self._scale)
        if this.is_final:
            scale, self._scale = self._scale, None
            step.note_recording()
            for root in this.roots:
                self._parts.values.add_loss(step, root, scale)
        self._boundaries.after_loss(step, this.roots, this.is_final)

    def _start_clock(self, this: _Pass) -> None:
        step = self._core.steps.current
        if not (step and step.plan.timing and (step.has_graph or step.has_gradless_call)):
            return
        if this.is_final or this.is_nested or not step.has_backward:
            self._parts.clocks.before_backward(step, this.roots, this.is_nested, this.builds_graph, this.is_partial)

    def _note_failure(self, this: _Pass, error: Exception) -> None:
        if this.is_nested:
            return
        stopwatch = self._passes.stopwatch()
        if stopwatch:
            stopwatch.read_log()  # which shows how far the pass came
        self._boundaries.backward_failed(error, graph_nodes(this.roots))

    def _after_backward(self, is_final: bool) -> None:
        parts, steps = self._parts, self._core.steps
        self._passes.stop_timing()
        parts.gradients.end_pass()
        self._boundaries.after_backward(is_final)
        if is_final and steps.current:
            parts.parameters.after_backward()
            parts.gradients.release(steps.current)
            parts.clocks.write_backward_times(steps.current)
            steps.after_backward()
            self._switch.install_idle_hook_if_due()

    # Loss scaling

    def _wrap_scale(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        def traced_scale(scaler: GradScaler, outputs: object) -> Any:
            scaled = scale(scaler, outputs)
            if not is_compiling() and scaler.is_enabled():
                self._guarded(self._note_scale, scaler, outputs)
            return scaled

        return traced_scale

    def _note_scale(self, scaler: GradScaler, loss: object) -> None:
        self._scale = self._parts.values.scale_of(internals.loss_scale(scaler))
        self._boundaries.scaled(loss)

    def _wrap_scaler_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def traced_step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            result = step(scaler, optimizer, *args, **kwargs)
            if not is_compiling():
                self._guarded(self._boundaries.scaler_stepped, scaler, optimizer)
                self._core.deferred.raise_now()
            return result

        return traced_step

    # Updates

    @internals.never_compiled
    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if is_compiling():
            markers.leave_graph()
            return None
        self._core.faults.call(PLACES, self._place.set_phase, UPDATE)
        if self._switch.is_idle and len(args) == 1 and not (kwargs or self._core.features.keeping_batches):
            return None
        arguments = self._guarded(self._begin_update, optimizer, args, kwargs, sys._getframe(1))
        self._core.deferred.raise_now()
        return arguments

    def _begin_update(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], hook_caller: FrameType
    ) -> Arguments | None:
        steps = self._core.steps
        if not _is_inner_update(hook_caller):
            self._boundaries.expect_update()
        steps.before_update()
        if steps.current:
            self._parts.parameters.before_update(steps.current, optimizer)
        return self._boundaries.before_update(optimizer, args, kwargs)

    @internals.never_compiled
    def _after_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_compiling():
            self._guarded(self._end_update, optimizer, len(args) > 1 or bool(kwargs), sys._getframe(1))
            self._core.deferred.raise_now()

    def _end_update(self, optimizer: Optimizer, has_closure: bool, hook_caller: FrameType) -> None:
        if _is_inner_update(hook_caller):
            return
        steps = self._core.steps
        self._core.faults.call(PLACES, self._place.set_phase, LOOP)
        if has_closure or not self._skipped_steps.after_update(id(optimizer)):
            steps.after_update(id(optimizer))
            self._switch.install_idle_hook_if_due()
            self._boundaries.after_update(optimizer)
        if steps.current:
            self._boundaries.note_update(steps.current, optimizer)


def _is_inner_update(hook_caller: FrameType) -> bool:
    """True if another optimizer's `step` called this one, as a wrapper or a subclass does."""
    frame = hook_caller.f_back
    while frame and frame.f_code is not hook_caller.f_code:
        frame = frame.f_back
    return frame is not None
