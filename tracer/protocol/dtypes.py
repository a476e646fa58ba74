"""The names in the `dtype` column, as NumPy types."""

from functools import cache
from typing import Any

import numpy as np


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    if (dtype := np.dtype(name)).kind not in "biufc":  # an object array made from stored bytes would hold pointers
        raise TypeError(f"{name} is not a numeric dtype")
    return dtype
