"""Lines over steps, a line for each node. A long run is thinned in the database, in a way that keeps its spikes."""

from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from analysis.comparison.result import Diff, advice
from analysis.errors import NotFound
from analysis.plots import canvas
from analysis.selection import Filters, Selection
from analysis.source import Source
from tracer.protocol.tables import STATISTICS

_STYLES: dict[str, Any] = {"forward": "-", "backward": "--"}
_FEW_SPIKES = 10


def plot_timing(
    source: Source, ax: Axes | None, time: str, top: int, depth: int | None, by: str, filters: Filters
) -> Axes:
    canvas.check_by(by)
    if time not in ("self", "total"):
        raise ValueError(f"time must be 'self' or 'total', not {time!r}")
    selection, y, deepest = canvas.select_to_depth(source, "timings", filters, depth), f"{time}_ns / 1e6", {}
    if depth is not None:
        y = f"if(node IN (SELECT unnest($deepest)), total_ns, {time}_ns) / 1e6"
        deepest = dict(deepest=list(canvas.node_tree(source).query("depth == @depth").index))
    rows, count = _series(source, "timings", selection, y, "sum(y)", top, deepest)
    if rows.empty:
        raise canvas.missing(source, "timings", filters)
    label = f"{time} time (ms)" if depth is None else f"time at depth {depth} (ms)"
    # On a busy machine, lines to every spike would hide all else.
    usual = rows.groupby(["node", "phase"]).y.transform(lambda y: y.rolling(15, 1, center=True).quantile(0.25))
    is_spike = (rows.y > 3 * usual) & (usual > 0)
    rows["is_dot"] = is_spike & (is_spike.sum() > _FEW_SPIKES)
    remark = f": the {top} slowest of {count:,} nodes" * (count > top)
    return _draw(source, ax, by, rows, label, f"Node time per minibatch{remark}")


def plot_values(
    source: Source, ax: Axes | None, statistic: str, top: int, depth: int | None, by: str, filters: Filters
) -> Axes:
    canvas.check_by(by)
    if statistic not in STATISTICS:
        raise ValueError(f"statistic must be one of {', '.join(STATISTICS)}, not {statistic!r}")
    selection = canvas.select_to_depth(source, "values", filters, depth)
    selection.bounds["output"] = 0, 0
    rows, count = _series(source, "values", selection, f'"{statistic}"::DOUBLE', "max(abs(y))", top, {})
    if rows.empty:
        raise canvas.missing(source, "values", filters)
    remark = f": the {top} largest of {count:,} nodes" * (count > top)
    where, parameters = selection.for_sql()
    query = f"SELECT step FROM values WHERE {where} AND nan_count > 0 ORDER BY step LIMIT 1"
    first_nan = next(iter(source.sql(query, parameters).step), None)
    return _draw(source, ax, by, rows.assign(is_dot=False), statistic, f"{statistic} per minibatch{remark}", first_nan)


