"""Installs the tracing of compiled regions, once the program has imported Dynamo."""

import sys

import wrapt

from tracer.adapters.torch.compiled.context import FEATURE, Context
from tracer.adapters.torch.patch import Removable
from tracer.core.internals import DYNAMO

_waiting: list["Loader"] = []


class Loader:
    """Stands for the backend's `Installation`, whose module cannot be imported without importing Dynamo."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._installation: Removable | None = None

    def install(self) -> list[Removable]:
        if DYNAMO in sys.modules:
            self._context.core.faults.call(FEATURE, self._install)
        else:
            _waiting.append(self)
        return [self]

    def remove(self) -> None:
        if self in _waiting:
            _waiting.remove(self)
        if self._installation:
            self._installation.remove()
            self._installation = None

    def _install(self) -> None:
        from tracer.adapters.torch.compiled.backend import Installation

        self._installation = Installation(self._context)


def _on_import(dynamo: object) -> None:
    while _waiting:
        _waiting.pop(0).install()


wrapt.register_post_import_hook(_on_import, DYNAMO)
