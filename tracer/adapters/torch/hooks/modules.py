"""The three global module hooks: the functions that PyTorch calls, each with the guard around its work."""

import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from tracer.adapters.torch import internals, markers
from tracer.adapters.torch.direct import log_entry, log_exit
from tracer.adapters.torch.hooks.module_calls import ModuleCalls
from tracer.adapters.torch.hooks.skipped_steps import SkippedSteps
from tracer.adapters.torch.hooks.switch import HookSwitch
from tracer.adapters.torch.internals import is_in_compiler
from tracer.adapters.torch.passes import BackwardPasses
from tracer.core.assembly import Core


class ModuleHooks:
    """Appends each module call to the thread's event log. A call that the log does not expect goes to `ModuleCalls`,
    and one in a step that is passed over to `SkippedSteps`.

    Dynamo traces these hooks, and they look at their caller's frame, so they cannot be wrapped by `Faults.guard`.
    """

    def __init__(self, core: Core, passes: BackwardPasses, make_calls: Callable[[HookSwitch], ModuleCalls]) -> None:
        self._core = core
        self._threads = core.threads
        self._deferred = core.deferred
        self._passes = passes
        self.switch = HookSwitch(core, self._before, self._after, self._before_while_idle)
        self.calls = make_calls(self.switch)
        self.skipped_steps = SkippedSteps(core, self.switch, self.calls.models)

    def follow_plan(self) -> None:
        self.skipped_steps.forget_step()
        self.switch.follow_plan()

    @internals.never_compiled
    def _before(self, module: Module, args: tuple[Any, ...]) -> None:
        if is_dynamo_compiling() or is_in_compiler():
            markers.entry(module)
            return
        try:
            log = self._threads.local.state.log
            if not (log and log_entry(log.state, module, sys._getframe(1))):
                self.calls.enter(module, args, sys._getframe(1))
        except Exception as error:
            self._core.faults.report("tracing", error)
        if self._deferred.error:
            self._deferred.raise_now()

    @internals.never_compiled
    def _after(self, module: Module, args: tuple[Any, ...], result: object) -> None:
        if is_dynamo_compiling() or is_in_compiler():
            markers.exit(module, result)
            return
        try:
            log = self._threads.local.state.log
            logged = log and log_exit(log.state, module, result)
            if not logged:
                self.calls.exit(module, args, result)
            elif logged is not True:
                self.calls.after_logged(logged, module, result)
        except Exception as error:
            self._core.faults.report("tracing", error)
        if self._deferred.error and sys._getframe(1).f_code is not internals.FAILED_CALL_CODE:
            self._deferred.raise_now()

    @internals.never_compiled
    def _before_while_idle(self, module: Module, args: tuple[Any, ...]) -> None:
        if is_dynamo_compiling() or is_in_compiler():
            return
        try:
            is_recomputed = self._passes.running and internals.running_graph_node() is not None
            if self.switch.is_idle and self._core.features.tracing and not is_recomputed:
                thread, frame = self._core.threads.local.state, sys._getframe(1)
                paused_ns = thread.program_ns()
                is_done = self.skipped_steps.at_call(module, frame)
                thread.resume(paused_ns)
                if not is_done:
                    self.calls.enter(module, args, frame)
        except Exception as error:
            self._core.faults.report("tracing", error)
        if self._deferred.error:
            self._deferred.raise_now()