def plot_difference(diff: Diff, ax: Axes | None) -> Axes:
    largest = diff.growth[diff.growth.compared > 0].groupby("step").largest.max()
    if largest.empty:
        raise NotFound(f"no tensors were compared. {advice(diff)}")
    largest = largest[largest.groupby(np.arange(len(largest)) * canvas.POINTS // len(largest)).idxmax()]
    first = diff.first
    place = f"first in step {first.step}, at {canvas.shortened(first.node or 'the loss')}" if first else "none"
    ax = canvas.prepare(ax, f"Difference between the runs: {place}", "step", "largest relative difference")
    finite = largest.where(np.isfinite(largest))
    handles = ax.plot(finite, marker="." if len(finite) < 100 else None, linewidth=1, label="difference")
    # Linear near 0, so that the steps that agree exactly have a place.
    rtol = diff.pairs.tolerance.min() if diff.rtol == "auto" else diff.rtol
    linear = 10 ** np.floor(np.log10(rtol if rtol > 0 else 1e-8) - 1)
    ax.set_yscale("symlog", linthresh=linear)
    ax.set_ylim(-linear / 5, 3 * max(finite.fillna(0).max(), 10 * linear))
    ax.grid(axis="y", alpha=0.25)
    if diff.rtol != "auto":  # each node has its own, which plot_depth shows
        handles.append(ax.axhline(rtol, color="0.4", linestyle=":", label="rtol"))
    if len(unlike := largest.index[np.isinf(largest)]):
        style: dict[str, Any] = dict(color=canvas.ALARM, transform=ax.get_xaxis_transform(), label="shape, NaN or Inf")
        handles += ax.plot(unlike, np.full(len(unlike), 0.98), "x", **style)
    canvas.legend(ax, handles)
    return ax


def _series(
    source: Source, table: str, selection: Selection, y: str, weight: str, top: int, more: dict[str, Any]
) -> tuple[pd.DataFrame, int]:
    """The points of the `top` nodes by `weight`, and the number of nodes that there were to choose from."""
    canvas.check_count("top", top, 1)
    where, parameters = selection.for_sql()
    points = f'SELECT step, node, phase, {y} AS y FROM "{table}" WHERE {where} AND isfinite({y})'
    nodes = source.sql(
        f"SELECT node, min(step) AS low, max(step) AS high FROM ({points}) GROUP BY node ORDER BY {weight} DESC, node",
        parameters | more,
    )
    if nodes.empty:
        return nodes, 0
    width = int(nodes.high.max() - nodes.low.min()) // canvas.POINTS + 1
    query = f"""
        SELECT node, phase, arg_max(step, abs(y)) AS step, arg_max(y, abs(y)) AS y FROM ({points}) AS points
        WHERE node IN (SELECT unnest($top)) GROUP BY node, phase, points.step // {width}
        ORDER BY list_position($top, node), phase DESC, step
    """
    return source.sql(query, parameters | more | {"top": list(nodes.node[:top])}), len(nodes)


def _draw(
    source: Source, ax: Axes | None, by: str, rows: pd.DataFrame, y_label: str, title: str, first_nan: int | None = None
) -> Axes:
    ax = canvas.prepare(ax, title, by, y_label)
    rows = rows.assign(step=canvas.positions(source, rows.step, by))
    handles: list[Any] = []
    has_many = rows.node.nunique() > 10
    for number, (node, of_node) in enumerate(rows.groupby("node", sort=False)):
        color = matplotlib.colormaps["tab20"](number % 20) if has_many else f"C{number}"
        for phase, points in of_node.groupby("phase", sort=False):
            line, dots = points[~points.is_dot], points[points.is_dot]
            style: dict[str, Any] = dict(linestyle=_STYLES[str(phase)], marker="." if len(line) < 30 else None)
            ax.plot(line.step, line.y, color=color, lw=1, label=f"{node} {phase}", zorder=3 - number / 1000, **style)
            if len(dots):
                ax.scatter(dots.step, dots.y, 9, edgecolor=color, facecolor=color if phase == "forward" else "none")
        handles.append(Line2D([], [], color=color, linewidth=3, label=canvas.shortened(str(node))))
    handles += [Line2D([], [], color="0.3", linestyle=_STYLES[phase], label=phase) for phase in rows.phase.unique()]
    if rows.is_dot.any():
        handles.append(Line2D([], [], color="0.3", linestyle="", marker=".", label="spike"))
    if first_nan is not None:  # the lines would just end, or pass over it
        handles.append(
            ax.axvline(
                canvas.positions(source, pd.Series([first_nan]), by)[0], color="0.3", linestyle=":", label="first NaN"
            )
        )
    if by == "step":
        handles += canvas.shade_validation(ax, source, int(rows.step.min()), int(rows.step.max()))
    canvas.legend(ax, handles)
    canvas.choose_scale(ax, rows.y)
    return ax
