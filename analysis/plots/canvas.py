"""What all plots share: their look, their labels, and the checks of their arguments."""

import operator
import re
from collections.abc import Sequence
from typing import Any, cast

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from analysis.errors import NotFound
from analysis.histograms import NO_HISTOGRAMS
from analysis.selection import Filters, Selection, select
from analysis.source import Source
from analysis.training import NUMBERED_STEPS
from tracer.protocol.text import printable

ABOVE: dict[str, Any] = dict(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0)
"""A legend's place where the right side is taken."""
POINTS = 500
_MOST_STRETCHES = 100
ALARM = "#d62728"
FORWARD, BACKWARD = "#8fb8de", "#f2b880"
_ADVICE = {
    "timings": " tracer.set_node_timing(True) records them.",
    "values": " tracer.set_trace_level(1000) records them.",
    "updates": " tracer.set_trace_level(1000) records them, for an optimizer of PyTorch's.",
    "histograms": NO_HISTOGRAMS,
    "system": " One is taken each second.",
}


def prepare(ax: Axes | None, title: str, x: str, y: str = "", height: float = 4.5) -> Axes:
    if ax is None:
        ax = plt.figure(figsize=(10, height), layout="constrained").add_subplot()
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax must be a matplotlib Axes, not {ax!r}; give other arguments by name")
    ax.set_title(printable(title), loc="left", parse_math=False)
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    if x in ("step", "update"):
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return ax


