"""Finds the outermost module that owns a given one. A module does not know its parent, so the heap is searched."""

import gc
from collections import defaultdict
from types import FrameType
from typing import Any

from torch import is_grad_enabled
from torch.nn import Module, Sequential

from tracer.adapters.torch import internals
from tracer.core import heap


def real(module: Any) -> Any:
    """The model itself, in place of what `debug_model` made of it."""
    return getattr(type(module), "stands_for", module)


def children(module: Module) -> list[tuple[str, Module]]:
    return [(name, real(child)) for name, child in internals.children_so_far(module).items() if child is not None]


def wrapped_by(module: Module) -> Module | None:
    """The module that `module` only wraps, as DDP and torch.compile do."""
    for cls in type(module).__mro__:
        if (attribute := internals.WRAPPERS.get(cls.__name__)) and cls.__module__.startswith(("torch.", "lightning")):
            return real(internals.children_of(module).get(attribute))  # type: ignore[no-any-return]
    return None


def unwrapped(module: Module) -> Module:
    module = real(module)
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def is_training_call(module: Module) -> bool:
    """True if a call of `module` now is in train mode, with gradients on.

    A wrapper's own flag may be stale: after a validation, Lightning calls `train()` only on what DDP wraps.
    """
    return is_grad_enabled() and (module.training or unwrapped(module).training)


def is_redirected(module: Module) -> bool:
    """True if this call will run a method such as `training_step`, and not `forward`.

    That is how Lightning runs those under DDP or FSDP. It is no call of a model: it may hold several whole steps.
    """
    forward = vars(unwrapped(module)).get("forward")
    return getattr(forward, "__qualname__", None) == internals.LIGHTNING_REDIRECTION


def class_name(module: Module) -> str:
    cls = getattr(type(module), "cls_to_become", None) or type(module)
    sharded = any(base.__name__ == "FSDPModule" for base in cls.__bases__)
    return cls.__name__.removeprefix("FSDP") if sharded else cls.__name__


def sole_lineage(module: Module, frame: FrameType | None) -> list[Module] | None:
    """`lineage` at a third of the cost, if the owners are among the callers and no other module shares a layer."""
    line = [module]
    names = {cls.__qualname__ for cls in (Module, *heap.subclasses(Module))}
    while frame:
        # Only modules' methods: a look at a frame's locals keeps them alive for as long as the frame.
        is_method = frame.f_code.co_qualname.rpartition(".")[0] in names
        if is_method and issubclass(type(caller := frame.f_locals.get("self")), Module):
            line += _owners_within(caller, line[-1], set())
        frame = frame.f_back
    held = line + [child for _, child in children(module)[:1] if type(module) is Sequential]  # it may be a slice
    holders = [found for found in gc.get_referrers(*held) if issubclass(type(found), dict) and _holds_modules(found)]
    return line if len(holders) == len(held) - 1 and all(real(part) is part for part in line) else None


def _owners_within(outer: Any, module: Module, seen: set[int]) -> list[Module]:
    """From `module`'s owner outwards to `outer`; none if `outer` does not own it."""
    seen.add(id(outer))
    for _, child in children(outer) if type(internals.children_so_far(outer)) is dict else ():
        if child is module:
            return [outer]
        if id(child) not in seen and (inner := _owners_within(child, module, seen)):
            return [*inner, outer]
    return []


def _holds_modules(table: dict[Any, Any]) -> bool:
    """Whether it may be a module's table of children, or the namespace of what `debug_model` made."""
    values = list(dict.values(table))
    return dict.__contains__(table, "stands_for") or all(v is None or issubclass(type(v), Module) for v in values)


def lineage(module: Module) -> list[Module]:
    """`module`, its owner, and so on outwards. Where it has several owners, the largest family wins."""
    parents = defaultdict(list)
    for candidate in _all_modules():
        for _, child in children(candidate):
            parents[id(child)].append(candidate)
    lines, seen, ends = [[module]], {id(module)}, []
    for line in lines:
        owners = [owner for owner in parents[id(line[-1])] if id(owner) not in seen]
        seen.update(map(id, owners))
        lines += [[*line, owner] for owner in owners]
        if not owners:
            ends.append(line)
    return max(ends, key=lambda line: (sum(1 for _ in line[-1].modules()), class_name(line[-1])))


def sliced_from(module: Module) -> Module | None:
    """The longer Sequential that holds the same layers under the same keys."""
    layers = children(module) if type(module) is Sequential else []
    for candidate in _all_modules() if layers else ():
        own = dict(children(candidate))
        if isinstance(candidate, Sequential) and len(own) > len(layers) and all(own.get(k) is v for k, v in layers):
            return candidate
    return None


def _all_modules() -> list[Module]:
    return [found for found in heap.instances(Module) if real(found) is found]
