"""Flax, Linen and NNX: labels each call of a module, marks its outputs, and names its parameters."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from tracer.adapters.jax import marks
from tracer.adapters.jax.marks import Label, Marking, Model
from tracer.core import heap, source
from tracer.core.patch import Patch


class Models:
    """For one trace of a function."""

    def __init__(self, marking: Marking) -> None:
        self._marking = marking
        self._callers: list[Any] = []
        self._known: dict[int, tuple[Any, Model, tuple[str, ...]]] = {}
        """For each NNX module of the running model: itself, its model and its path."""

    def install(self, stack: contextlib.ExitStack) -> None:
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(linen.intercept_methods(self._linen_call))
        if nnx := sys.modules.get("flax.nnx"):
            for cls in set(heap.subclasses(nnx.Module)):  # NNX has no hook
                if callable(vars(cls).get("__call__")):
                    stack.enter_context(Patch(cls, "__call__", self._wrap_nnx_call))

    def _linen_call(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = root = context.module
        if module.scope is None or context.method_name in ("setup", "__post_init__"):
            return method(*args, **kwargs)
        while isinstance(root.parent, sys.modules["flax.linen"].Module):
            root = root.parent
        path, top = tuple(module.path), self._callers[-1] if self._callers else None
        # A lifted transform, such as nn.remat, calls a copy of the module that has lost its ancestors.
        is_outermost = not isinstance(top, tuple) or (root is module and not path and top[2] is not type(module))
        model = Model((root.name or type(root).__name__).replace("#", "_")) if is_outermost else top[0]  # type: ignore[index]
        if not is_outermost and top[:2] == (model, path):  # type: ignore[index]
            return method(*args, **kwargs)
        if is_outermost:
            for keys, x in jax.tree.leaves_with_path(root.variables.get("params", {})):
                self._parameter(x, model, (*root.path, *marks.path_of(keys)))
        return self._call((model, path, type(module)), module, model, path, lambda: method(*args, **kwargs))

    def _wrap_nnx_call(self, method: Callable[..., Any]) -> Any:
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not marks.is_marking() or (self._callers and self._callers[-1] is module):
                return method(module, *args, **kwargs)
            if id(module) not in self._known:
                self._learn(module)
            _, model, path = self._known[id(module)]
            return self._call(module, module, model, path, lambda: method(module, *args, **kwargs))

        return call

    def _learn(self, module: Any) -> None:
        """The model is the outermost module whose method is running, even if that is not `__call__`."""
        nnx = sys.modules["flax.nnx"]
        owners, frame = [module], source.user_frame(sys._getframe())
        while frame and not self._callers:
            if "self" in frame.f_code.co_varnames[:1] and isinstance(frame.f_locals.get("self"), nnx.Module):
                owners.append(frame.f_locals["self"])
            frame = frame.f_back
        root = next(o for o in reversed(owners) if any(part is module for _, part in nnx.iter_graph(o)))
        outer = next((label for label in reversed(self._marking.open) if label.kind == "module"), None)
        # Within a model, this is a module made on the fly, or the copy that nnx.scan or nnx.remat works on.
        model = Model(f"{outer.name}/{type(root).__name__}" if outer else type(root).__name__)
        for keys, part in nnx.iter_graph(root):
            path = tuple(map(str, keys))
            if isinstance(part, nnx.Module):
                self._known.setdefault(id(part), (part, model, path))
            elif isinstance(part, nnx.Param) and not outer:
                for x in jax.tree.leaves(part):
                    self._parameter(x, model, path)
            elif isinstance(part, nnx.Param):
                model.paths += (path,)

    def _parameter(self, x: Any, model: Model, path: tuple[str, ...]) -> None:
        name, module = _named(model, path), ".".join(path[:-1])
        if found := self._marking.parameters.get(id(x)):
            if (label := found[1]).module is None:
                label.name, label.module, label.model = name, module, model
        else:
            marks.mark(x, label := Label("parameter", name, module, line=source.user_line(), path=path, model=model))
        model.first = model.first or (label if marks.can_mark(x) else id(x))

    def _call(self, caller: Any, module: Any, model: Model, path: tuple[str, ...], run: Callable[[], Any]) -> Any:
        label = Label("module", _named(model, path), ".".join(path), type(module).__name__, source.user_line())
        label.model = model
        self._callers.append(caller)
        try:
            with self._marking.scope(label):
                return _marked(run(), label, itertools.count())
        finally:
            self._callers.pop()


def _named(model: Model, path: tuple[str, ...]) -> str:
    return ".".join((model.name, *path)).replace("#", "_")


def _marked(value: Any, label: Label, indices: Iterator[int]) -> Any:
    """Not `jax.tree.map`, which would sort the keys of a dict and copy a module that is returned."""
    if marks.can_mark(value):
        return marks.mark(value, label, next(indices))
    if type(value) is dict:
        items = {key: _marked(item, label, indices) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if isinstance(value, tuple | list) or dataclasses.is_dataclass(value):
        parts, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
        marked = [part if part is value else _marked(part, label, indices) for part in parts]
        if any(new is not old for new, old in zip(marked, parts, strict=True)):
            return jax.tree.unflatten(structure, marked)
    return value
