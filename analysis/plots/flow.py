"""The gradient's size, layer by layer."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from analysis.plots import canvas
from analysis.selection import Filters, select
from analysis.source import Source

_STEPS = 5
_POINTS = 60
"""With more layers than this, a point is the median of several, and a band shows their range."""


def plot_gradient_flow(source: Source, ax: Axes | None, depth: int | None, filters: Filters) -> Axes:
    if filters.get("phase") not in (None, "backward"):
        raise ValueError(f"gradients are in the phase 'backward', not {filters['phase']!r}")
    where, parameters = select(source, "values", filters | Filters(phase="backward")).for_sql()
    gradients = f"""
        FROM values JOIN (SELECT DISTINCT node, coalesce(parent, node) AS parent FROM nodes WHERE kind = 'parameter')
            USING (node)
        WHERE {where} AND isfinite(rms)
    """
    steps = source.sql(f"SELECT DISTINCT step {gradients} ORDER BY step", parameters).step
    if steps.empty:
        raise canvas.missing(source, "values", filters, "gradients of parameters")
    chosen = steps.iloc[np.unique(np.linspace(0, len(steps) - 1, _STEPS).round().astype(int))].tolist()
    query = f"""
        SELECT parent, step, max(rms) AS rms, max(position) AS position {gradients}
        AND step IN ({", ".join(map(str, chosen))}) GROUP BY ALL
    """
    rows = source.sql(query, parameters)
    if depth is not None:
        canvas.check_count("depth", depth, 0)
        tree = canvas.node_tree(source)
        while (is_deep := rows.parent.map(tree.depth) > depth).any():
            rows.loc[is_deep, "parent"] = rows.parent.map(tree.parent)
    layers = list(rows.groupby("parent").position.max().sort_values(ascending=False).index)
    sizes = rows.groupby(["parent", "step"]).rms.max().unstack().reindex(layers).reset_index(drop=True)
    each = -(-len(layers) // _POINTS)
    groups = sizes.where(sizes > 0).assign(y=sizes.index).groupby(sizes.index // each)
    middle, height = groups.median(), 2.2 + 0.17 * min(len(layers), 30)
    ax = canvas.prepare(ax, "Gradient flow, from the first layer to the last", "rms of the gradient", height=height)
    handles: list[Any] = []
    for step, shade in zip(chosen, np.linspace(1, 0.35, len(chosen))[::-1], strict=True):
        style: dict[str, Any] = dict(color=matplotlib.colormaps["Blues"](shade), marker="." if each == 1 else None)
        handles += ax.plot(middle[step], middle.y, linewidth=1.2, label=f"step {step:,}", **style)
    if each > 1:
        low, high = groups.min()[chosen].min(axis=1), groups.max()[chosen].max(axis=1)
        handles.append(ax.fill_betweenx(middle.y, low, high, color="0.9", label=f"range of {each} layers"))
    if (rows.rms > 0).any():
        ax.set_xscale("log", nonpositive="mask")
        canvas.label_log_axis(ax.xaxis)
    # A logarithmic axis has no place for them.
    if len(zeros := np.flatnonzero((sizes == 0).any(axis=1))):
        style = dict(color=canvas.ALARM, transform=ax.get_yaxis_transform(), label="exactly 0")
        handles += ax.plot(np.full(len(zeros), 0.01), zeros, "<", **style)
    canvas.name_rows(ax, layers, 30)
    ax.grid(alpha=0.25)
    canvas.legend(ax, handles)
    return ax
