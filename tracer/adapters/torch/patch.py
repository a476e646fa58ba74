"""Replaces a function of PyTorch's for as long as a run lasts, where it offers no hook."""

import functools
from collections.abc import Callable
from typing import Any

from tracer.adapters.torch import internals


class Patch:
    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._original = owner, name, getattr(owner, name)
        self._replacement = internals.never_compiled(wrap(self._original))
        setattr(owner, name, functools.update_wrapper(self._replacement, self._original))

    def remove(self) -> None:
        if getattr(self._owner, self._name) is self._replacement:  # else someone has wrapped ours in turn
            setattr(self._owner, self._name, self._original)
