"""How far apart two tensors are, as far as their statistics show. Each function takes many pairs at once."""

import functools
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracer.protocol.dtypes import numpy_dtype

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Statistics:
    """One entry for each tensor. All but the counts and `eps` are in the unit of an element."""

    numel: Floats
    nans: Floats
    infs: Floats
    eps: Floats
    mean: Floats
    magnitude: Floats
    rms: Floats
    low: Floats
    high: Floats
    projection: Floats
    """The fingerprint over the square root of `numel`."""

    @classmethod
    def of(cls, rows: pd.DataFrame, suffix: str = "") -> Self:
        return cls(*(np.nan_to_num(rows[field.name + suffix].to_numpy(float)) for field in fields(cls)))

    def __getitem__(self, index: Any) -> "Statistics":
        return Statistics(*(column[index] for column in vars(self).values()))

    def times(self, factor: Floats) -> "Statistics":
        ends = self.low * factor, self.high * factor
        sizes = self.mean * factor, self.magnitude * abs(factor), self.rms * abs(factor)
        counts = self.numel, self.nans, self.infs, self.eps
        return Statistics(*counts, *sizes, np.minimum(*ends), np.maximum(*ends), self.projection * factor)


def joined(parts: list[Statistics]) -> Statistics:
    """The statistics of the parts' concatenation, but for its fingerprint, which they do not determine."""
    stack = {name: np.array([getattr(part, name) for part in parts]) for name in vars(parts[0])}
    weights = np.maximum(stack["numel"], 1e-9)
    mean, magnitude = (np.average(stack[name], 0, weights) for name in ("mean", "magnitude"))
    rms = np.sqrt(np.average(stack["rms"] ** 2, 0, weights))
    counts = stack["numel"].sum(0), stack["nans"].sum(0), stack["infs"].sum(0), stack["eps"].max(0)
    return Statistics(*counts, mean, magnitude, rms, stack["low"].min(0), stack["high"].max(0), 0 * mean)


@functools.cache
def epsilon(dtype: str) -> float:
    """The gap between 1 and the next number of the type; 0 for integers, and for a type that NumPy does not know."""
    import ml_dtypes  # which takes longer than all of pandas

    try:
        return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)
    except (TypeError, ValueError, AttributeError):
        return 0.0


def size(a: Statistics, b: Statistics, least: Any = 0.0) -> Floats:
    return np.asarray(np.maximum(np.maximum(a.rms, b.rms), np.maximum(least, 1e-300)))


def order_free(a: Statistics, b: Statistics, least_size: Any = 0.0) -> Floats:
    """The relative difference in all that a permutation leaves as it is."""
    scale = size(a, b, least_size)
    peak = np.maximum(np.maximum(np.maximum(-a.low, a.high), np.maximum(-b.low, b.high)), scale)
    bulk = np.maximum(np.maximum(abs(a.mean - b.mean), abs(a.magnitude - b.magnitude)), abs(a.rms - b.rms))
    return np.maximum(bulk / scale, np.maximum(abs(a.low - b.low), abs(a.high - b.high)) / peak)


def in_order(a: Statistics, b: Statistics, least_size: Any = 0.0) -> Floats:
    """The relative difference in the fingerprint."""
    return abs(a.projection - b.projection) / size(a, b, least_size)


def difference(a: Statistics, b: Statistics, is_ordered: Any = True, least_size: Any = 0.0) -> Floats:
    """Infinite for other counts of elements, NaNs or Infs. Without order, one tensor may be a repeat of the other."""
    gap = np.maximum(order_free(a, b, least_size), in_order(a, b, least_size) * is_ordered)
    is_unlike = (a.nans * b.numel != b.nans * a.numel) | (a.infs * b.numel != b.infs * a.numel)
    return np.where(is_unlike | ((a.numel != b.numel) & is_ordered), np.inf, gap)


def same_values(a: Statistics, b: Statistics) -> Flags:
    """True where one tensor is a copy of the other, in any order, and at most rounded once.

    Rounding averages out of the mean and the rms, which tells a copy from another draw of one distribution.
    """
    eps = np.maximum(a.eps, b.eps)
    bulk = np.maximum(abs(a.mean - b.mean), abs(a.rms - b.rms)) / size(a, b)
    is_close = bulk <= 3e-6 + 2 * eps / np.sqrt(np.maximum(a.numel, 1)) + eps**2
    return np.asarray((a.numel == b.numel) & is_close & (order_free(a, b) <= 3e-6 + eps))


def factor(a: Statistics, b: Statistics, is_ordered: Any, rounding: Any) -> Floats:
    """The constant that turns `a` into `b`, or NaN if there is none."""
    ratio = b.rms / np.where(a.rms > 0, a.rms, np.inf)
    plus, minus = (difference(a.times(sign * ratio), b, is_ordered) for sign in (1, -1))
    explains = np.minimum(plus, minus) <= np.minimum(rounding, difference(a, b, is_ordered) / 10)
    # Any one number is a multiple of any other.
    is_telling = (ratio > 0) & (a.numel > 1) & ((ratio != 1) | (minus < plus))
    return np.where(explains & is_telling, np.where(plus <= minus, ratio, -ratio), np.nan)
