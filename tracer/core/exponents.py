"""Histograms of binary exponents, which show whether a tensor's values would fit into a smaller float type."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

LOWEST, HIGHEST = -150, 128
"""Beyond float32's range at both ends. A float64 that lies outside is counted in the first bin or the last."""
ZERO, NOT_FINITE = HIGHEST - LOWEST + 1, HIGHEST - LOWEST + 2
BINS = NOT_FINITE + 1
"""Bin `i` counts the values with `2**e <= abs(x) < 2**(e + 1)`, for `e = LOWEST + i`. Two more bins follow those."""
_PIECE = 1 << 16  # elements at a time, so that the temporary arrays stay in the cache


def is_float(dtype: np.dtype[Any]) -> bool:
    import ml_dtypes  # which takes longer than all of pandas

    try:
        return dtype.kind != "c" and bool(ml_dtypes.finfo(dtype))
    except ValueError:
        return False


def count(array: NDArray[Any]) -> list[int]:
    """The bins of an array of floats."""
    counts = np.zeros(BINS, np.int64)
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    wide = np.float64 if array.itemsize > 4 else np.float32
    pieces: Any = np.nditer(array, flags, op_dtypes=[wide], casting="unsafe", buffersize=_PIECE)
    with np.errstate(all="ignore"):
        for piece in pieces:
            bins = np.clip(np.frexp(piece)[1] - 1, LOWEST, HIGHEST) - LOWEST
            bins[piece == 0] = ZERO
            bins[~np.isfinite(piece)] = NOT_FINITE
            counts += np.bincount(bins, minlength=BINS)
    return list(counts.tolist())


def columns(bins: Sequence[float]) -> dict[str, Any]:
    """A row's part of `histograms`, without the empty bins at both ends."""
    used = np.flatnonzero(bins[:ZERO]).tolist()
    first, end = (used[0], used[-1] + 1) if used else (-LOWEST, 0)
    return dict(
        lowest=LOWEST + first,
        counts=[int(number) for number in bins[first:end]],
        zero_count=int(bins[ZERO]),
        not_finite_count=int(bins[NOT_FINITE]),
    )
