"""Replaces a framework's function for as long as a run lasts, where it offers no hook."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


class Patch(AbstractContextManager["Patch"]):
    def __init__(
        self, owner: Any, name: str, wrap: Callable[[Any], Any], decorate: Callable[[Any], Any] = lambda f: f
    ) -> None:
        self._owner, self._name, self._original = owner, name, inspect.getattr_static(owner, name)
        function = getattr(owner, name)
        self._replacement = decorate(functools.update_wrapper(wrap(function), function))
        setattr(owner, name, self._replacement)

    def remove(self) -> None:
        if inspect.getattr_static(self._owner, self._name) is self._replacement:  # else someone has wrapped ours
            setattr(self._owner, self._name, self._original)

    def __exit__(self, *error: object) -> None:
        self.remove()
