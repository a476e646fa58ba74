"""Flattens what a node takes or returns into its tensors."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

MAX_DEPTH = 8  # also ends a structure that contains itself
_SCALARS = frozenset({type(None), bool, int, float, str})


def leaves(value: Any, tensors: tuple[type, ...], records: tuple[type, ...] = (), depth: int = 0) -> Iterator[Any]:
    """The `tensors` in sequences, mappings, dataclasses and the public attributes of `records`, in order."""
    if isinstance(value, tensors):
        yield value
        return
    if isinstance(value, tuple | list):
        items: Any = value
    elif isinstance(value, Mapping):
        items = value.values()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, records):
        items = [item for name, item in vars(value).items() if not name.startswith("_")]
    else:
        return
    if depth < MAX_DEPTH:
        for item in items:
            if type(item) not in _SCALARS:
                yield from leaves(item, tensors, records, depth + 1)
