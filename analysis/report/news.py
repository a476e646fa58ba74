"""What has happened in a run since an open page last asked. Its cost does not grow with the length of the run."""

import functools
import json
import math
import time
from pathlib import Path
from typing import Any

import pyarrow.dataset as ds

from analysis.info import last_written, read_info
from analysis.overview import Overview
from analysis.report import pages
from analysis.source import Source, read_files
from tracer.protocol import paths

_COLUMNS = {
    "steps": ["step", "rank", "loss", "duration_ns", "wait_ns", "train_step", "kind", "trains"],
    "system": ["step", "rank", "rss_bytes"],
    "scalars": ["step", "rank", "name", "value"],
    "values": ["step", "rank", "phase", "output", "rms", "min", "max", "numel", "zero_count", "nan_count", "inf_count"],
    "timings": ["step", "rank", "phase", "self_ns", "total_ns"],
}
_OF_A_NODE = ("values", "timings")
_MOST_NEW_FILES, _MOST_ROWS = 30, 50_000
_SETTLED_NS = 10**9
"""A directory that has changed more recently than this may change again without a new time."""

Marks = dict[str, dict[str, int]]
"""For each table and writer, the last commit that a page has had."""


class ListedSource(Source):
    """Remembers each directory's list of files until the directory changes. A long run has thousands of them."""

    def files(self, table: str) -> list[paths.StoreFile]:
        places = paths.live_dir(self.dir, table, self.id), paths.sealed_dir(self.dir, table, self.id)
        live = paths.files_in(places[0], sealed=False)
        sealed, covered = _sealed_files(places[1], _version(places[1]))
        return sealed + [file for file in live if file.first > covered.get(file.writer, 0)]


def _version(directory: Path) -> int:
    try:
        changed_ns = directory.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
    return changed_ns if time.time_ns() - changed_ns > _SETTLED_NS else time.time_ns()


@functools.lru_cache(maxsize=256)
def _sealed_files(directory: Path, version: int) -> tuple[list[paths.StoreFile], dict[int, int]]:
    files = paths.files_in(directory, sealed=True)
    return files, {file.writer: file.last for file in files}


def marks_of(source: Source, tables: tuple[str, ...] = (*_COLUMNS, "nodes", "alarms", "notes", "places")) -> Marks:
    return {table: {str(file.writer): file.last for file in source.files(table)[-2000:]} for table in tables}


def news(source: ListedSource, asked: dict[str, str]) -> dict[str, Any]:
    """`asked` has the `marks` of the last answer, the `step` from which the page wants rows, and its `node`."""
    known, first_step = _parse(asked)
    marks, info, overview = marks_of(source), read_info(source), Overview(source)
    answer: dict[str, Any] = dict(marks=marks, state=info.state, outcome=info.outcome, rows={}, is_far_behind=False)
    answer["age_s"] = max(time.time() - last_written(source), 0)
    answer["sections"] = dict(where=pages.where_section(overview, info))
    answer["is_stalled"] = info.outcome == "live" and any(place["is_stalled"] for place in overview.where.places)
    if known.get("alarms") != marks["alarms"]:
        answer["alarms"], answer["sections"]["alarm-list"] = pages.alarm_section(source, overview, info)
    for table, columns in _COLUMNS.items():
        if table in known and known[table] != marks[table] and (asked.get("node") or table not in _OF_A_NODE):
            where = ds.field("step") >= first_step
            where &= ds.field("node") == asked["node"] if table in _OF_A_NODE else ds.scalar(True)
            rows = source.retrying(functools.partial(_new_rows, source, table, known[table], where, columns))
            answer["rows"][table] = rows or []
            answer["is_far_behind"] |= rows is None
    return answer


def _parse(asked: dict[str, str]) -> tuple[Marks, int]:
    try:
        marks = json.loads(asked.get("marks", "{}"))
        known = {table: {writer: int(last) for writer, last in own.items()} for table, own in marks.items()}
        return known, min(max(int(asked.get("step", 0)), 0), 1 << 62)
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise ValueError("`marks` and `step` must be those of an earlier answer") from None


def _new_rows(
    source: Source, table: str, known: dict[str, int], where: Any, columns: list[str]
) -> list[dict[str, Any]] | None:
    """None if there are too many. A file that was sealed meanwhile repeats some rows, which the page leaves out."""
    files = [file.path for file in source.files(table)[-2000:] if file.last > known.get(str(file.writer), 0)]
    if len(files) > _MOST_NEW_FILES * max(len(known), 1):
        return None
    rows = read_files(files, table, where, columns)
    if len(rows) > _MOST_ROWS:
        return None
    return [{name: _plain(value) for name, value in row.items()} for row in rows.to_pylist()]


def _plain(value: object) -> object:
    """JSON has no NaN."""
    return "NaN" if isinstance(value, float) and not math.isfinite(value) else value
