"""Gives each module its place in a model, and each model its name. Holds modules only weakly."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch.nn import Module, Sequential

from tracer.adapters.torch import internals, owners
from tracer.checks.shapes import ShapeHistory
from tracer.core import source
from tracer.core.nodes import Names, Site, suffixed
from tracer.core.notebook import current_cell


class Member:
    """A module's place in one model. A wrapper has the place of the module that it wraps."""

    __slots__ = ("child_ids", "has_parameters", "is_wrapper", "model", "ref", "site")

    def __init__(self, module: Module, model: "Model", site: Site) -> None:
        self.ref = weakref.ref(module)
        self.model = model
        self.site = site
        self.is_wrapper = owners.wrapped_by(module) is not None
        self.has_parameters = next(module.parameters(), None) is not None
        self.child_ids = child_ids(module)


def child_ids(module: Module) -> list[int]:
    # A scripted module makes new objects for its children at each look.
    return [*map(id, internals.children_of(module).values())] if type(internals.children_of(module)) is dict else []


class Model:
    """An outermost module with all that it owns. Without parameters, as a loss is, it does not drive steps."""

    def __init__(self, root: Module, name: str) -> None:
        self.ref: Callable[[], Module | None] = weakref.ref(root)
        self.name = name
        self.class_name = owners.class_name(root)
        self.cell = current_cell()
        self.members: dict[int, Member] = {}
        self.has_parameters = False
        self.has_trained = False
        self.layout: dict[str, tuple[str, int]] = {}
        """For each name, the module's class, and its `id` if it has parameters."""
        self.shape_history = ShapeHistory()


