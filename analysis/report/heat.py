"""The heat maps of layers against steps."""

from typing import Any

import pandas as pd

from analysis.report import series
from analysis.run import Run

COLUMNS, ROWS = 120, 400
_STEPS_PER_MEDIAN = 32
"""A wider cell takes the median of a sample of its steps, so that the memory does not grow with the run."""

# A layer is a module or a function that calls no other, or one that has parameters of its own.
_LAYERS = """
    SELECT node, node IN (SELECT parent FROM nodes WHERE kind = 'parameter' AND parent IS NOT NULL) AS has_parameters
    FROM nodes WHERE kind IN ('module', 'function', 'region') GROUP BY node
    HAVING has_parameters OR node NOT IN (
        SELECT parent FROM nodes WHERE kind IN ('module', 'function', 'region') AND parent IS NOT NULL
    )
    ORDER BY min((step, position))
"""
_IN_LAYERS = "node IN (SELECT unnest($layers))"
_CELLS = {
    "values": f"""
        SELECT if(phase = 'forward', 'output', 'gradient') AS map, node, step, rms AS y, {series.FAULTS} > 0 AS is_bad
        FROM "values" WHERE output = 0 AND {_IN_LAYERS}
    """,
    # A bias starts at 0, so the ratio of its updates says little.
    "updates": f"""
        SELECT 'update' AS map, owners.node, step, ratio AS y, NOT isfinite(update_rms) AS is_bad FROM updates JOIN (
            SELECT DISTINCT node AS parameter, parent AS node FROM nodes WHERE NOT ends_with(node, '.bias')
        ) AS owners ON parameter = updates.node WHERE owners.{_IN_LAYERS}
    """,
    "timings": f"""
        SELECT 'time' AS map, node, step, sum(self_ns) / 1e9 AS y, false AS is_bad FROM timings WHERE {_IN_LAYERS}
        GROUP BY node, step, rank
    """,
}


def maps(run: Run, masks: list[str]) -> dict[str, Any]:
    """For each map: the first `step` of each column, and for each layer its cells. A cell is a median, so that it shows
    a lasting change. One with a NaN or an Inf is -1."""
    layers = run.sql(_LAYERS)
    count = len(layers)
    if count > ROWS:
        layers = layers[layers.has_parameters] if layers.has_parameters.any() else layers
        layers = layers[:: -(-len(layers) // ROWS)]
    names, found = list(layers.node), dict[str, Any]()
    if not names:
        return dict(layers=[], layer_count=0, maps={})
    width = series.width_of(run.sql("SELECT DISTINCT step FROM steps").step, COLUMNS)
    for cells in _CELLS.values():
        query = f"""
            SELECT map, node, min(min(step)) OVER (PARTITION BY map, cells.step // {width}) AS first,
                if(bool_or(is_bad), -1, coalesce(
                    median(y) FILTER (isfinite(y) AND hash(step) % {width // _STEPS_PER_MEDIAN + 1} = 0),
                    avg(y) FILTER (isfinite(y))
                ))::DOUBLE AS y
            FROM ({cells}) AS cells GROUP BY map, node, cells.step // {width}
        """
        rows = run.sql(query, dict(layers=names) | (dict(masks=masks) if "$masks" in query else {}))
        found |= {str(name): _grid(own, names, width) for name, own in rows.groupby("map")}
    return dict(layers=names, layer_count=count, maps=found)


def _grid(rows: pd.DataFrame, layers: list[str], width: int) -> dict[str, Any]:
    grid = rows.pivot(index="node", columns="first", values="y")
    cells = {str(node): series.rounded(row, 3) for node, row in grid.iterrows()}
    return dict(step=grid.columns.tolist(), width=width, rows=[cells.get(layer) for layer in layers])
