"""`tracer.save_graph`: one forward pass under a core of its own, which sends nothing."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, Parameter

from tracer.adapters.torch import owners, tensors
from tracer.adapters.torch.adapter import TorchAdapter
from tracer.adapters.torch.models import Model
from tracer.checks import Checks
from tracer.core.assembly import Core
from tracer.core.rows import Output
from tracer.core.settings import SHAPES, Settings
from tracer.core.steps import StepListener
from tracer.protocol import graph_file
from tracer.tools.stand_ins import eager_with_gradients, model_name, standing_in
from tracer.tools.structures import replaced
from tracer.tools.untraced import untraced


def save(model: Module, path: Path, args: Any, kwargs: Any, nodes: str) -> None:
    path = path.expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"save_graph() needs the path of a file in a directory that exists, not {str(path)!r}")
    root = owners.unwrapped(model)

    def name_of(module: Module) -> str | None:
        """Naming the model makes it a whole, even if it is a part of a larger one."""
        return (model_name(root) or owners.class_name(root)) if module is root else None

    core = Core(Settings(level=SHAPES, nodes=nodes, strict=True), True, Output(), StepListener())
    with untraced(), eager_with_gradients(), contextlib.ExitStack() as stack:
        twins: dict[int, torch.Tensor] = {}
        stack.enter_context(standing_in(root.modules(), lambda t: twins.setdefault(id(t), _stand_in(t))))
        args, kwargs = replaced((args, kwargs), (torch.Tensor,), _input, in_objects=True)
        stack.callback(core.close)
        adapter = TorchAdapter(core, Checks(core), name_of, lambda: core)
        core.add_adapter("torch", adapter)
        root(*args, **kwargs)
        (traced,) = [found for found in adapter.models.alive() if found.ref() is root]
    graph_file.write(path, core.rows.take("nodes"), core.rows.take("shapes"), _tensors(traced))


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    # The edges between modules are read off the autograd graph, so frozen parameters must build one too.
    twin = tensor.detach().clone()
    return Parameter(twin, twin.is_floating_point() or twin.is_complex()) if isinstance(tensor, Parameter) else twin


def _input(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad).clone()


def _tensors(model: Model) -> graph_file.Tensors:
    """Under their nodes' names. A tensor that two modules share has the first of its names."""
    found: graph_file.Tensors = dict(parameter={}, buffer={})
    seen: set[int] = set()
    owned: list[tuple[Any, str, bool]] = [(member.ref(), member.site.name, False) for member in model.members.values()]
    # The parts of a TorchScript module are no members, and yet they hold tensors.
    owned.append((model.ref(), model.name, True))
    for module, prefix, recurse in owned:
        for kind, named in dict(parameter=module.named_parameters, buffer=module.named_buffers).items():
            for name, tensor in named(prefix, recurse=recurse):
                if id(tensor) not in seen and (array := tensors.array_of(tensor)) is not None:
                    found[kind][name] = array
                seen.add(id(tensor))
    return found
