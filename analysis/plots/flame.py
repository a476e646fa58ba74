"""One step's nodes as nested bars. They are packed, since the tracer's own time lies between their starts."""

from collections import defaultdict
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch

from analysis.plots import canvas
from analysis.selection import Filters, select
from analysis.source import Source
from tracer.protocol.text import printable

_COLORS = {"forward": canvas.FORWARD, "backward": canvas.BACKWARD}
_FONT_POINTS = 8
_THINNEST = 5e-3
"""Of the plot's width. An outline would hide thinner bars, so every other one is paler instead."""
_MEDIAN_STEP = """
    WITH timed AS (
        SELECT step, count(DISTINCT phase) AS phases, sum(self_ns) AS time_ns FROM timings WHERE {where} GROUP BY step
    )
    SELECT step FROM timed ORDER BY phases DESC, abs(time_ns - median(time_ns) OVER (PARTITION BY phases)), step LIMIT 1
"""


def plot_flame(source: Source, ax: Axes | None, step: int | None, rank: int, depth: int | None) -> Axes:
    canvas.check_count("rank", rank, 0)
    if step is None:
        where, parameters = select(source, "timings", Filters(rank=rank)).for_sql()
        step = next(iter(source.sql(_MEDIAN_STEP.format(where=where), parameters).step), None)
    else:
        canvas.check_count("step", step, 0)
    where, parameters = canvas.select_to_depth(source, "timings", Filters(steps=step, rank=rank), depth).for_sql()
    query = f"""
        SELECT node, phase, sum(total_ns) / 1e6 AS width FROM timings WHERE {where}
        GROUP BY node, phase ORDER BY phase DESC, min(start_ns)
    """
    rows = source.sql(query, parameters)
    if rows.empty:
        raise canvas.missing(source, "timings", dict(step=step, rank=rank or None))
    tree = canvas.node_tree(source)
    bars = _lay_out(rows, tree.parent.dropna().to_dict())
    levels, total = bars.level.max() + 1, (bars.left + bars.width).max() or 1
    title = f"Step {step:,}{f', rank {rank}' * (rank > 0)}: each node under its caller"
    ax = canvas.prepare(ax, title, "time in nodes (ms)", height=1.3 + 0.4 * min(levels, 20))
    for (level, phase), row in bars.groupby(["level", "phase"]):
        is_wide = (row.width > _THINNEST * total).to_numpy()
        colors = [to_rgba(_COLORS[str(phase)], 1 if wide or at % 2 else 0.75) for at, wide in enumerate(is_wide)]
        style: dict[str, Any] = dict(facecolor=colors, edgecolor="white", linewidth=list(0.6 * is_wide))
        ax.broken_barh(list(zip(row.left, row.width, strict=True)), (float(str(level)) - 0.47, 0.94), **style)
    ax.set(xlim=(0, total), ylim=(levels - 0.5, -0.5), yticks=[])
    ax.spines["left"].set_visible(False)
    letters = ax.bbox.width * 72 / ax.figure.dpi / (0.6 * _FONT_POINTS) / total
    for bar in bars[bars.width * letters >= 2].to_dict("records"):
        if label := _fitting(bar["label"], tree.op.get(bar["node"]), int(bar["width"] * letters)):
            x = bar["left"] + bar["width"] / 2
            ax.text(x, bar["level"], label, ha="center", va="center", fontsize=_FONT_POINTS, parse_math=False)
    canvas.legend(ax, [Patch(color=_COLORS[phase], label=phase) for phase in rows.phase.unique()])
    return ax


def _lay_out(rows: pd.DataFrame, parents: dict[Any, str]) -> pd.DataFrame:
    timed, children = set(zip(rows.node, rows.phase, strict=True)), defaultdict(list)
    for row in rows.to_dict("records"):
        parent = parents.get(row["node"])
        while parent and (parent, row["phase"]) not in timed:  # `exclude` left it out
            parent = parents.get(parent)
        children[parent and (parent, row["phase"])].append(row)
    bars: list[dict[Any, Any]] = []
    pending: list[tuple[Any, float, int]] = [(None, 0.0, 0)]
    for caller, left, level in pending:
        for row in children[caller]:
            label = row["node"]
            if caller and label.startswith((f"{caller[0]}.", f"{caller[0]}/")):
                label = label[len(caller[0]) + 1 :]
            bars.append(row | dict(left=left, level=level, label=printable(label)))
            pending.append(((row["node"], row["phase"]), left, level + 1))
            left += row["width"]
    return pd.DataFrame(bars)


def _fitting(label: str, op: Any, letters: int) -> str:
    """With the class where there is room, since a name such as `3` says little."""
    if isinstance(op, str) and op not in label and len(label) + len(op) + 3 < letters:
        return f"{label} ({printable(op)})"
    if len(label) < letters:
        return label
    return f"…{label[2 - letters :]}" if letters >= 6 else ""
