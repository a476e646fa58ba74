"""Finds objects that nothing else leads to."""

import gc
from itertools import chain, compress, starmap
from typing import Any


def instances(cls: type) -> list[Any]:
    # Lazy steps that one call of `list` runs wholly in C. No other thread may run while we hold every object,
    # since a tuple that it is still building cannot be resized then.
    heap: list[Any] = []
    fill = map(heap.extend, starmap(gc.get_objects, [()]))
    matches = compress(heap, map(type.__subclasscheck__.__get__(cls), map(type, heap)))
    clear = starmap(heap.clear, [()])
    return [found for found in list(chain(fill, matches, clear)) if found is not None]


def subclasses(cls: type) -> list[type]:
    """At any depth, each before its own."""
    children: list[type] = type.__subclasses__(cls)
    return [found for child in children for found in (child, *subclasses(child))]
