"""Runs the user's judge with some of Inductor's passes and patterns held back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracer.adapters.torch.records import internals
from tracer.adapters.torch.records.changes import Change
from tracer.adapters.torch.records.descriptions import Rewrite
from tracer.adapters.torch.records.passes import Passes, Stage
from tracer.core import trial


class Trial(Passes, trial.Trial):
    def __init__(self, is_right: Callable[[], object], allows: Callable[[str], bool]) -> None:
        Passes.__init__(self)
        trial.Trial.__init__(self)
        self._allows = allows
        # A graph that lacks a pass must outlive the trial neither on disk nor in Dynamo.
        no_writes = [(target, lambda _: lambda *args, **kwargs: None) for target in internals.CACHE_WRITES]
        with contextlib.ExitStack() as stack:
            for patch in internals.patches([*self.wrappers(), *no_writes, (internals.REGION, self._wrap_region)]):
                stack.enter_context(patch)
            stack.callback(torch.compiler.reset)
            torch.compiler.reset()
            self.judge(is_right)

    def is_following(self) -> bool:
        return True

    def allows(self, rewrite: Rewrite) -> bool:
        # A pass that compiling needs may be made of patterns.
        running = self._state.stage.running if self._state.stage else []
        return _has_needed([*running, rewrite]) or self._allows(rewrite.name)

    def changed(self, stage: Stage, changes: list[Change]) -> None:
        # A pass comes before its patterns: it only prepares the ground for them, unless it is wrong without them.
        if not _has_needed(stage.running):
            self.fired |= {rewrite.name: rewrite for rewrite in stage.running[1:]}

    def _wrap_region(self, compile: Any) -> Any:
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.compiled += 1
            return compile(*args, **kwargs)

        return counted


def needed_rewrites() -> Iterator[set[str]]:
    """A trial never holds those back, so the search need not know them."""
    yield set()


def exclusion_advice(name: str, rewrite: Rewrite) -> list[str]:
    lines = [f"{name} is defined at {rewrite.defined_at}"] if rewrite.defined_at else []
    return lines + [f"{internals.DISABLED_PASSES} = {name!r}"] * rewrite.has_switch


def _has_needed(rewrites: list[Rewrite]) -> bool:
    return any(rewrite.name in internals.NEEDED_REWRITES for rewrite in rewrites)
