"""A value that is on its way from a device."""

from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Later(Generic[_T]):
    """Not a `Future`, whose lock and condition would cost more than the rest of a node's work."""

    __slots__ = ("_takers", "_value")

    def __init__(self) -> None:
        self._takers: list[Callable[[_T], object]] | None = []

    def then(self, take: Callable[[_T], object]) -> None:
        if self._takers is None:
            take(self._value)
        else:
            self._takers.append(take)

    def set(self, value: _T) -> None:
        self._value = value
        takers, self._takers = self._takers, None
        for take in takers or ():
            take(value)
