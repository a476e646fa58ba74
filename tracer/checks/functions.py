"""Follows NaN and Inf through `@tracer.node` functions, of which only the arguments and the results can be seen."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.checks import describing
from tracer.checks.alarms import Alarm
from tracer.core.calls import Call

_NAN, _INF, _MINUS_INF = "nan", "inf", "-inf"


@dataclass
class _Origin:
    alarm: Alarm | None
    """None for a NaN that a function's own code has made, until that function returns."""
    maker_id: int
    """The `id` of that function's call."""
    is_padding: bool = False
    """True if the function wrote the NaN from a literal."""


class _Bad(NamedTuple):
    """An array that is not finite."""

    array: Any
    kinds: frozenset[str]
    origin: _Origin | None
    """None for an Inf that is not to blame, such as a mask's."""


Accuse = Callable[[Any, bool], Alarm]
"""Makes an alarm at the running function, given the bad array and whether that array was an argument."""


class FunctionOrigins:
    def __init__(self, elements_of: Callable[[Any], NDArray[Any]]) -> None:
        """`elements_of` gives an array's elements outside its padding."""
        self._elements_of = elements_of
        self._held = weakref.WeakKeyDictionary[Call, list[_Bad]]()
        """For each running call: its bad arguments, and then the bad results of the functions that it has called."""

    def enter(self, call: Call, inputs: list[Any], accuse: Accuse) -> None:
        """The arguments are read now, because the function may overwrite them."""
        caller, held = _calling_function(call), []
        for array in inputs:
            if not (kinds := self._kinds(array)):
                continue
            if caller is None:
                origin = None if kinds == {_MINUS_INF} else _Origin(accuse(array, True), id(call))
            elif source := _source_of(array, kinds, self._held.get(caller, [])):
                origin = source.origin
            else:
                origin = _Origin(None, id(caller)) if _NAN in kinds else None
            held.append(_Bad(array, kinds, origin))
        self._held[call] = held

    def exit(self, call: Call, function: Any, inputs: list[Any], outputs: list[Any], accuse: Accuse) -> Alarm | None:
        """Returns the origin of a NaN that leaves an outermost function."""
        held, results = self._held.pop(call, []), []
        for array in outputs:
            if kinds := self._kinds(array):
                results.append(self._explain(call, function, _Bad(array, kinds, None), held, accuse))
        caller = _calling_function(call)
        if caller is None:
            return next((bad.origin.alarm for bad in results if bad.origin and _NAN in bad.kinds), None)
        still_held = [bad for bad in self._held.get(caller, []) if not _is_replaced(bad, inputs, outputs, results)]
        self._held[caller] = still_held + results
        return None

    def _explain(self, call: Call, function: Any, result: _Bad, held: list[_Bad], accuse: Accuse) -> _Bad:
        source = _likeliest(result.kinds, held)
        if source is None and _NAN in result.kinds:  # as in inf / inf, where the overflow is the cause
            source = next((bad for bad in reversed(held) if bad.origin), None)
        if source:
            if source.origin and source.origin.alarm is None and source.origin.maker_id == id(call):
                source.origin.alarm = accuse(result.array, False)
            return result._replace(origin=source.origin)
        literals = _literals_of(function)
        if _NAN not in result.kinds and (_INF in literals or describing.is_mask(np.asarray(result.array))):
            return result
        is_padding = _NAN in result.kinds and _NAN in literals
        return result._replace(origin=_Origin(accuse(result.array, False), id(call), is_padding))

    def _kinds(self, array: Any) -> frozenset[str]:
        elements = self._elements_of(array)
        if np.isfinite(elements).all():
            return frozenset()
        is_minus_inf = elements == -np.inf
        places = {_NAN: np.isnan(elements), _MINUS_INF: is_minus_inf, _INF: np.isinf(elements) & ~is_minus_inf}
        return frozenset(kind for kind, found in places.items() if found.any())


def _calling_function(call: Call) -> Call | None:
    return call.parent if call.parent and call.parent.node.site.kind == "function" else None


def _is_replaced(bad: _Bad, inputs: list[Any], outputs: list[Any], bad_outputs: list[_Bad]) -> bool:
    """True if a function took the array, and either passed its values on or mended them, as `nan_to_num` does."""
    if not any(array is bad.array for array in inputs):
        return False
    if bad_outputs:
        return any(output.origin is bad.origin for output in bad_outputs)
    return any((array.shape, array.dtype) == (bad.array.shape, bad.array.dtype) for array in outputs)


def _source_of(array: Any, kinds: frozenset[str], held: list[_Bad]) -> _Bad | None:
    same = (bad for bad in reversed(held) if bad.array is array and bad.kinds == kinds)
    return next(same, None) or _likeliest(kinds, held)


def _likeliest(kinds: frozenset[str], held: list[_Bad]) -> _Bad | None:
    """The latest array with the same kind of value, where a computed value goes before padding and masks."""
    wanted = {_NAN} if _NAN in kinds else kinds
    alike = [bad for bad in reversed(held) if bad.kinds & wanted]
    return min(alike, key=lambda bad: bad.origin is None or bad.origin.is_padding, default=None)


def _literals_of(function: Any) -> set[str]:
    """Which of "nan" and "inf" the function spells out: as `np.inf`, as `float("-inf")`, or as a constant."""
    if (code := getattr(function, "__code__", None)) is None:
        return set()
    constants = [*code.co_consts, *(function.__defaults__ or ()), *map(function.__globals__.get, code.co_names)]
    words = [*code.co_names, *(text for text in code.co_consts if isinstance(text, str))]
    words += [str(number) for number in constants if isinstance(number, float) and not math.isfinite(number)]
    return {word.lstrip("+-").lower() for word in words} & {_NAN, _INF}
