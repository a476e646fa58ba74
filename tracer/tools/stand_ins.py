"""Runs PyTorch modules on copies of their tensors, and puts everything back afterwards."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tracer import session
from tracer.adapters.torch import internals
from tracer.adapters.torch.ops.mode import OpMode
from tracer.tools.untraced import uncompiled


@contextlib.contextmanager
def standing_in(modules: Iterable[Module], stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Replaces each parameter, buffer and tensor attribute. Attributes that a forward pass sets are undone too."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            tables: list[Any] = [internals.parameters_of(module), internals.buffers_of(module), vars(module)]
            for table in tables:
                before = dict(table.items())
                stack.callback(_restore, table, before)
                for name, tensor in before.items():
                    if is_lazy(tensor):
                        raise ValueError(f"{type(module).__name__}.{name} has no values yet: call the model once first")
                    if isinstance(tensor, torch.Tensor):
                        table[name] = stand_in(tensor)
        yield


def _restore(table: Any, before: dict[str, Any]) -> None:
    for name in [name for name, _ in table.items() if name not in before]:
        del table[name]
    for name, value in before.items():
        table[name] = value


@contextlib.contextmanager
def ops_unseen() -> Iterator[None]:
    """Takes the run's dispatch mode off this thread."""
    modes = internals.dispatch_modes()
    internals.set_dispatch_modes([mode for mode in modes if not isinstance(mode, OpMode)])
    ops = session.current.core.threads.current.ops if session.current else None
    began = internals.next_sequence()
    try:
        yield
    finally:
        internals.set_dispatch_modes(modes)
        if ops:  # or the next op would claim the autograd nodes that were made meanwhile
            ops.sequence += internals.next_sequence() - began


@contextlib.contextmanager
def eager_with_gradients() -> Iterator[None]:
    """Whatever the caller has switched off or compiled."""
    with torch.inference_mode(False), torch.enable_grad(), uncompiled():
        yield


def random_states() -> list[Any]:
    states: list[Any] = [(torch.set_rng_state, torch.get_rng_state())]
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        states.append((partial(torch.cuda.set_rng_state, device=device), torch.cuda.get_rng_state(device)))
    return states


def model_name(module: Module) -> str | None:
    """The name that `watch` or the program's run has given a model, such as `Net@2`."""
    adapter: Any = session.current.core.adapters.by_name.get("torch") if session.current else None
    models = adapter.models.alive() if adapter else []
    return session.watched_name(module) or next((model.name for model in models if model.ref() is module), None)
