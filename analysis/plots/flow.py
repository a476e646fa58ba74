"""The gradient's size, layer by layer."""

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from analysis.plots import canvas
from analysis.selection import Filters, select
from analysis.source import Source

_STEPS = 5


def plot_gradient_flow(source: Source, ax: Axes | None, filters: Filters) -> Axes:
    if filters.get("phase") not in (None, "backward"):
        raise ValueError(f"gradients are in the phase 'backward', not {filters['phase']!r}")
    where, parameters = select(source, "values", filters | Filters(phase="backward")).for_sql()
    gradients = f"""
        FROM values JOIN (SELECT DISTINCT node, parent FROM nodes WHERE kind = 'parameter') USING (node)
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
    layers = list(rows.groupby("parent").position.max().sort_values(ascending=False).index)
    sizes = rows.pivot(index="parent", columns="step", values="rms").reindex(layers)
    height = 2.2 + 0.17 * min(len(layers), 30)
    ax = canvas.prepare(ax, "Gradient flow, from the first layer to the last", "rms of the gradient", height=height)
    handles = []
    for step, shade in zip(chosen, np.linspace(1, 0.35, len(chosen))[::-1], strict=True):
        style = dict(color=matplotlib.colormaps["Blues"](shade), marker="." if len(layers) <= 60 else None)
        handles += ax.plot(sizes[step].to_numpy(), range(len(layers)), linewidth=1.2, label=f"step {step:,}", **style)
    if (rows.rms > 0).any():
        ax.set_xscale("log", nonpositive="mask")
    # A logarithmic axis has no place for them.
    if len(zeros := np.flatnonzero((sizes == 0).any(axis=1))):
        style = dict(color=canvas.ALARM, transform=ax.get_yaxis_transform(), label="exactly 0")
        handles += ax.plot(np.full(len(zeros), 0.01), zeros, "<", **style)
    canvas.name_rows(ax, layers, 30)
    ax.grid(alpha=0.25)
    canvas.legend(ax, handles)
    return ax
