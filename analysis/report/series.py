"""The numbers behind the page's charts. The database thins a long run, and keeps each bucket's extremes."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from analysis import progress
from analysis.training import NUMBERED_STEPS

if TYPE_CHECKING:
    from analysis.run import Run

POINTS = 1000
BUDGET = 1_600_000
"""Numbers in a file's node histories. Packed, they take at most about 6 MB."""
RANK_BUDGET = 400_000
"""Numbers in the histories of single ranks."""
MOST_SCALARS = 60
_SCALAR_POINTS = 300

FAULTS = "nan_count::DOUBLE + if(phase = 'forward' AND node IN (SELECT unnest($masks::VARCHAR[])), 0, inf_count)"
"""SQL for the bad elements in a row of `values`. The -inf of a mask does not count."""
# An Inf in a node's output is a mask if the loss of that step is finite all the same, or if it is there from the start.
_MASKS = """
    WITH infinite AS (
        SELECT node, step, rank FROM "values" WHERE phase = 'forward' AND inf_count > 0 AND nan_count = 0
    )
    SELECT node FROM infinite LEFT JOIN steps USING (step, rank)
    JOIN (SELECT node, min(step) AS first FROM nodes WHERE kind != 'parameter' GROUP BY node) USING (node)
    WHERE node NOT IN (SELECT node FROM alarms WHERE kind = 'inf' AND phase = 'forward' AND node IS NOT NULL)
    GROUP BY node HAVING bool_or(isfinite(loss)) OR (bool_or(step = first) AND count(loss) = 0)
"""
_FINITE = "FILTER (isfinite(y))"
_CURVE = dict(median=f"median(y) {_FINITE}", min=f"min(y) {_FINITE}", max=f"max(y) {_FINITE}")
_CURVE |= dict(faults="count(*) FILTER (NOT isfinite(y))")
_LARGEST_RMS = "max(rms) FILTER (NOT isnan(rms))"

Series = dict[str, Any]


class _History(NamedTuple):
    table: str
    keys: list[str]
    columns: dict[str, str]
    where: str = "true"


_HISTORIES = [
    _History(
        "timings",
        ["node", "phase"],
        dict(self="avg(self_ns) / 1e9", max="max(self_ns) / 1e9", total="avg(total_ns) / 1e9"),
    ),
    _History(
        "values",
        ["node", "phase", "output"],
        dict(
            rms=_LARGEST_RMS,
            min='min("min") FILTER (NOT isnan("min"))',
            max='max("max") FILTER (NOT isnan("max"))',
            zeros="sum(zero_count) / nullif(sum(numel), 0)",
            faults=f"sum({FAULTS})",
        ),
    ),
    _History("updates", ["node"], dict(ratio="max(ratio) FILTER (isfinite(ratio))")),
    _History(
        "histograms",
        ["node", "phase", "output"],
        dict(
            low="pow(2, min(lowest))",
            high="pow(2, max(lowest + len(counts)))",
            commonest="pow(2, median(lowest + list_position(counts, list_max(counts)) - 0.5))",
        ),
        "len(counts) > 0",
    ),
]
_RANK_HISTORIES = [
    _History("timings", ["node", "phase", "rank"], dict(y="avg(self_ns) / 1e9")),
    _History("values", ["node", "phase", "rank"], dict(y=_LARGEST_RMS), "output = 0"),
]
_OF_STEPS = dict(loss="loss", time="duration_ns / 1e9", wait="wait_ns / 1e9")


def masks(run: "Run") -> list[str]:
    """The nodes whose output has Inf on purpose."""
    return list(run.sql(_MASKS).node)


def curves(run: "Run") -> list[Series]:
    """Over all ranks: the losses, the time of each kind of step, and the memory. Each has a `chart` and a `name`."""
    points = dict(
        loss=f"SELECT series AS name, step, loss AS y FROM {NUMBERED_STEPS}",
        time=f"SELECT kind AS name, step, duration_ns / 1e9 AS y FROM {NUMBERED_STEPS}",
        memory="SELECT '' AS name, step, rss_bytes::DOUBLE AS y FROM system",
    )
    return [dict(found, chart=chart) for chart, rows in points.items() for found in thinned(run, rows, POINTS)]


