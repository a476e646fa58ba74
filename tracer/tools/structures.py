"""Copies a call's arguments, with other tensors in them."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, MutableMapping
from typing import Any

_OBJECT_DEPTH = 2
"""A key-value cache is an object with a list of objects."""


def replaced(value: Any, kinds: tuple[type, ...], replace: Callable[[Any], Any], in_objects: bool = False) -> Any:
    """`value` with each instance of `kinds` replaced, in tuples, lists, mappings and dataclasses.

    With `in_objects`, plain objects are copied too, so that a call which changes one can be repeated.
    """
    objects: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> Any:
        if isinstance(value, kinds):
            return replace(value)
        if isinstance(value, tuple | list):
            return getattr(type(value), "_make", type(value))([visit(item, depth) for item in value])
        if isinstance(value, MutableMapping):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = visit(item, depth)
            return twin
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            record = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(record, field.name, visit(getattr(value, field.name, None), depth))
            return record
        if depth and id(value) not in objects and (blank := _blank(value)) is not None:
            objects[id(value)] = blank
            vars(blank).update(visit(vars(value), depth - 1))
        return objects.get(id(value), value)

    try:
        return visit(value, _OBJECT_DEPTH * in_objects)
    finally:
        del visit  # it refers to itself, which would keep the copies until the next garbage collection


def _blank(value: Any) -> Any:
    """An empty instance of the same class. None unless `value` is only a holder of its attributes."""
    if callable(value) or isinstance(value, enum.Enum | types.ModuleType) or not getattr(value, "__dict__", None):
        return None
    if hasattr(type(value), "__del__") or any(vars(base).get("__slots__") for base in type(value).__mro__):
        return None
    try:
        return types.SimpleNamespace() if type(value) is types.SimpleNamespace else object.__new__(type(value))
    except TypeError:  # it has a part that is written in C
        return None
