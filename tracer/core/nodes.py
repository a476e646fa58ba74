"""Nodes and their names."""

import difflib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tracer.protocol.tables import FORWARD

_MOST_COMPARED_NAMES = 2000
Form = tuple[tuple[int, ...], str, str]
"""A tensor's shape, dtype and device."""


class Node:
    """One name in the tables: the first, the second or a later run of a site within a step."""

    __slots__ = ("announced", "forms", "index", "name", "selected", "site", "source")

    def __init__(self, site: "Site", name: str, index: int, selected: bool) -> None:
        self.site = site
        self.name = name
        self.index = index
        self.selected = selected
        self.announced = False
        self.source: tuple[str | None, int | None] = None, None
        self.forms: tuple[dict[int, Form], ...] = ({}, {})
        """For each phase and output, what `shapes` last said."""


class Site:
    """Something that can run several times in a step. Each time is a node: `act`, `act#2` and so on."""

    __slots__ = ("kind", "module", "name", "nodes", "op", "parameter_ids", "phase")

    def __init__(self, name: str, kind: str, module: str | None, op: str | None) -> None:
        self.name = name
        self.kind = kind
        self.module = module
        self.op = op
        self.nodes: list[Node] = []
        self.phase = FORWARD
        """BACKWARD for an op of a gradient's own graph."""
        self.parameter_ids: tuple[int, ...] = ()
        """For a module, the `id` of each parameter in it, in the model's order."""


class Names:
    """The sites of one run. Things that get the same name share a site, so their nodes are still unique."""

    def __init__(self, names: list[str], selects: Callable[[str], bool]) -> None:
        self._names = names
        self._selects = selects
        self._sites: dict[str, Site] = {}
        self._lock = threading.RLock()

    def site(self, name: str, kind: str, module: str | None, op: str | None) -> Site:
        return self._sites.get(name) or self._sites.setdefault(name, Site(name, kind, module, op))

    def node(self, site: Site, repeat: int = 0) -> Node:
        with self._lock:
            while len(site.nodes) <= repeat:
                name = f"{site.name}#{len(site.nodes) + 1}" if site.nodes else site.name
                self._names.append(name)
                site.nodes.append(Node(site, name, len(self._names) - 1, self._selects(name)))
        return site.nodes[repeat]

    def count_sites(self) -> int:
        return len(self._sites)

    def all(self) -> set[str]:
        return {*self._sites, *self._names}

    def example_for(self, patterns: Iterable[str]) -> str:
        """The known name that is most like the patterns, for a message that says that they match nothing."""
        wanted = " ".join(patterns)[:200]
        return difflib.get_close_matches(wanted, sorted(self.all())[:_MOST_COMPARED_NAMES], 1, 0)[0]

    def selects_any(self) -> bool:
        return any(node.selected for site in list(self._sites.values()) for node in site.nodes)

    def select(self, selects: Callable[[str], bool]) -> None:
        with self._lock:
            self._selects = selects
            for site in list(self._sites.values()):
                for node in site.nodes:
                    node.selected = selects(node.name)


def suffixed(name: str) -> Iterator[str]:
    """The names that models of one class can take, lowest first."""
    yield name
    number = 2
    while True:
        yield f"{name}@{number}"
        number += 1


def checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a string, not {name!r}")
    if not 0 < len(name) <= 200 or "#" in name:
        raise ValueError(f"a name needs 1 to 200 characters and no '#', which marks repeated calls: {name[:200]!r}")
    return name
