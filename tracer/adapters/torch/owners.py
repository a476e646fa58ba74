"""Finds the outermost module that owns a given one. A module does not know its parent, so the heap is searched."""

from collections import defaultdict
from typing import Any

from torch.nn import Module, Sequential

from tracer.adapters.torch import internals
from tracer.core import heap


def real(module: Any) -> Any:
    """The model itself, in place of what `debug_model` made of it."""
    return getattr(type(module), "stands_for", module)


def children(module: Module) -> list[tuple[str, Module]]:
    # `vars`, because a module on the heap may be only half built.
    return [(name, real(child)) for name, child in vars(module).get("_modules", {}).items() if child is not None]


def wrapped_by(module: Module) -> Module | None:
    """The module that `module` only wraps, as DDP and torch.compile do."""
    for cls in type(module).__mro__:
        if cls.__module__.startswith("torch.") and (attribute := internals.WRAPPERS.get(cls.__name__)):
            return real(module._modules.get(attribute))  # type: ignore[no-any-return]
    return None


def unwrapped(module: Module) -> Module:
    module = real(module)
    while (inner := wrapped_by(module)) is not None:
        module = inner
    return module


def class_name(module: Module) -> str:
    cls = getattr(type(module), "cls_to_become", None) or type(module)
    sharded = any(base.__name__ == "FSDPModule" for base in cls.__bases__)
    return cls.__name__.removeprefix("FSDP") if sharded else cls.__name__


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
