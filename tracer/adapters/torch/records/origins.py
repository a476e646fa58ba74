"""Gives a region its name, and its modules the paths that they have in eager mode."""

import sys
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from tracer.adapters.torch import owners
from tracer.adapters.torch.models import Models
from tracer.adapters.torch.records import descriptions, internals
from tracer.adapters.torch.records.changes import graph_modules
from tracer.adapters.torch.records.region import Origin
from tracer.core import heap, source


class Origins:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._owners: dict[tuple[str, str], str | None] = {}
        """The module of each method. The part after a graph break has no `self` unless it uses it."""

    def of(self, frame: internals.Frame, graph: GraphModule) -> Origin:
        name, resumed = descriptions.function_name(frame.code)
        method = frame.code.co_filename, name
        if frame.module is not None:
            self._owners[method] = self._path(frame.module)
            if internals.is_module_call(frame.code):
                name = f"{owners.class_name(owners.unwrapped(frame.module))}.forward"
        own = self._owners.get(method) if frame.module is not None or resumed else None
        nodes = (node for _, inner in graph_modules(graph) for node in inner.graph.nodes)
        ids = dict.fromkeys(key for node in nodes for key in internals.module_ids(node))
        alive = {str(id(module)): module for module in heap.instances(Module)} if ids else {}
        return Origin(name + resumed, own, {key: self._path(alive[key]) for key in ids if key in alive}, _caller())

    def _path(self, module: Any) -> str | None:
        member = self._models.find(module, None, sys._getframe())
        return member.site.module if member else None


def unknown() -> Origin:
    """Of a graph that the program hands to Inductor itself."""
    return Origin("graph", None, {}, _caller())


def _caller() -> descriptions.Line | None:
    file, line = source.user_line()
    return (file, line) if file and line else None
