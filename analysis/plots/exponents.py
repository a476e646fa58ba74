"""The sizes of a tensor's values over the steps, against the range of a float type."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from analysis import histograms
from analysis.plots import canvas
from analysis.selection import Filters, select
from analysis.source import Source

_COLUMNS = 200


def plot_exponents(source: Source, ax: Axes | None, dtype: Any, filters: Filters) -> Axes:
    limits, (where, parameters) = histograms.range_of(dtype), select(source, "histograms", filters).for_sql()
    query = f"""
        SELECT min(min(step)) OVER (PARTITION BY part) AS step, exponent, sum(n)::DOUBLE AS n
        FROM ({histograms.BINS} WHERE {where}) JOIN (
            SELECT step, ntile({_COLUMNS}) OVER (ORDER BY step) AS part
            FROM (SELECT DISTINCT step FROM histograms WHERE {where})
        ) USING (step) GROUP BY part, exponent
    """
    cells = source.sql(query, parameters)
    if cells.empty:
        raise canvas.missing(source, "histograms", filters)
    exponents = np.arange(cells.exponent.min(), cells.exponent.max() + 2)
    counts = cells.pivot(index="exponent", columns="step", values="n").reindex(exponents[:-1])
    steps = counts.columns.to_numpy()
    edges = np.append(steps, steps[-1] + (steps[-1] - steps[-2] if len(steps) > 1 else 1)) - 0.5
    nodes = filters.get("nodes")
    what = canvas.shortened(nodes) if isinstance(nodes, str) else "all nodes" if nodes is None else "the chosen nodes"
    title = f"Sizes of the values of {what}, {filters.get('phase') or 'both phases'}"
    ax = canvas.prepare(ax, title, "step", "binary exponent")
    shares = np.ma.masked_invalid((counts / counts.sum()).where(counts > 0).to_numpy(float))
    mesh = ax.pcolormesh(edges, exponents, shares, norm=LogNorm(min(shares.min(), 0.1), 1), rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="share of the values that are not 0", pad=0.02, aspect=30)
    lines = {
        "overflows": (limits.largest, "-"),
        "is subnormal": (limits.normal, ":"),
        "rounds to 0": (limits.zero, "--"),
    }
    handles = [
        ax.axhline(math.log2(size), color=canvas.ALARM, linestyle=style, label=f"{limits.name} {label}")
        for label, (size, style) in lines.items()
    ]
    ax.set_ylim(
        min(exponents[0], max(math.log2(limits.zero), -30)) - 2,
        max(exponents[-1], min(math.log2(limits.largest), 20)) + 2,
    )
    canvas.legend(ax, handles, loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False)
    return ax
