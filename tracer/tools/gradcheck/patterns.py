"""Describes a wrong gradient: its worst element, and the usual slips. It asks for the truth only along directions."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from tracer.tools.gradcheck.probes import along, measure
from tracer.tools.gradcheck.problem import Array, Flat, dot, norm, split
from tracer.tools.gradcheck.report import Details

Truth = Callable[[Array], float]
"""The true gradient's product with a direction."""

NO_GRADIENT = "no gradient: it is None or 0. Is the input detached, or should it not require one?"
FLAT = "the true gradient is 0: the output does not change with this input, as with rounding or a comparison"

_DIRECTIONS = 6
_SEARCHED_ELEMENTS = 1 << 22
"""Trying one element of the input costs two calls. This bounds the elements that those calls read and write."""


def explain_differences(flat: Flat, step: float, rtol: float) -> Details:
    direction = flat.direction(0)
    upstream = measure(flat, direction, step, 0, rtol)[1]
    if upstream.size == 1:  # then the numbers shown are the gradient itself
        upstream = np.where(_ignores_upstream(flat, upstream), upstream, np.ones_like(upstream))
    gradient = np.where(direction == 0, 0, flat.gradient(upstream))

    def truth(toward: Array) -> float:
        return along(flat, upstream, toward, step)

    at, value = _worst(gradient, direction, truth, _SEARCHED_ELEMENTS // (direction.size + upstream.size))
    return explain(flat, upstream, gradient, truth, at, f"finite differences give {value + 0.0:.6g}")


def explain(flat: Flat, upstream: Array, gradient: Array, truth: Truth, at: int, expected: str) -> Details:
    found = gradient[at] + 0.0  # never "-0"
    details = [("worst element", f"{element(flat.variables[0].array, at)}is {found:.6g}, and {expected}")]
    pattern = _pattern(flat, upstream, gradient, truth, at)
    return details + [("pattern", pattern)] * bool(pattern)


def element(array: Array, at: int) -> str:
    """Words for a place in the real vector of `array`, with a space after them."""
    if np.iscomplexobj(array):
        return f"{element(array.real, at // 2)}({('real', 'imaginary')[at % 2]} part) "
    return f"{list(map(int, np.unravel_index(at, array.shape)))} " if array.ndim else "it "


def _worst(gradient: Array, direction: Array, truth: Truth, budget: int) -> tuple[int, float]:
    """Tries each element if they are few. Otherwise halves its way to a wrong one, and tries the largest too."""

    def only(part: slice) -> Array:
        toward = np.zeros_like(direction)
        toward[part] = direction[part]
        return toward

    def gap(part: slice) -> float:
        return abs(truth(only(part)) - dot(gradient[part], direction[part]))

    budget = min(max(budget, 4), 1024)
    if not np.isfinite(gradient).all():
        suspects = [int(np.argmin(np.isfinite(gradient)))]
    elif gradient.size <= budget:
        suspects = np.flatnonzero(direction).tolist()
    else:
        part = slice(0, gradient.size)
        while part.stop - part.start > 1:
            middle = (part.start + part.stop) // 2
            part = max(slice(part.start, middle), slice(middle, part.stop), key=gap)
        count = min(budget, 64) // 2
        first = max(part.start - count // 2, 0)
        neighbours = range(first, min(first + count, gradient.size))
        largest = np.argpartition(np.abs(gradient), -count)[-count:].tolist()
        suspects = [at for at in {part.start, *neighbours, *largest} if direction[at]]
    values = {at: truth(only(slice(at, at + 1))) / float(direction[at]) for at in suspects}
    worst = max(values, key=lambda at: abs(values[at] - gradient[at]))
    return worst, values[worst]


def _pattern(flat: Flat, upstream: Array, gradient: Array, truth: Truth, at: int) -> str:
    if bad := np.count_nonzero(~np.isfinite(gradient)):
        return f"NaN or Inf in {bad:,} of {gradient.size:,} elements, where the function is smooth"
    if not gradient.any():
        return NO_GRADIENT
    if _ignores_upstream(flat, upstream):
        return "the backward pass ignores the gradient that it is given"

    def products(vector: Array) -> Array:
        return np.array([dot(vector, flat.direction(seed)) for seed in range(_DIRECTIONS)])

    true = np.array([truth(flat.direction(seed)) for seed in range(_DIRECTIONS)])
    found = products(gradient)
    slack = 0.05 * norm(found - true)
    if not true.any():
        return FLAT
    factor = dot(found, true) / dot(true, true)
    if norm(found - factor * true) <= slack * min(1, abs(factor)):
        if abs(factor + 1) < 1e-3:
            return "the sign is flipped"
        digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)) - 1)
        return f"a constant factor: the gradient is {factor:.{digits}g} times the true one"
    for words, candidate in _transposes(flat, gradient):
        if norm(products(candidate) - true) <= slack:
            return words
    if upstream.size == gradient.size:
        if _distance_from_jacobian(flat, upstream, gradient) <= min(0.02, slack / norm(found)):
            return "a transpose: the backward pass multiplies by the Jacobian, and not by its transpose"
        passed = products(upstream)
        share = dot(true - found, passed) / (dot(passed, passed) or 1)
        if norm(true - found - share * passed) <= slack:
            return f"a missing term: {share:.4g} times the gradient of the output"
    return _region(flat, gradient, truth, at, slack)


def _transposes(flat: Flat, gradient: Array) -> Iterator[tuple[str, Array]]:
    shape = flat.variables[0].array.shape
    if len(shape) >= 2 and math.prod(shape) == gradient.size:
        swapped = gradient.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
        yield "a transpose: the gradient's last two axes are swapped", swapped.reshape(-1)
    elif math.prod(shape) != gradient.size:
        yield "a complex conjugate is missing", (gradient.reshape(-1, 2) * np.array([1, -1], np.int8)).reshape(-1)


def _region(flat: Flat, gradient: Array, truth: Truth, at: int, slack: float) -> str:
    """Whether all is well outside the worst element, or outside its row or its column."""
    array = flat.variables[0].array
    index = tuple(map(int, np.unravel_index(at // (1 + np.iscomplexobj(array)), array.shape)))
    regions: dict[str, tuple[int | slice, ...]] = {"only this element is wrong": index}
    for axis, size in enumerate(array.shape if array.ndim > 1 else ()):
        name = f"{('row', 'column')[axis]} {index[axis]}" if array.ndim == 2 else f"index {index[axis]} of axis {axis}"
        if size > 1:
            regions[f"only {name} is wrong"] = (*[slice(None)] * axis, index[axis])
    for words, region in regions.items():
        for seed in range(2):
            direction = flat.direction(seed)
            split(direction, [array])[0][region] = 0
            if abs(truth(direction) - dot(gradient, direction)) > slack / math.sqrt(_DIRECTIONS):
                break
        else:
            return words
    return ""


def _ignores_upstream(flat: Flat, upstream: Array) -> bool:
    return np.array_equal(flat.gradient(upstream).copy(), flat.gradient(2 * upstream))


def _distance_from_jacobian(flat: Flat, upstream: Array, gradient: Array) -> float:
    """From `J u`, which is what `u @ W.T` gives where `u @ W` is meant."""
    step = flat.eps ** (1 / 3) * flat.scales[0]
    change = flat.at(upstream, step).copy()
    change -= flat.at(upstream, -step)
    change /= 2 * step
    change -= gradient
    return norm(change) / norm(gradient)
