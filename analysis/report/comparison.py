"""Several runs on one page: their curves together, how they were set up, and where each parts from the first."""

import shlex
from typing import Any

from analysis.comparison import diff
from analysis.report import series
from analysis.run import Run
from analysis.training import LOSSES, NUMBERED_STEPS

MOST_RUNS = 8
_MOST_SCALARS = 8
_POINTS = 500


def charts(runs: list[Run]) -> list[dict[str, Any]]:
    """By update, since validation shifts the steps. A chart has a line for each run that has its numbers."""
    found: dict[str, dict[str, Any]] = {}
    for number, run in enumerate(runs):
        for title, unit, line in _lines(run):
            found.setdefault(title, dict(title=title, unit=unit, lines=[]))["lines"].append(dict(line, run=number))
    own = [chart for title, chart in found.items() if title.startswith(("Loss", "Step time"))]
    scalars = sorted((chart for chart in found.values() if chart not in own), key=lambda chart: -len(chart["lines"]))
    return own + scalars[:_MOST_SCALARS]


def _lines(run: Run) -> list[tuple[str, str, series.Series]]:
    points = {
        "Loss": f'SELECT series AS name, "update" AS step, loss AS y FROM {LOSSES}',
        "Step time": f"""
            SELECT '' AS name, "update" AS step, duration_ns / 1e9 AS y FROM {NUMBERED_STEPS} WHERE kind = 'training'
        """,
        "": f"""
            SELECT name, "update" AS step, value AS y FROM scalars JOIN {NUMBERED_STEPS} USING (step, rank)
            WHERE name IN (SELECT DISTINCT name FROM scalars WHERE NOT starts_with(name, 'bytes/') ORDER BY 1 LIMIT 50)
        """,
    }
    return [
        (" of ".join(filter(None, [title, line["name"]])), "s" * (title == "Step time"), line)
        for title, rows in points.items()
        for line in series.thinned(run, rows, _POINTS)
    ]


def setup(runs: list[Run]) -> dict[str, list[str]]:
    """What is not the same in all runs."""
    facts = []
    for run in runs:
        info, steps = run.info, run.sql("SELECT count(DISTINCT train_step) AS n FROM steps").n[0]
        own = {"command": shlex.join(info.command), "git commit": info.git_commit, "host": info.host, **info.versions}
        facts.append(
            own | {"kernel": info.kernel, "ranks": len(info.ranks), "outcome": info.outcome, "training steps": steps}
        )
    rows = {name: [str(own.get(name) or "none") for own in facts] for own in facts for name in own}
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def differences(runs: list[Run]) -> list[str]:
    """The diff of each later run against the first. A port, whose nodes have other names, is paired by values."""
    texts = []
    for other in runs[1:]:
        try:
            found = diff(runs[0], other)
            if found.only_a and found.only_b and not found.shared:
                found = diff(runs[0], other, "auto", match="values")
            elif found.changed.what.str.startswith("dtype").any():
                found = diff(runs[0], other, "auto")
            texts.append(repr(found))
        except ValueError as error:
            texts.append(f"These runs cannot be compared node by node: {error}")
    return texts
