"""What the tracing of compiled regions shares with eager mode."""

from dataclasses import dataclass

from tracer.adapters.torch.checks.checker import Checker
from tracer.adapters.torch.hooks.module_calls import ModuleCalls
from tracer.adapters.torch.ops.follower import OpFollower
from tracer.adapters.torch.parts import Parts
from tracer.core.assembly import Core

FEATURE = "tracing inside torch.compile"


@dataclass(frozen=True)
class Context:
    """The parts of the eager adapter, which write a compiled region's rows too."""

    core: Core
    parts: Parts
    module_calls: ModuleCalls
    checker: Checker
    follower: OpFollower
