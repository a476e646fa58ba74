"""Copies a call's arguments, with other tensors in them."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any


def replaced(value: Any, kinds: tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """`value` with each instance of `kinds` replaced, in tuples, lists, mappings and dataclasses."""
    if isinstance(value, kinds):
        return replace(value)
    if isinstance(value, tuple | list):
        items = [replaced(item, kinds, replace) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = replaced(item, kinds, replace)
        return twin
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, replaced(getattr(value, field.name, None), kinds, replace))
        return record
    return value
