"""Compares two elementwise nodes as functions, each of its own input.

In half precision, the rounding of the inputs hides a slightly wrong activation, such as the other GELU. It does not
hide it here, because an output near 0 is still exact to a share of its own size.
"""

from typing import NamedTuple, Self

import numpy as np

from analysis.comparison.gaps import Floats

_FEWEST_POINTS = 20
_HALVINGS = 9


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


def find_parting(a: Curve, b: Curve, eps: float) -> Parting | None:
    """An input at which the curves are further apart than their roughness and their rounding explain."""
    if min(len(a.x), len(b.x)) < _FEWEST_POINTS:
        return None
    sparse, dense = (a, b) if len(a.x) < len(b.x) else (b, a)
    is_shared = (sparse.x >= dense.x[0]) & (sparse.x <= dense.x[-1])
    x, y, roughness = (column[is_shared] for column in sparse)
    expected = np.interp(x, dense.x, dense.y)
    roughness = np.maximum(roughness, np.interp(x, dense.x, dense.roughness))
    sizes, gaps = np.maximum(abs(y), abs(expected)), abs(y - expected)
    for size in np.sqrt(np.mean(dense.y**2)) / 2.0 ** np.arange(_HALVINGS):
        small = np.flatnonzero(sizes <= size)
        if len(small) < _FEWEST_POINTS:
            break
        worst, allowed = small[gaps[small].argmax()], 3 * roughness[small].max() + 2 * eps * size
        if gaps[worst] > allowed:
            ys = (y[worst], expected[worst]) if sparse is a else (expected[worst], y[worst])
            return Parting(x[worst], *ys, gaps[worst] / sizes[worst], allowed / sizes[worst])
    return None
