"""Plots of whole ranks: memory and CPU, and the parts of a step."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from analysis.plots import canvas
from analysis.selection import Filters, select
from analysis.source import Source

_NAMED_RANKS = 8
_MEMORIES = {"host": "-", "device": "--"}
_PARTS = {"waiting for data": "#c5b0d5", "forward": canvas.FORWARD, "backward": canvas.BACKWARD, "rest": "0.85"}


def plot_system(source: Source, ax: Axes | None, filters: Filters) -> Axes:
    columns = "rss_bytes / 1e6", "device_memory_bytes / 1e6", "cpu_percent"
    memory, device, cpu = (_thinned(source, "system", "time_ns", column, filters) for column in columns)
    if memory.empty:
        raise canvas.missing(source, "system", filters, "samples of memory and CPU")
    span_ns = memory.x.max() - memory.x.min()
    unit, unit_ns = ("h", 3600e9) if span_ns > 7200e9 else ("min", 60e9) if span_ns > 600e9 else ("s", 1e9)
    ax = canvas.prepare(ax, "Memory and CPU", "", "memory (MB)", height=5)
    strip = canvas.prepare(_strip_under(ax), "", f"time ({unit})", "CPU (% of a core)")
    memory, device, cpu = (rows.assign(x=(rows.x - memory.x.min()) / unit_ns) for rows in (memory, device, cpu))
    handles = draw_ranks(ax, memory)
    draw_ranks(ax, device, linestyle="--")
    draw_ranks(strip, cpu)
    if len(device):
        handles += [Line2D([], [], color="0.3", ls=style, label=name) for name, style in _MEMORIES.items()]
    for axes, peak in ((ax, pd.concat([memory.y, device.y]).max()), (strip, max(100, cpu.y.max()))):
        axes.set_ylim(0, 1.1 * peak)
        axes.grid(axis="y", alpha=0.25)
    if handles:
        canvas.legend(ax, handles)
    return ax


def plot_ranks(source: Source, ax: Axes | None, filters: Filters) -> Axes:
    where, parameters = select(source, "steps", filters).for_sql()
    # The first step's set-up would swamp the means of a short run, and so would steps that `every` left untimed.
    query = f"""
        WITH in_nodes AS (
            SELECT step, rank, sum(self_ns) FILTER (phase = 'forward') AS forward_ns,
                sum(self_ns) FILTER (phase = 'backward') AS backward_ns
            FROM timings WHERE {where} GROUP BY ALL
        ), chosen AS (
            FROM steps LEFT JOIN in_nodes USING (step, rank) WHERE {where}
            QUALIFY dense_rank() OVER (ORDER BY train_step IS NULL, forward_ns IS NULL, step = 0) = 1
        )
        SELECT rank, avg(COLUMNS(['wait_ns', 'forward_ns', 'backward_ns', 'duration_ns'])) / 1e6
        FROM chosen GROUP BY rank ORDER BY rank
    """
    times = source.sql(query, parameters).set_index("rank").astype(float).fillna(0)
    if times.empty:
        raise canvas.missing(source, "steps", filters)
    times = times.rename(columns={"wait_ns": "waiting for data", "forward_ns": "forward", "backward_ns": "backward"})
    times["rest"] = (times.pop("duration_ns") - times.sum(axis=1)).clip(lower=0)
    ax = canvas.prepare(ax, "A mean step on each rank", "time (ms)", height=1.8 + 0.3 * min(len(times), 16))
    lefts, handles = times.cumsum(axis=1) - times, []
    for part, color in _PARTS.items():
        if times[part].any():
            label = "rest: update, other ranks, tracer" if part == "rest" and times.forward.any() else part
            height = 0.7 if len(times) < 40 else 1
            handles.append(ax.barh(range(len(times)), times[part], height, lefts[part], color=color, label=label))
    canvas.name_rows(ax, [f"rank {rank}" for rank in times.index], 16)
    ax.grid(axis="x", alpha=0.25)
    canvas.legend(ax, handles)
    return ax


def _strip_under(ax: Axes) -> Axes:
    """Takes the lower third of the room of `ax`, as a colour bar takes its side."""
    ax.tick_params(labelbottom=False)
    if spec := ax.get_subplotspec():
        rows = spec.subgridspec(2, 1, height_ratios=[2, 1])
        ax.set_subplotspec(rows[0])
        return ax.figure.add_subplot(rows[1], sharex=ax)
    left, bottom, width, height = ax.get_position().bounds
    ax.set_position((left, bottom + 0.37 * height, width, 0.63 * height))
    return ax.figure.add_axes((left, bottom, width, 0.3 * height), sharex=ax)


def _thinned(source: Source, table: str, x: str, y: str, filters: Filters) -> pd.DataFrame:
    where, parameters = select(source, table, filters).for_sql()
    query = f"""
        SELECT rank, arg_max(x, abs(y)) AS x, arg_max(y, abs(y)) AS y FROM (
            SELECT rank, {x} AS x, {y} AS y, ntile({canvas.POINTS}) OVER (PARTITION BY rank ORDER BY {x}) AS part
            FROM {table} WHERE {where} AND isfinite({y})
        ) GROUP BY rank, part ORDER BY rank, part
    """
    return source.sql(query, parameters)


def draw_ranks(ax: Axes, rows: pd.DataFrame, **style: Any) -> list[Any]:
    """Returns the legend's entries for the ranks. Many ranks share one colour."""
    count, handles = rows["rank"].nunique(), []
    for number, (rank, line) in enumerate(rows.groupby("rank")):
        color = f"C{number}" if count <= _NAMED_RANKS else "C0"
        ax.plot(line.x, line.y, linewidth=1, color=color, marker="." if len(line) < 30 else None, **style)
        label = f"rank {rank}" if count <= _NAMED_RANKS else f"each of {count:,} ranks"
        handles.append(Line2D([], [], color=color, linewidth=3, label=label))
    return [] if count == 1 else handles if count <= _NAMED_RANKS else handles[:1]
