"""The numbers behind the page's charts. The database thins a long run, and keeps each bucket's extremes."""

import itertools
import math
from typing import Any

import pandas as pd

from analysis import progress
from analysis.run import Run

POINTS = 1000
BUDGET = 1_600_000
"""Numbers in a file's node histories. Packed, they take at most about 6 MB."""

_FINITE = "FILTER (isfinite(y))"
_CURVE = dict(median=f"median(y) {_FINITE}", min=f"min(y) {_FINITE}", max=f"max(y) {_FINITE}")
_CURVES = dict(loss=("steps", "loss"), time=("steps", "duration_ns / 1e9"), memory=("system", "rss_bytes::DOUBLE"))
_HISTORIES = {
    "timings": ("node, phase", dict(self="avg(self_ns) / 1e9", max="max(self_ns) / 1e9", total="avg(total_ns) / 1e9")),
    "values": (
        "node, phase, output",
        dict(
            rms="max(rms) FILTER (NOT isnan(rms))",
            min='min("min") FILTER (NOT isnan("min"))',
            max='max("max") FILTER (NOT isnan("max"))',
            zeros="sum(zero_count) / nullif(sum(numel), 0)",
            faults="sum(nan_count::DOUBLE + inf_count)",
        ),
    ),
}

Series = dict[str, Any]


def curves(run: Run) -> dict[str, Series]:
    """Loss, step time and memory, over all ranks."""
    found = {}
    for name, (table, y) in _CURVES.items():
        points = f"(SELECT step, {y} AS y FROM {table} WHERE y IS NOT NULL AND step IS NOT NULL)"
        width = _width(run.sql(f"SELECT DISTINCT step FROM {points}").step, POINTS)
        columns = _CURVE | dict(faults="count(*) FILTER (NOT isfinite(y))")
        rows = run.sql(
            f"SELECT min(step) AS step, {_listed(columns)} FROM {points} GROUP BY step // {width} ORDER BY 1"
        )
        if not rows.empty:
            found[name] = dict(width=width, step=rows.step.tolist(), **{key: _rounded(rows[key]) for key in columns})
    return found


def histories(run: Run, node: str | None = None) -> list[Series]:
    """The times and statistics of one node, or of all, over all ranks. Each says which `table` and `node` it is of."""
    where, parameters = ("true", {}) if node is None else ("node = $node", dict(node=node))
    numbers = 0
    for table, (keys, columns) in _HISTORIES.items():
        query = f'SELECT count(*) AS n FROM (SELECT DISTINCT {keys} FROM "{table}" WHERE {where})'
        numbers += int(run.sql(query, parameters).n[0]) * len(columns)
    points = min(max(BUDGET // max(numbers, 1), 1), POINTS)
    found = []
    for table, (keys, columns) in progress.each(_HISTORIES.items(), "reading the nodes' histories"):
        width = _width(run.sql(f'SELECT DISTINCT step FROM "{table}" WHERE {where}', parameters).step, points)
        query = f"""
            SELECT {keys}, min(step) AS first, {_listed(columns)} FROM "{table}" AS rows WHERE {where}
            GROUP BY {keys}, rows.step // {width} ORDER BY {keys}, first
        """
        rows, names = run.sql(query, parameters), keys.split(", ")
        lists = dict(step=rows["first"].tolist(), **{name: _rounded(rows[name]) for name in columns})
        start = 0
        for key, group in itertools.groupby(zip(*(rows[name].tolist() for name in names), strict=True)):
            part = slice(start, start := start + len(list(group)))
            series = {name: numbers[part] for name, numbers in lists.items()}
            found.append(dict(zip(names, key, strict=True), table=table, width=width, **series))
    return found


def _width(steps: "pd.Series[int]", points: int) -> int:
    """Steps in a bucket. Gaps do not count, so that a few detailed stretches of a long run keep their detail."""
    width = max(math.ceil(len(steps) / points), 1)
    while (steps // width).nunique() > points + 1:
        width += width // 8 + 1
    return width


def _listed(columns: dict[str, str]) -> str:
    return ", ".join(f'({expression})::DOUBLE AS "{name}"' for name, expression in columns.items())


def _rounded(column: "pd.Series[float]") -> list[float | None]:
    rounded = (float(f"{number:.4g}") for number in column.tolist())
    return [number if math.isfinite(number) else None for number in rounded]
