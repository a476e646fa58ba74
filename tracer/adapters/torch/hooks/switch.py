"""Installs the global module hooks that the current step needs.

Unlike hooks on each module, global ones stay out of pickles and leave fused kernels on. Even an empty hook slows every
module, so in a step that records nothing the pair of hooks gives way to one idle hook. That is installed only while a
call could begin a step: it leaves as a model's call begins, and comes back after the backward pass, or in inference
when that call returns.
"""

import threading
from collections.abc import Callable
from types import FrameType

from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from tracer.adapters.torch import internals
from tracer.adapters.torch.patch import Patch, Removable
from tracer.core.assembly import Core

Hook = Callable[..., None]
_PRE_HOOKS = internals.GLOBAL_HOOKS[0]


class _AtReturn:
    """Put among a frame's locals, it dies with them. A hook on the module itself would end up in its pickles."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __del__(self) -> None:
        self._callback()


class HookSwitch:
    """Swaps between the pair of hooks, `before` and `after`, and the idle hook."""

    def __init__(self, core: Core, before: Hook, after: Hook, idle: Hook) -> None:
        self.is_idle = False
        self._core = core
        self._pair = before, after
        self._idle_hook = idle
        self._idle_key = RemovableHandle(_PRE_HOOKS).id
        self._removed: list[tuple[dict[int, Hook], int, Hook]] = []
        self._thread: threading.Thread | None = None
        self._has_many_threads = False

    def install(self) -> list[Removable]:
        # torch.compile(module) warns of any global hook, which would be an error under `-W error`.
        return [internals.GlobalHooks(*self._pair), Patch(*internals.HAS_GLOBAL_HOOK, lambda _: _has_hooks_of_others)]

    def follow_plan(self) -> None:
        core = self._core
        if not (core.sampler.is_skipping and core.steps.has_model) or self._has_many_threads:
            self.restore_pair()
        elif not self.is_idle and core.threads.current.running_call is None:
            self.is_idle = True
            for table in internals.GLOBAL_HOOKS:
                own = [key for key, hook in list(table.items()) if hook in self._pair]
                self._removed += [(table, key, table.pop(key)) for key in own]
        self.install_idle_hook_if_due()

    def restore_pair(self) -> None:
        self.is_idle = False
        self.remove_idle_hook()
        while self._removed:
            table, key, hook = self._removed.pop()
            table[key] = hook

    def install_idle_hook_if_due(self) -> None:
        """On any thread. Too often does no harm."""
        if self.is_idle and self._core.steps.awaits_call:
            self.install_idle_hook()

    def install_idle_hook(self) -> None:
        _PRE_HOOKS[self._idle_key] = self._idle_hook
        if not self.is_idle:  # another thread has just restored the pair
            self.remove_idle_hook()

    def remove_idle_hook(self) -> None:
        _PRE_HOOKS.pop(self._idle_key, None)

    def remove_idle_hook_during(self, frame: FrameType) -> None:
        self.remove_idle_hook()
        if self._core.steps.awaits_call:
            at_return = self._core.faults.guard("tracing", self.install_idle_hook_if_due)
            frame.f_locals["the tracer's idle hook"] = _AtReturn(at_return)

    def skips(self, module: Module, frame: FrameType) -> bool:
        """True if this outermost call, which has its step, is to run without hooks."""
        self.note_thread()
        if self.is_idle and (internals.children_of(module) or not self._core.steps.awaits_call):
            self.remove_idle_hook_during(frame)
        return self.is_idle

    def note_thread(self) -> None:
        thread = threading.current_thread()
        if thread is not self._thread:
            # Hooks are global, so while they are off for one thread's call they would miss another's.
            self._has_many_threads |= bool(self._thread and self._thread.is_alive())
            self._thread = thread
            self.follow_plan()


def _has_hooks_of_others() -> bool:
    return internals.count_global_hooks() > 2
