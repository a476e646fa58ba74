"""Compares two elementwise nodes as functions, each of its own input.

In half precision, the rounding of the inputs hides a slightly wrong activation, such as the other GELU. It does not
hide it here, because an output near 0 is still exact to a share of its own size.
"""

from typing import NamedTuple, Self

import numpy as np

from analysis.comparison.gaps import Floats

_FEWEST_POINTS = 20
_FEWEST_PARTED = 3
_SMALLEST_GAP = 2e-5
"""Relative to the outputs' rms. Below it, float32 itself cancels."""


class Curve(NamedTuple):
    x: Floats
    y: Floats
    roughness: Floats
    """How far each point is from the line between its neighbours. It is large if the node is not elementwise."""

    @classmethod
    def of(cls, inputs: Floats, outputs: Floats) -> Self:
        is_finite = np.isfinite(inputs) & np.isfinite(outputs)
        x, firsts = np.unique(inputs[is_finite], return_index=True)
        y = outputs[is_finite][firsts]
        between = y[:-2] + (y[2:] - y[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
        return cls(x[1:-1], y[1:-1], abs(y[1:-1] - between))


class Parting(NamedTuple):
    x: float
    y: float
    y_b: float
    difference: float
    tolerance: float


def find_parting(a: Curve, b: Curve, eps: float, rtol: float) -> Parting | None:
    """An input at which the outputs are further apart than `rtol` of their own size, and than rounding explains."""
    if min(len(a.x), len(b.x)) < _FEWEST_POINTS:
        return None
    sparse, dense = (a, b) if len(a.x) < len(b.x) else (b, a)
    x, y = sparse.x, sparse.y
    expected = np.interp(x, dense.x, dense.y)
    sizes, gaps = np.maximum(abs(y), abs(expected)), abs(y - expected)
    is_shared = (x >= dense.x[0]) & (x <= dense.x[-1])
    # A formula that is written out in half precision cancels, so its small outputs are coarse. That shows as roughness
    # among the outputs of about their size, or as exact zeros.
    roughness = np.maximum(sparse.roughness, np.interp(x, dense.x, dense.roughness))
    by_size = np.argsort(sizes)
    reach = np.maximum(np.searchsorted(sizes[by_size], 2 * sizes, "right"), min(_FEWEST_POINTS, len(x)))
    coarseness = np.maximum.accumulate(roughness[by_size])[reach - 1]
    coarseness = np.maximum(coarseness, sizes[is_shared & ((y == 0) | (expected == 0))].max(initial=0))
    of_input = eps / 2 * abs(x * np.gradient(expected, x))
    allowed = 3 * coarseness + rtol * sizes + of_input + _SMALLEST_GAP * np.sqrt(np.mean(dense.y**2))
    is_parted = is_shared & (gaps > allowed)
    if is_parted.sum() < _FEWEST_PARTED:
        return None
    worst = np.where(is_parted, gaps - allowed, 0).argmax()
    ys = (y[worst], expected[worst]) if sparse is a else (expected[worst], y[worst])
    return Parting(x[worst], *ys, gaps[worst] / sizes[worst], allowed[worst] / sizes[worst])
