"""The gradient's size, layer by layer."""

from itertools import accumulate
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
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
    selection, owners = select(source, "values", filters | Filters(phase="backward")), _owners(source)
    if "node" in selection.choices:
        wanted = set(selection.choices["node"])
        selection.choices["node"] = [node for node in owners.node if wanted.intersection(_with_modules(node))]
    where, parameters = selection.for_sql()
    gradients = f"FROM values JOIN owners USING (node) WHERE {where} AND isfinite(rms)"
    steps = source.sql(f"SELECT DISTINCT model, step {gradients} ORDER BY step", parameters, owners=owners)
    if steps.empty:
        raise canvas.missing(source, "values", filters, "gradients of parameters")
    chosen = _spread(steps)
    query = f"""
        SELECT model, parent, step, max(rms) AS rms, max(position) AS position {gradients}
        AND step IN ({", ".join(map(str, chosen.step.unique()))}) GROUP BY ALL
    """
    rows = source.sql(query, parameters, owners=owners).merge(chosen)
    if depth is not None:
        canvas.check_count("depth", depth, 0)
        tree = canvas.node_tree(source)
        while (is_deep := rows.parent.map(tree.depth) > depth).any():
            rows.loc[is_deep, "parent"] = rows.parent.map(tree.parent)
    order = rows.assign(last=rows.groupby("model").position.transform("max"))
    layers = list(order.sort_values(["last", "model", "position"], ascending=False).parent.unique())
    sizes = rows.groupby(["parent", "line"]).rms.max().unstack().reindex(layers).reset_index(drop=True)
    each = -(-len(layers) // _POINTS)
    groups = sizes.where(sizes > 0).assign(y=sizes.index).groupby(sizes.index // each)
    middle, height = groups.median(), 2.2 + 0.17 * min(len(layers), 30)
    ax = canvas.prepare(ax, "Gradient flow, from the first layer to the last", "rms of the gradient", height=height)
    handles: list[Any] = []
    spans = chosen.groupby("line").step.agg(["min", "max"])
    for (line, first, last), shade in zip(spans.itertuples(), np.linspace(1, 0.35, len(spans))[::-1], strict=True):
        label = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        style: dict[str, Any] = dict(color=matplotlib.colormaps["Blues"](shade), marker="." if each == 1 else None)
        handles += ax.plot(middle[line], middle.y, linewidth=1.2, label=label, **style)
    if each > 1:
        low, high = groups.min()[spans.index].min(axis=1), groups.max()[spans.index].max(axis=1)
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


def _owners(source: Source) -> pd.DataFrame:
    """Each parameter's layer and model."""
    return source.sql("""
        SELECT node, any_value(coalesce(parent, node)) AS parent,
            any_value(coalesce(if(ends_with(parent, '.' || module), parent[:-length(module) - 2], parent), '')) AS model
        FROM nodes WHERE kind = 'parameter' GROUP BY node
    """)


def _with_modules(name: str) -> list[str]:
    return list(accumulate(name.split("."), "{}.{}".format))


def _spread(steps: pd.DataFrame) -> pd.DataFrame:
    """The step that each line shows of each model. Models that take turns, as in a GAN, learn in different steps."""
    count = min(_STEPS, steps.groupby("model").size().max())
    return pd.concat(
        own.iloc[np.linspace(0, len(own) - 1, count).round().astype(int)].assign(line=range(count))
        for _, own in steps.groupby("model")
    )
