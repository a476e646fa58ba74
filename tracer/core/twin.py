"""The statistics of a tensor, defined in NumPy. kernel/ computes the same, faster."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.protocol.tables import VALUE_STATISTICS

FINITE, INF, NAN = range(3)
_PIECE = 1 << 18  # elements at a time, so that the float64 copies stay small


def _mix(x: NDArray[np.int64]) -> NDArray[np.uint32]:
    bits = x.astype(np.uint32)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> np.uint32(16))


def signs(index: NDArray[np.int64]) -> NDArray[np.float64]:
    """The fingerprint's sign for each row-major index."""
    key = _mix(index // 1024 + 1)
    negative = (_mix(index % 1024 + 8 * (key % 256) + 1) ^ key) >> 31
    return 1.0 - 2.0 * negative


def classify(array: NDArray[Any]) -> int:
    """The worst that the array holds."""
    return FINITE if np.isfinite(array).all() else NAN if np.isnan(array).any() else INF


def measure(
    array: NDArray[Any], divisor: float = 1.0, index: NDArray[np.int64] | None = None, implicit_zeros: int = 0
) -> bytes:
    """Packed statistics of the finite elements, with counts of the rest.

    `index` gives the elements' row-major places in a larger tensor, such as a sparse one, which may also hold
    `implicit_zeros`. A complex number counts by its magnitude, and in the fingerprint by the sum of its parts.
    """
    flat = array.reshape(-1)
    abs_sum = mean = rms = fingerprint = 0.0
    finite_count = zeros = implicit_zeros
    low, high = (0.0, 0.0) if implicit_zeros else (math.inf, -math.inf)
    nans = 0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _PIECE):
            piece = flat[start : start + _PIECE]
            places = np.arange(start, start + piece.size) if index is None else index[start : start + _PIECE]
            piece = piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64)
            finite = np.isfinite(piece)
            nans += int(np.isnan(piece).sum())
            piece = piece[finite]
            if not piece.size:
                continue
            x, signed = (np.abs(piece), piece.real + piece.imag) if piece.dtype.kind == "c" else (piece, piece)
            unit = float(np.abs(x).max()) or 1.0  # so that squares neither overflow nor vanish
            finite_count += x.size
            share = x.size / finite_count
            abs_sum += float(np.abs(x).sum())
            mean = mean * (1 - share) + float((x / unit).mean()) * unit * share
            rms = math.hypot(rms * math.sqrt(1 - share), math.sqrt(np.square(x / unit).mean() * share) * unit)
            fingerprint += float((signed / unit * signs(places[finite])).sum()) * unit
            low, high = min(low, float(x.min())), max(high, float(x.max()))
            zeros += int((x == 0).sum())
    if not finite_count:
        mean = rms = low = high = math.nan
    numel = flat.size + implicit_zeros
    sizes = (value / divisor for value in (abs_sum, mean, rms, low, high))
    return VALUE_STATISTICS.pack(numel, *sizes, zeros, nans, numel - finite_count - nans, fingerprint / divisor)
