"""Installs the tracing of compiled regions, once the program has imported Dynamo."""

import sys
from dataclasses import dataclass
from typing import Any, Self

import wrapt

from tracer.adapters.torch.checks import TorchChecks
from tracer.adapters.torch.gradients import Gradients
from tracer.adapters.torch.modules import ModuleHooks
from tracer.adapters.torch.ops.follower import OpFollower
from tracer.adapters.torch.values import Values
from tracer.core.internals import DYNAMO
from tracer.core.recorder import Recorder

PROBE = "tracing inside torch.compile"


@dataclass
class Parts:
    """Those of the eager adapter, which write a compiled region's rows too."""

    recorder: Recorder
    hooks: ModuleHooks
    values: Values
    gradients: Gradients
    checks: TorchChecks
    follower: OpFollower


class Compiled:
    _waiting: list["Compiled"] = []  # noqa: RUF012

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._installation: Any = None

    def install(self) -> list[Self]:
        if DYNAMO in sys.modules:
            self._parts.recorder.guarded(PROBE, self._install)
        else:
            self._waiting.append(self)
        return [self]

    def remove(self) -> None:
        if self in self._waiting:
            self._waiting.remove(self)
        if self._installation:
            self._installation.remove()
            self._installation = None

    def _install(self) -> None:
        from tracer.adapters.torch.compiled.backend import Installation

        self._installation = Installation(self._parts)

    @classmethod
    def on_import(cls, dynamo: Any) -> None:
        while cls._waiting:
            cls._waiting.pop(0).install()


wrapt.register_post_import_hook(Compiled.on_import, DYNAMO)
