"""The list of a store's runs. A run is read again only when its files have changed."""

import functools
from pathlib import Path
from typing import Any

from analysis import catalog
from analysis.info import read_info
from analysis.report.news import ListedSource


def runs(store: Path) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """A row for each run, newest first, and the cause for each run that cannot be read."""
    rows, unreadable = [], {}
    for found in reversed(catalog.sources(store)):
        source = ListedSource(found.dir, found.id)
        try:
            row = _row(source, _version(source))
            if row["state"] != "finished":  # silence changes these, and no file shows it
                info = read_info(source)
                row = row | dict(state=info.state, outcome=info.outcome)
            rows.append(row)
        except (OSError, ValueError) as error:
            unreadable[source.id] = str(error)
    return rows, unreadable


def _version(source: ListedSource) -> int:
    """Changes when a file is added, and when one is damaged where it lies."""

    def of_the_files() -> int:
        files = [file.path for table in ("runs", "steps", "alarms", "notes") for file in source.files(table)]
        return hash(tuple((path, path.stat().st_mtime_ns) for path in files))

    return source.retrying(of_the_files)


@functools.lru_cache(maxsize=10_000)
def _row(source: ListedSource, version: int) -> dict[str, Any]:
    alarms = source.read("alarms", columns=["kind", "phase", "node", "file", "line"]).to_pylist()
    return catalog.describe(source) | dict(alarms=len({tuple(row.values()) for row in alarms}))
