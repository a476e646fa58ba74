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
    return _Copier(kinds, replace).visit(value, _OBJECT_DEPTH * in_objects)


class _Copier:
    def __init__(self, kinds: tuple[type, ...], replace: Callable[[Any], Any]) -> None:
        self._kinds, self._replace = kinds, replace
        self._objects: dict[int, Any] = {}

    def visit(self, value: Any, depth: int) -> Any:
        if isinstance(value, self._kinds):
            return self._replace(value)
        if isinstance(value, tuple | list):
            return getattr(type(value), "_make", type(value))([self.visit(item, depth) for item in value])
        if isinstance(value, MutableMapping):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = self.visit(item, depth)
            return twin
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            record = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(record, field.name, self.visit(getattr(value, field.name, None), depth))
            return record
        if depth and id(value) not in self._objects and (blank := _blank(value)) is not None:
            self._objects[id(value)] = blank
            vars(blank).update(self.visit(vars(value), depth - 1))
        return self._objects.get(id(value), value)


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
