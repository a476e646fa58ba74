"""Words for a tensor, in an alarm."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.core.statistics import Statistics, measure_array

_FEW_ELEMENTS = 8


def form(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


def first_bad_index(array: NDArray[Any]) -> tuple[int, ...]:
    """Of the first NaN, or else of the first Inf."""
    nans = np.isnan(array)
    return tuple(map(int, np.unravel_index(np.argmax(nans if nans.any() else np.isinf(array)), array.shape)))


def ranges(array: NDArray[Any], index: tuple[int, ...] | None = None) -> str:
    """Such as "float32[8], 0 to 2.5, 1 NaN, 0 at [5]"."""
    found = Statistics.unpack(measure_array(array))
    words = [form(array.dtype.name, array.shape)]
    if found.numel > found.nan_count + found.inf_count:
        every = "all " * (found.numel > 1 and not (found.nan_count or found.inf_count))
        words.append(f"{every}{found.min:.4g}" if found.min == found.max else f"{found.min:.4g} to {found.max:.4g}")
    words += [f"{count:,} {name}" for count, name in ((found.nan_count, "NaN"), (found.inf_count, "Inf")) if count]
    if index:
        words.append(f"{_number(array[index])} at {list(index)}")
    return ", ".join(words)


def contents(array: NDArray[Any]) -> str:
    """The elements if they are few, or else their range."""
    if array.size > _FEW_ELEMENTS:
        return ranges(array)
    return f"{form(array.dtype.name, array.shape)} = [{', '.join(map(_number, array.reshape(-1)))}]"


def is_mask(array: NDArray[Any]) -> bool:
    """Whether it holds only 0 and -inf, as an additive attention mask does."""
    return bool(((array == 0) | (array == -np.inf)).all())


def _number(element: Any) -> str:
    return str(element) if element.dtype.kind in "biuc" else f"{float(element):.4g}"
