"""Replaces a function of PyTorch's, out of Dynamo's sight."""

from functools import partial
from typing import Protocol

from tracer.adapters.torch import internals
from tracer.core import patch


class Removable(Protocol):
    """A hook or a patch that is installed."""

    def remove(self) -> None: ...


Patch = partial(patch.Patch, decorate=internals.never_compiled)