def scalars(run: "Run") -> list[Series]:
    """The rate, the gradient norm and the loss in evaluation come last, after the program's own."""
    names = f"""
        SELECT name FROM scalars WHERE NOT starts_with(name, 'bytes/') GROUP BY name
        ORDER BY regexp_matches(name, '^(lr|grad_norm|eval_loss)'), name LIMIT {MOST_SCALARS}
    """
    found = thinned(run, f"SELECT name, step, value AS y FROM scalars WHERE name IN ({names})", _SCALAR_POINTS)
    return sorted(found, key=lambda series: series["name"].startswith(("lr", "grad_norm", "eval_loss")))


def of_each_rank(run: "Run", ranks: int) -> list[Series]:
    """The loss, the time and the wait for data of each rank's training steps."""
    columns = {name: f"avg({y}) FILTER (isfinite({y}))" for name, y in _OF_STEPS.items()}
    history = _History("steps", ["rank"], columns, "train_step IS NOT NULL")
    return list(_read(run, history, min(max(RANK_BUDGET // 16 // ranks, 10), POINTS), {}))


def histories(run: "Run", node: str | None = None) -> list[Series]:
    """The times and statistics of one node, or of all, over all ranks. Each says which `table` and `node` it is of."""
    return _within(BUDGET, run, _HISTORIES, node)


def rank_histories(run: "Run", node: str | None = None) -> list[Series]:
    """Like `histories`, with a series `y` for each rank: the rms of the first output, or the self time."""
    return _within(RANK_BUDGET, run, _RANK_HISTORIES, node)


def width_of(steps: "pd.Series[int]", points: int) -> int:
    """Steps in a bucket. Gaps do not count, so that a few detailed stretches of a long run keep their detail."""
    width = max(math.ceil(len(steps) / points), 1)
    while (steps // width).nunique() > points + 1:
        width += width // 8 + 1
    return width


def rounded(column: "pd.Series[float]", digits: int = 4) -> list[float | None]:
    found = (float(f"{number:.{digits}g}") for number in column.tolist())
    return [number if math.isfinite(number) else None for number in found]


def thinned(run: "Run", points: str, most: int) -> list[Series]:
    table = f"(FROM ({points}) WHERE y IS NOT NULL AND step IS NOT NULL)"
    return list(_read(run, _History(table, ["name"], _CURVE), most, {}))


def _within(budget: int, run: "Run", wanted: list[_History], node: str | None) -> list[Series]:
    parameters: dict[str, Any] = {} if node is None else dict(node=node)
    chosen = [own._replace(where=own.where + " AND node = $node" * (node is not None)) for own in wanted]
    numbers = 0
    for table, keys, columns, where in chosen:
        query = f'SELECT count(*) AS n FROM (SELECT DISTINCT {", ".join(keys)} FROM "{table}" WHERE {where})'
        numbers += int(run.sql(query, parameters).n[0]) * len(columns)
    points = min(max(budget // max(numbers, 1), 1), POINTS)
    return [
        dict(series, table=history.table)
        for history in progress.each(chosen, "reading the nodes' histories")
        for series in _read(run, history._replace(table=f'"{history.table}"'), points, parameters)
    ]


def _read(run: "Run", history: _History, points: int, parameters: dict[str, Any]) -> Iterator[Series]:
    table, keys, columns, where = history
    steps = run.sql(f"SELECT DISTINCT step FROM {table} WHERE {where}", parameters).step
    if steps.empty:
        return
    width, key_list = width_of(steps, points), ", ".join(keys)
    listed = ", ".join(f'({expression})::DOUBLE AS "{name}"' for name, expression in columns.items())
    query = f"""
        SELECT {key_list}, min(step) AS first, max(step) AS last, {listed} FROM {table} AS rows WHERE {where}
        GROUP BY {key_list}, rows.step // {width} ORDER BY {key_list}, first
    """
    rows = run.sql(query, parameters | (dict(masks=masks(run)) if "$masks" in query else {}))
    lists = dict(step=rows["first"].tolist(), **{name: rounded(rows[name]) for name in columns})
    start, lasts = 0, rows["last"].tolist()
    for key, group in itertools.groupby(zip(*(rows[name].tolist() for name in keys), strict=True)):
        part = slice(start, start := start + len(list(group)))
        series = {name: numbers[part] for name, numbers in lists.items()}
        yield dict(zip(keys, key, strict=True), width=width, last=lasts[start - 1], **series)