def legend(ax: Axes, handles: Sequence[Any], **place: Any) -> None:
    """Beside the plot, unless the figure has other plots there."""
    spec = ax.get_subplotspec()
    has_neighbours = spec is None or spec.get_topmost_subplotspec().get_gridspec().ncols > 1
    beside: dict[str, Any] = dict(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=len(handles) // 24 + 1)
    place = place or (dict(loc="best") if has_neighbours else beside)
    # The labels are set afterwards, since matplotlib before 3.10 leaves out one that begins with an underscore.
    texts = ax.legend(handles, ["?"] * len(handles), fontsize="small", **place).get_texts()
    for handle, text in zip(handles, texts, strict=True):
        text.set_text(handle.get_label())
        text.set_parse_math(False)


def name_rows(ax: Axes, names: Sequence[str], most: int = 50) -> None:
    """Labels the rows 0, 1, ... from the top, or evenly spaced ones of them."""
    rows = range(0, len(names), -(-len(names) // most))
    ax.set_yticks(rows, [shortened(names[row]) for row in rows], fontsize="small", parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def choose_scale(ax: Axes, y: "pd.Series[float]") -> None:
    """Logarithmic where one spike or one large node would flatten the rest."""
    ax.grid(axis="y", alpha=0.25)
    if y.min() >= 0 and 0 < 10 * y.median() < y.max():
        ax.set_yscale("log", nonpositive="mask")
        label_log_axis(ax.yaxis)
    elif y.min() >= 0:
        ax.set_ylim(bottom=0)


def label_log_axis(axis: Axis) -> None:
    """Within a few powers of ten, 0.2 and 0.5 read better than their scientific forms."""
    low, high = axis.get_view_interval()
    if low > 5e-5 and high < min(1e4 * low, 1e6):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(5))
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axis.set_minor_formatter(NullFormatter())


def shortened(name: str, length: int = 48) -> str:
    """Keeps what tells nodes apart: the end, the layers' numbers, and a second model's suffix."""
    name = printable(name)
    parts = name.split(".")
    for at, part in enumerate(parts[:-1]):
        if len(name) <= length:
            break
        if not part.isdigit():
            parts[at] = "…" if at else re.sub(r"^([^@]{8})[^@]{2,}", r"\1…", part)
            name = re.sub(r"\.?…[.…]*", "…", ".".join(parts))
    return name if len(name) <= length else f"{name[: length // 3]}…{name[length // 3 - length + 1 :]}"


def missing(source: Source, table: str, filters: Any, what: str = "") -> NotFound:
    given = {name: value for name, value in filters.items() if value is not None}
    among = " and ".join(f"{name}={value!r}" for name, value in given.items())
    return NotFound(
        f"run {source.id} has no {what or table}{f' with {among}' * bool(among)}.{_why(source, table, given)}"
    )


def _why(source: Source, table: str, filters: dict[str, Any]) -> str:
    """Where a filter is the cause, advice on what to record would mislead."""
    steps = Filters(steps=filters.get("steps", filters.get("step")), rank=filters.get("rank"))
    steps |= Filters(updates=filters.get("updates"), during=filters.get("during"))
    where, parameters = select(source, "steps", steps).for_sql()
    query = f"""
        SELECT count(*) AS steps, min(step) AS low, max(step) AS high, list(DISTINCT rank ORDER BY rank) AS ranks,
            count(*) FILTER ({where}) AS chosen, count(train_step) FILTER ({where}) AS training,
            EXISTS (FROM "{table}" WHERE {where}) AS has_rows
        FROM steps
    """
    (run,) = source.sql(query, parameters).to_dict("records")
    if run["steps"] and not run["chosen"]:
        first, last = run["ranks"][0], run["ranks"][-1]
        ranks = f"rank {first}" if first == last else f"ranks {first} to {last}"
        return f" It has steps {run['low']} to {run['high']}, on {ranks}."
    if run["has_rows"] and not run["training"] and ("nodes" not in filters or filters.get("phase") == "backward"):
        return " None of those steps trains, so they have no loss and no backward pass."
    if run["has_rows"] and "nodes" in filters:
        return f" Only other nodes have {table} there."
    return _ADVICE.get(table, "")


def shade_validation(ax: Axes, source: Source, low: int, high: int) -> list[Any]:
    """Another batch size or mode looks like a spike, unless it is marked. Returns what the legend must explain."""
    query = "SELECT step, count(train_step) = 0 AS is_idle FROM steps WHERE step BETWEEN ? AND ? GROUP BY 1 ORDER BY 1"
    steps = source.sql(query, [low, high])
    stretches = steps[steps.is_idle].groupby((~steps.is_idle).cumsum()).step.agg(["min", "max"])
    if steps.is_idle.all() or not 0 < len(stretches) <= _MOST_STRETCHES:
        return []
    style: dict[str, Any] = dict(color="0.92", linewidth=0, zorder=0, label="not training")
    return [ax.axvspan(first - 0.5, last + 0.5, **style) for first, last in stretches.to_numpy()][:1]


def check_count(name: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value!r}")


def check_by(by: Any) -> None:
    if by not in ("step", "update"):
        raise ValueError(f"by must be 'step' or 'update', not {by!r:.100}")


def positions(source: Source, steps: "pd.Series[int]", by: str) -> "pd.Series[int]":
    """Where these steps lie on the x axis."""
    if by == "step":
        return steps
    numbers = source.sql(f'SELECT step, arg_min("update", rank) AS x FROM {NUMBERED_STEPS} GROUP BY step')
    return steps.map(numbers.set_index("step").x).fillna(numbers.x.max())


def of_steps(filters: Filters) -> Filters:
    """Those that choose steps and ranks."""
    return cast(Filters, {name: value for name, value in filters.items() if name not in ("nodes", "phase")})


def node_tree(source: Source) -> pd.DataFrame:
    """Each node's `parent` and `op`, and its `depth`: 0 for a model, 1 for what the model calls, and so on."""
    nodes = source.sql("SELECT node, any_value(COLUMNS(['parent', 'op'])) FROM nodes GROUP BY node").set_index("node")
    depths, above = pd.Series(0, nodes.index), nodes.parent
    for _ in range(len(nodes)):
        if above.isna().all():
            break
        depths += above.notna()
        above = above.map(nodes.parent)
    return nodes.assign(depth=depths)


def select_to_depth(source: Source, table: str, filters: Filters, depth: int | None) -> Selection:
    selection = select(source, table, filters)
    if depth is not None:
        check_count("depth", depth, 0)
        shallow = node_tree(source).query("depth <= @depth").index
        selection.choices["node"] = list(shallow.intersection(selection.choices.get("node", list(shallow))))
    return selection


def first_alarms(source: Source, filters: Filters) -> pd.DataFrame:
    where, parameters = select(source, "alarms", of_steps(filters)).for_sql()
    query = f"SELECT min(step) AS step, arg_min(node, step) AS node FROM alarms WHERE {where} GROUP BY rank, alarm_id"
    return source.sql(query, parameters)
