"""A statistic by node and step. A cell that stands for several steps or ranks shows the most extreme."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, ListedColormap, LogNorm, Normalize
from matplotlib.patches import Patch

from analysis.plots import canvas
from analysis.selection import Filters, nearest_node
from analysis.source import Source
from tracer.protocol.tables import STATISTICS

_TIMES = ("self_ns", "total_ns")
_COLUMNS = 200
_NAN_COLOR = "#f4a3c8"


def plot_heatmap(
    source: Source, ax: Axes | None, statistic: str, relative: bool, top: int, depth: int | None, filters: Filters
) -> Axes:
    if statistic not in (*STATISTICS, *_TIMES):
        raise ValueError(f"statistic must be one of {', '.join((*STATISTICS, *_TIMES))}, not {statistic!r}")
    canvas.check_count("top", top, 1)
    table, phase = "timings" if statistic in _TIMES else "values", filters.get("phase") or "forward"
    where, parameters = canvas.select_to_depth(source, table, filters | Filters(phase=phase), depth).for_sql()
    if table == "timings":
        label, columns = f"{statistic.removesuffix('_ns')} time (ms)", f"{statistic} / 1e6 AS y, false AS bad"
    else:
        where += " AND output = 0"
        label, columns = (
            statistic,
            f'"{statistic}"::DOUBLE AS y, nan_count > 0 OR inf_count = numel AND numel > 0 AS bad',
        )
    points = f'SELECT step, node, position, {columns} FROM "{table}" WHERE {where}'
    query = f"""
        SELECT node, min(step) AS low, max(step) AS high, avg(position) AS position FROM ({points}) GROUP BY node
        ORDER BY min(step) FILTER (bad), avg(position) FILTER (bad),
            (max(y) FILTER (isfinite(y)) - min(y)) / nullif(avg(abs(y)) FILTER (isfinite(y)), 0) DESC, node
    """
    nodes = source.sql(query, parameters)
    if nodes.empty:
        raise canvas.missing(source, table, filters)
    low, high = int(nodes.low.min()), int(nodes.high.max())
    alarms = canvas.first_alarms(source, filters).query("@low <= step <= @high")
    known = set(nodes.node)
    alarms = alarms.assign(node=[nearest_node(node, known) or "" for node in alarms.node])
    chosen = nodes.sort_values("node", key=lambda names: ~names.isin(alarms.node), kind="stable")[:top]
    names, width = list(chosen.sort_values("position").node), (high - low) // _COLUMNS + 1
    query = f"""
        SELECT node, (step - {low}) // {width} * {width} + {low} AS start,
            arg_max(y, abs(y)) FILTER (isfinite(y)) AS y, bool_or(bad)::DOUBLE AS bad
        FROM ({points}) WHERE node IN (SELECT unnest($top)) GROUP BY ALL
    """
    cells = source.sql(query, parameters | dict(top=names))
    y, bad = (cells.pivot(index="node", columns="start", values=name).reindex(names) for name in ("y", "bad"))
    title = f"{label}, {phase}" + f": the {top} of {len(nodes):,} nodes that change most" * (len(nodes) > top)
    ax = canvas.prepare(ax, title, "step", height=1.8 + 0.17 * min(len(names), 50))
    if relative:
        y, label = y.div(y.abs().median(axis=1).replace(0, np.nan), axis=0), f"{label} / the node's median"
    edges = np.append(y.columns, high + 1) - 0.5, np.arange(len(names) + 1) - 0.5
    handles = _fill(ax, edges, y.to_numpy(float), bad.to_numpy(float) > 0, label, statistic)
    canvas.name_rows(ax, names)
    if len(alarms):
        rows = [names.index(node) if node in names else -0.5 for node in alarms.node]
        style: dict[str, Any] = dict(color=canvas.ALARM, edgecolor="white", clip_on=False, zorder=3, label="alarm")
        handles.append(ax.scatter(alarms.step, rows, 90, marker="X", **style))
    if handles:
        canvas.legend(ax, handles, ncols=2, **canvas.ABOVE)
    return ax


def _fill(ax: Axes, edges: Any, y: Any, bad: Any, label: str, statistic: str) -> list[Any]:
    """Returns what the legend must explain."""
    good = pd.Series(y[np.isfinite(y)])
    colors, handles, positive = matplotlib.colormaps["viridis"], [], good[good > 0]
    norm = Normalize(0, positive.max() if len(positive) else 1)
    if good.min() < 0:
        colors, norm = matplotlib.colormaps["coolwarm"], CenteredNorm()
    elif positive.max() > 30 * positive.min():
        # A gradient that is 0 but for rounding must not take up the scale.
        norm = LogNorm(max(positive.min(), positive.quantile(0.05) / 10), positive.max())
        y = np.where(y == 0, norm.vmin, y)
    mesh = ax.pcolormesh(*edges, np.ma.masked_invalid(y), cmap=colors, norm=norm, rasterized=True)
    bar = ax.figure.colorbar(mesh, ax=ax, label=label, pad=0.02, aspect=30)
    if isinstance(norm, LogNorm):
        canvas.label_log_axis(bar.ax.yaxis)
    if bad.any() and statistic not in ("nan_count", "inf_count"):
        ax.pcolormesh(*edges, np.ma.masked_equal(bad, 0), cmap=ListedColormap([_NAN_COLOR]), rasterized=True)
        handles.append(Patch(color=_NAN_COLOR, label="NaN"))
    return handles