class _Searches:
    """What walks through whole models have shown in one step, so that a module made in each layer repeats none."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.unowned_classes: set[type] = set()
        """Classes of which a module was found in no model. Their other unknown modules are taken to be new too."""
        self.parameter_ids: dict[Model, set[int]] = {}


class Models:
    """The models of one run. The module hooks ask it for the `Member` that a called module is."""

    def __init__(
        self,
        names: Names,
        watched: Callable[[Any], str | None],
        on_retire: Callable[[Model], None],
        step_number: Callable[[], int] = lambda: 0,
    ) -> None:
        self._names = names
        self._watched = watched
        self._on_retire = on_retire
        self._step_number = step_number
        self._searches = _Searches(step=0)
        self._models: dict[str, Model] = {}
        self._used_names: set[str] = set()
        self._ownerless: set[tuple[str, str | None, int | None]] = set()
        self._lock = threading.RLock()

    def find(self, module: Module, running: Model | None, frame: FrameType, caller_id: int = 0) -> Member | None:
        """Where a called module belongs; None for one without parameters of its own that `running` makes on the fly.

        `caller_id` is the `id` of the module that calls it.
        """
        with self._lock:
            if member := self.known(module, running):
                return member
            inner = owners.unwrapped(module)
            if inner is not module:
                member = self.find(inner, running, frame, caller_id)
                return member and member.model.members.setdefault(id(module), Member(module, member.model, member.site))
            step = self._step_number()
            if step != self._searches.step:
                self._searches = _Searches(step)
            if running and (member := self._assigned_to(running.members.get(caller_id), module)):
                return member
            if running and not self._watched(module) and self._owns_parameters(running, module):
                return self._reindexed(module, [running])
            known = self._reindexed(module, self.alive()) or self._slice_of(module, self.alive())
            return known or self._adopt(module, frame)

    def alive(self) -> list[Model]:
        return [model for model in list(self._models.values()) if model.ref() is not None]

    def index(self, model: Model) -> None:
        members: dict[int, Member] = {}
        root, layout = model.ref(), {}
        for path, module in self._walk(root, "", set()) if root is not None else ():
            name = f"{model.name}.{path}" if path else model.name
            class_name = owners.class_name(owners.unwrapped(module))
            member = members[id(module)] = Member(module, model, self._names.site(name, "module", path, class_name))
            member.site.parameter_ids = tuple(map(id, module.parameters()))
            layout[name] = class_name, id(module) if member.has_parameters else 0
        if layout != model.layout:  # a layer was replaced, and the new one may give other shapes
            model.layout, model.shape_history = layout, ShapeHistory()
        model.members = members
        self._searches.parameter_ids.pop(model, None)
        model.has_parameters = any(member.has_parameters for member in members.values())

    def forget(self, module: Any) -> None:
        """Its name has changed."""
        with self._lock:
            if member := self.known(owners.unwrapped(module), None):
                self._retire(member.model)

    def known(self, module: Module, running: Model | None) -> Member | None:
        for model in (running, *self._models.values()):
            member = model.members.get(id(module)) if model else None
            if model and member and member.ref() is module and model.ref() is not None:
                return member
        return None

    def _reindexed(self, module: Module, models: list[Model]) -> Member | None:
        """The module may have been added to a model that we know."""
        if type(module) in self._searches.unowned_classes:
            return None
        for model in models:
            if (root := model.ref()) is not None and any(found is module for _, found in self._walk(root, "", set())):
                self.index(model)
                return model.members[id(module)]
        self._searches.unowned_classes.add(type(module))
        return None

    def _assigned_to(self, caller: Member | None, module: Module) -> Member | None:
        """The caller may have just made the module its child, as `self.act = nn.ReLU()` in `forward` does."""
        if caller is None or (parent := caller.ref()) is None or self._watched(module):
            return None
        parent, model = owners.unwrapped(parent), caller.model
        if id(module) not in child_ids(parent):
            return None
        key = next(key for key, child in internals.children_of(parent).items() if child is module)
        name = f"{caller.site.name}.{key}"
        is_bare = not (internals.children_of(module) or internals.parameters_of(module))
        if is_bare and model.layout.get(name) == (owners.class_name(module), 0):
            return Member(module, model, self._names.site(name, "module", None, None))
        self.index(model)
        return model.members.get(id(module))

    def _owns_parameters(self, model: Model, module: Module) -> bool:
        """True if each parameter of the module is one of the model's."""
        if not (own := _parameter_ids(module)):
            return True
        known = self._searches.parameter_ids
        if model not in known:
            known[model] = _parameter_ids(model.ref())
        return own <= known[model]

    def _slice_of(self, module: Module, models: list[Model]) -> Member | None:
        """`layers[:2]` is a new Sequential each time, of a model's own layers."""
        if type(module) is not Sequential or not internals.children_of(module) or self._watched(module):
            return None
        keys, first = list(internals.children_of(module)), module[0]
        for model in models:
            layers = [model.members.get(id(layer)) for layer in module]
            if all(layers) and (member := model.members[id(first)]).ref() is first and member.site.module:
                owner, _, key = member.site.name.rpartition(".")
                if key == keys[0]:
                    path = member.site.module.rpartition(".")[0]
                    site = self._names.site(f"{owner}[{keys[0]}..{keys[-1]}]", "module", path, "Sequential")
                    return Member(module, model, site)
        return None

    def _adopt(self, module: Module, frame: FrameType) -> Member:
        # A search costs some 30 ms, so a line that makes a fresh module in every step is searched only once.
        origin = (owners.class_name(module), *source.user_line(frame))
        is_alone = origin in self._ownerless or self._watched(module)
        sole = None if is_alone else owners.sole_lineage(module, frame)
        line = [module] if is_alone else sole or owners.lineage(module)
        root = owners.unwrapped(next(filter(self._watched, line), line[-1]))
        may_be_slice = root is module and not (sole or is_alone)
        if may_be_slice and (whole := owners.sliced_from(module)) is not None:
            model = self._adopt(whole, frame).model
            if member := self._slice_of(module, [model]):
                return member
        if root is module:
            self._ownerless.add(origin)
        del line, sole
        inside = {id(found) for _, found in self._walk(root, "", set())}
        for model in list(self._models.values()):
            if id(model.ref()) in inside:
                self._retire(model)
        name = self._free_name(self._watched(root) or owners.class_name(root))
        model = self._models[name] = Model(root, name)
        self.index(model)
        return model.members[id(module)]

    def _free_name(self, base: str) -> str:
        # Before we coin a new suffix: the holder of an old one may be garbage that has not been collected yet.
        for generation in (1, 2, None):
            for model in [model for model in self._models.values() if model.ref() is None]:
                self._retire(model)
            name = next(name for name in suffixed(base) if name not in self._models)
            if name == base or name in self._used_names or generation is None:
                break
            gc.collect(generation)
        self._used_names.add(name)
        return name

    def _retire(self, model: Model) -> None:
        del self._models[model.name]
        model.ref = lambda: None
        self._on_retire(model)

    def _walk(self, module: Module, path: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
        """Like `named_modules`, less the wrappers' part of each path and the modules that `watch` made models."""
        if id(module) in seen or (path and self._watched(module)):
            return
        seen.add(id(module))
        yield path, module
        inner = owners.wrapped_by(module)
        for name, child in owners.children(module):
            yield from self._walk(child, path if child is inner else f"{path}.{name}" if path else name, seen)


def _parameter_ids(module: Module | None) -> set[int]:
    return set() if module is None else set(map(id, module.parameters()))
