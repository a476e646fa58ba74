"""Plots of numbers that a run has once in a step or an update: the loss, the scalars, and the size of updates."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from analysis import training
from analysis.plots import canvas, ranks
from analysis.selection import Filters, matching_names, select
from analysis.source import Source

_MOST_SCALARS = 12
_USUAL_RATIO = 1e-3


def plot_loss(source: Source, ax: Axes | None, by: str, filters: Filters) -> Axes:
    canvas.check_by(by)
    where, parameters = select(source, "steps", filters).for_sql()
    table = training.LOSSES if by == "update" else training.NUMBERED_STEPS
    rows = _thinned(source, f'SELECT series, rank, "{by}" AS x, loss AS y FROM {table} WHERE {where}', parameters)
    if rows.empty:
        raise canvas.missing(source, "steps", filters, "finite loss")
    ax = canvas.prepare(ax, "Loss per update" if by == "update" else "Loss per minibatch", by, "loss")
    handles = _draw_series(ax, rows) if rows.series.nunique() > 1 else ranks.draw_ranks(ax, rows)
    query = f'SELECT min("{by}") AS x FROM {table} WHERE {where} AND NOT isfinite(loss)'
    bad = source.sql(query, parameters).x.dropna()
    handles += [ax.axvline(x, color="0.3", linestyle=":", label="first NaN or Inf") for x in bad]
    if len(alarms := canvas.positions(source, canvas.first_alarms(source, filters).step, by)):
        style: dict[str, Any] = dict(color=canvas.ALARM, transform=ax.get_xaxis_transform(), label="alarm")
        handles += ax.plot(alarms, [0.97] * len(alarms), "X", markersize=9, **style)
    if handles:
        canvas.legend(ax, handles)
    canvas.choose_scale(ax, rows.y)
    return ax


def plot_scalars(source: Source, names: str | Iterable[str], ax: Axes | None, by: str, filters: Filters) -> Axes:
    canvas.check_by(by)
    known = list(source.sql("SELECT DISTINCT name FROM scalars ORDER BY name").name)
    patterns = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    chosen = matching_names(source, patterns, known, "names", "scalar")
    where, parameters = select(source, "scalars", filters).for_sql()
    points = f"""
        SELECT name AS series, rank, "{by}" AS x, avg(value) AS y
        FROM scalars LEFT JOIN {training.NUMBERED_STEPS} USING (step, rank)
        WHERE {where} AND name IN (SELECT unnest($names)) AND x IS NOT NULL GROUP BY name, rank, x
    """
    rows = _thinned(source, points, parameters | dict(names=chosen[:_MOST_SCALARS]))
    if rows.empty:
        raise canvas.missing(source, "scalars", filters, "finite values of those scalars")
    more = f": the first {_MOST_SCALARS} of {len(chosen):,}" * (len(chosen) > _MOST_SCALARS)
    ax = canvas.prepare(ax, chosen[0] if len(chosen) == 1 else f"Scalars{more}", by)
    canvas.legend(ax, _draw_series(ax, rows))
    canvas.choose_scale(ax, rows.y)
    return ax


def plot_updates(source: Source, ax: Axes | None, top: int, by: str, filters: Filters) -> Axes:
    canvas.check_by(by)
    canvas.check_count("top", top, 1)
    where, parameters = select(source, "updates", filters).for_sql()
    where += " AND ratio > 0 AND isfinite(ratio)"
    query = (
        f"SELECT node, median(log(ratio)) AS level FROM updates WHERE {where} GROUP BY node ORDER BY level DESC, node"
    )
    nodes = source.sql(query, parameters)
    if nodes.empty:
        raise canvas.missing(source, "updates", filters)
    farthest = nodes.loc[(nodes.level - nodes.level.median()).abs().nlargest(top).index].sort_index().node
    joined = f"updates JOIN {training.NUMBERED_STEPS} USING (step, rank) WHERE {where}"
    points = f"""
        SELECT node AS series, 0 AS rank, "{by}" AS x, median(ratio) AS y FROM {joined}
            AND node IN (SELECT unnest($top)) GROUP BY node, x
        UNION ALL SELECT NULL, 0, "{by}" AS x, median(ratio) FROM {joined} GROUP BY x
    """
    rows = _thinned(source, points, parameters | dict(top=list(farthest)))
    more = f": the {top} of {len(nodes):,} parameters that are farthest from the median" * (len(nodes) > top)
    ax = canvas.prepare(ax, f"Size of updates{more}", by, "rms of the update / rms of the parameter")
    middle = rows[rows.series.isna()]
    handles = _draw_series(ax, pd.concat([rows[rows.series == node] for node in farthest]))
    handles += ax.plot(middle.x, middle.y, color="black", linewidth=2, label="median of all")
    handles.append(ax.axhline(_USUAL_RATIO, color="0.5", linestyle=":", label="0.001, which is usual"))
    ax.set_yscale("log")
    ax.grid(axis="y", alpha=0.25)
    canvas.legend(ax, handles)
    return ax


def _thinned(source: Source, points: str, parameters: dict[str, Any]) -> pd.DataFrame:
    """`points` is SQL with the columns series, rank, x and y. Each stretch of a long line keeps its largest value."""
    query = f"""
        SELECT series, rank, arg_max(x, abs(y)) AS x, arg_max(y, abs(y)) AS y FROM (
            SELECT *, ntile({canvas.POINTS}) OVER (PARTITION BY series, rank ORDER BY x) AS part
            FROM ({points}) WHERE isfinite(y)
        ) GROUP BY series, rank, part ORDER BY series, rank, part
    """
    return source.sql(query, parameters)


def _draw_series(ax: Axes, rows: pd.DataFrame) -> list[Any]:
    """A colour for each series, and a line for each of its ranks. Returns the legend's entries."""
    handles = []
    for number, (name, series) in enumerate(rows.groupby("series", sort=False)):
        style: dict[str, Any] = dict(color=f"C{number}", linewidth=1, label=canvas.shortened(str(name)))
        for _, line in series.groupby("rank"):
            (handle,) = ax.plot(line.x, line.y, marker="." if len(line) < 30 else None, **style)
        handles.append(handle)
    return handles
