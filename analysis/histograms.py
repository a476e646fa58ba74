"""How much of each tensor would be lost in a smaller float type, from the histograms of its exponents."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from analysis.errors import NotFound
from analysis.selection import Filters, select
from analysis.source import Source

NO_HISTOGRAMS = " tracer.configure(histograms=100) stores them in each 100th step."
BINS = """
    SELECT step, node, phase, output, position, unnest(counts) AS n,
        unnest(range(lowest, lowest + len(counts))) AS exponent
    FROM histograms
"""
"""SQL for a row for each bin."""
_EXAMPLES = "float16, bfloat16, float8_e4m3fn or float8_e5m2"


class Range(NamedTuple):
    """The sizes at which a float type begins to lose values."""

    name: str
    zero: float
    """A value up to this rounds to 0."""
    normal: float
    """A value below this is subnormal, and has fewer digits."""
    largest: float
    """A value beyond this overflows: it is half a unit in the last place above the largest number."""


def range_of(dtype: Any) -> Range:
    """`dtype` is a name, or a type of PyTorch's, NumPy's or JAX's."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    import ml_dtypes  # which takes longer than all of pandas

    try:
        facts = ml_dtypes.finfo(np.dtype(getattr(ml_dtypes, name, name)))
    except (TypeError, ValueError):
        raise ValueError(f"dtype must be a float type such as {_EXAMPLES}, not {name!r:.100}") from None
    largest = float(facts.max)
    half_unit = 2.0 ** (math.frexp(largest)[1] - 2 - int(facts.nmant))
    return Range(name, float(facts.smallest_subnormal) / 2, float(facts.smallest_normal), largest + half_unit)


def out_of_range(source: Source, dtype: Any, scale: float, filters: Filters) -> pd.DataFrame:
    if not (isinstance(scale, int | float) and 0 < scale < math.inf):
        raise ValueError(f"scale must be a number above 0, not {scale!r:.100}")
    limits, (where, parameters) = range_of(dtype), select(source, "histograms", filters).for_sql()
    # A bin that a limit cuts is divided as if its values were evenly spread.
    zero, normal, largest = (
        f"sum(n * least(greatest(${name} / pow(2, exponent) - 1, 0), 1)) / sum(n)" for name in Range._fields[1:]
    )
    query = f"""
        SELECT node, phase, output, {zero} AS underflow, {normal} - {zero} AS subnormal, 1 - {largest} AS overflow,
            min(exponent) AS lowest_exponent, max(exponent) AS highest_exponent
        FROM ({BINS} WHERE {where}) GROUP BY node, phase, output
        ORDER BY overflow DESC, underflow DESC, subnormal DESC, min(position)
    """
    if not source.files("histograms"):
        raise NotFound(f"run {source.id} has no histograms.{NO_HISTOGRAMS}")
    return source.sql(query, parameters | {name: getattr(limits, name) / scale for name in Range._fields[1:]})
