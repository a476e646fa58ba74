"""Lines over steps, a line for each node. A long run is thinned in the database, in a way that keeps its spikes."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from analysis.errors import NotFound
from analysis.selection import Filters, select
from analysis.source import Source
from tracer.protocol.tables import STATISTICS

_POINTS = 1000
_STYLES: dict[str, Any] = {"forward": "-", "backward": "--"}


def plot_timing(source: Source, ax: Axes | None, time: str, top: int, filters: Filters) -> Axes:
    if time not in ("self", "total"):
        raise ValueError(f"time must be 'self' or 'total', not {time!r}")
    rows, count = _series(source, "timings", f"{time}_ns / 1e6", "sum(y)", top, filters)
    if rows.empty:
        raise NotFound(f"run {source.id} has no timings{_among(filters)}. tracer.set_node_timing(True) records them.")
    ax = _draw(
        ax, rows, f"{time} time (ms)", "Node time per minibatch", f"the {top} slowest of {count} nodes" * (count > top)
    )
    _choose_scale(ax, rows)
    return ax


def plot_values(source: Source, ax: Axes | None, statistic: str, top: int, filters: Filters) -> Axes:
    if statistic not in STATISTICS:
        raise ValueError(f"statistic must be one of {', '.join(STATISTICS)}, not {statistic!r}")
    rows, count = _series(source, "values", f'"{statistic}"::DOUBLE', "avg(abs(y))", top, filters)
    if rows.empty:
        raise NotFound(f"run {source.id} has no values{_among(filters)}. tracer.set_trace_level(1000) records them.")
    ax = _draw(ax, rows, statistic, f"{statistic} per minibatch", f"the {top} largest of {count} nodes" * (count > top))
    _choose_scale(ax, rows)
    return ax


def _series(source: Source, table: str, y: str, weight: str, top: int, filters: Filters) -> tuple[pd.DataFrame, int]:
    """The points of the `top` nodes by `weight`, and the number of nodes that there were to choose from."""
    if not isinstance(top, int) or top < 1:
        raise ValueError(f"top must be 1 or more, not {top!r}")
    where, parameters = select(source, table, filters).for_sql()
    first_output = "AND output = 0" if table == "values" else ""
    points = f'SELECT step, node, phase, {y} AS y FROM "{table}" WHERE {where} {first_output} AND isfinite({y})'
    nodes = source.sql(
        f"SELECT node, min(step) AS low, max(step) AS high FROM ({points}) GROUP BY node ORDER BY {weight} DESC, node",
        parameters,
    )
    if nodes.empty:
        return nodes, 0
    width = int(nodes.high.max() - nodes.low.min()) // _POINTS + 1
    query = f"""
        SELECT node, phase, arg_max(step, abs(y)) AS step, arg_max(y, abs(y)) AS y FROM ({points}) AS points
        WHERE node IN (SELECT unnest($top)) GROUP BY node, phase, points.step // {width}
        ORDER BY list_position($top, node), phase DESC, step
    """
    return source.sql(query, parameters | {"top": list(nodes.node[:top])}), len(nodes)


def _draw(ax: Axes | None, rows: pd.DataFrame, y_label: str, title: str, remark: str) -> Axes:
    has_neighbours = ax is not None and len(ax.figure.axes) > 1
    place: dict[str, Any] = (
        dict(loc="best") if has_neighbours else dict(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    )
    if ax is None:
        ax = plt.figure(figsize=(10, 4.5), layout="constrained").add_subplot()
    handles: list[Any] = []
    for number, (node, of_node) in enumerate(rows.groupby("node", sort=False)):
        for phase, line in of_node.groupby("phase", sort=False):
            style = dict(color=f"C{number}", linestyle=_STYLES[str(phase)], marker="." if len(line) < 30 else None)
            ax.plot(line.step, line.y, linewidth=1, label=f"{node} {phase}", **style)
        handles.append(Line2D([], [], color=f"C{number}", linewidth=3, label=_shortened(str(node))))
    handles += [Line2D([], [], color="0.3", linestyle=_STYLES[phase], label=phase) for phase in rows.phase.unique()]
    legend = ax.legend(handles, [line.get_label() for line in handles], fontsize="small", **place)
    for text in legend.get_texts():
        text.set_parse_math(False)
    ax.set_title(f"{title}: {remark}" if remark else title, loc="left")
    ax.set(xlabel="step", ylabel=y_label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
    return ax


def _choose_scale(ax: Axes, rows: pd.DataFrame) -> None:
    """Logarithmic where one spike or one large node would flatten the rest."""
    if rows.y.min() >= 0 and 0 < 10 * rows.y.median() < rows.y.max():
        ax.set_yscale("log", nonpositive="mask")
    elif rows.y.min() >= 0:
        ax.set_ylim(bottom=0)


def _shortened(name: str) -> str:
    return name if len(name) <= 48 else f"{name[:14]}…{name[-33:]}"


def _among(filters: Filters) -> str:
    return "".join(f" with {name}={value!r}" for name, value in filters.items())
