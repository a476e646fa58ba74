"""What a run was, and whether it is still going."""

import contextlib
import functools
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from analysis import outcomes
from analysis.errors import DamagedFile
from analysis.source import Source
from tracer.protocol import control, paths
from tracer.protocol.tables import FORMAT_VERSION, LOST_ROWS, TABLES, UNSTORED_ROWS

SILENT_FOR_S = 15
"""Each live rank sends a row of `system` every second, so a run that is silent for this long has crashed,
unless we can see its process."""
_MOST_RUNS_BETWEEN_ATTEMPTS = 100


@dataclass(frozen=True)
class RunInfo:
    name: str | None
    state: str
    """live, finished or crashed."""
    reason: str | None
    start_ns: int
    ranks: list[int]
    command: list[str]
    cwd: str | None
    host: str | None
    versions: dict[str, str]
    git_commit: str | None
    kernel: str | None
    format_version: int
    outcome: str = "live"
    """live, completed, stopped (by a signal or Ctrl-C), failed (an exception or an exit status) or killed."""
    previous_attempt: str | None = None
    """The id of the run that torchrun restarted as this one."""


def read_info(source: Source) -> RunInfo:
    rows = _rows_of_runs(source)
    starts = [row for row in rows if row["state"] == "live"] or rows
    first = min(starts, key=lambda row: row["rank"])
    if first["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"run {source.id} has format version {first['format_version']}, and this nodetrace reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )
    latest = {row["rank"]: row for row in rows}
    for note in _notes_on_missing_rows(source):
        _apply_note(note, latest)
    states = {row["state"] for row in latest.values()}
    endings = _endings(source, rows)
    ending = outcomes.of_run(list(endings.values()))
    if "live" in states:
        state = "live" if _is_heard(source) or ending["outcome"] == "live" else "crashed"
    else:
        state = "crashed" if "crashed" in states else "finished"
    return RunInfo(
        name=first["name"],
        state=state,
        reason=next(filter(None, (row["reason"] for row in (latest[ending["rank"]], *latest.values()))), None),
        start_ns=rows[0]["time_ns"],
        ranks=sorted(latest),
        command=first["command"] or [],
        cwd=first["cwd"],
        host=first["host"],
        versions=dict(version.split("==", 1) for version in first["versions"] or []),
        git_commit=first["git_commit"],
        kernel=[row["kernel"] for row in starts if row["rank"] == first["rank"]][-1],
        format_version=first["format_version"],
        outcome=ending["outcome"],
        previous_attempt=_previous_attempt(source, frozenset(row["agent"] for row in starts if row["agent"])),
    )


def read_endings(source: Source) -> dict[int, dict[str, Any]]:
    """For each rank: its `outcome`, when it began (`start_ns`) and ended (`time_ns`), and any `place` in a spool."""
    return _endings(source, _rows_of_runs(source))


def _rows_of_runs(source: Source) -> list[dict[str, Any]]:
    rows = sorted(source.rows("runs"), key=lambda row: row["time_ns"])
    # A collector that refused the run's first row has left a file without one.
    return rows or [dict.fromkeys(TABLES["runs"].columns) | dict(rank=0, state="live", time_ns=0, format_version=1)]


def _endings(source: Source, rows: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    starts = {row["rank"]: row for row in rows if row["state"] == "live"}
    latest: dict[int, dict[str, Any]] = {}
    for row in rows:  # a private collector and a watcher both report a kill, and the earlier time is the better one
        if not (row["reason"] == "killed" == latest.get(row["rank"], {}).get("reason")):
            latest[row["rank"]] = row
    is_open = any(row["state"] == "live" for row in latest.values())
    places = control.live_places(source.dir, source.id) if is_open else {}
    is_heard = is_open and _is_heard(source)
    # If the collector has been away, no rank has been heard. A rank has fallen silent only if others are heard.
    newest_ns = max((place["heard_ns"] for place in places.values()), default=0)
    found = {}
    for rank, row in latest.items():
        ending = dict(rank=rank, outcome=outcomes.outcome_of(row), reason=row["reason"], time_ns=row["time_ns"])
        if row["state"] == "live":
            heard_ns = places.get(rank, {}).get("heard_ns", newest_ns)
            if label := outcomes.left_in_spool(row):
                ending |= dict(
                    outcome=label["ending"]["outcome"], time_ns=label["ending"]["time_ns"], place=label.get("place")
                )
            elif not ((is_heard and newest_ns - heard_ns < SILENT_FOR_S * 1e9) or _is_running_here(row)):
                ending |= dict(outcome="killed", time_ns=heard_ns or row["time_ns"])
        found[rank] = ending | dict(start_ns=starts[rank]["time_ns"] if rank in starts else 0)
    return found


def _is_heard(source: Source) -> bool:
    return time.time() - last_written(source) < SILENT_FOR_S


def _previous_attempt(source: Source, agents: frozenset[str]) -> str | None:
    """The latest earlier run of one of the same agents of torchrun."""
    earlier = [run for run in paths.run_ids(source.dir) if run < source.id] if agents else []
    return next((run for run in earlier[::-1][:_MOST_RUNS_BETWEEN_ATTEMPTS] if agents & _agents(source.dir, run)), None)


@functools.lru_cache(maxsize=4096)
def _agents(store: Path, run: str) -> frozenset[str]:
    try:
        return frozenset(filter(None, Source(store, run).read("runs", columns=["agent"])["agent"].to_pylist()))
    except (OSError, ValueError):  # it is damaged
        return frozenset()


def _notes_on_missing_rows(source: Source) -> list[dict[str, Any]]:
    with contextlib.suppress(DamagedFile):  # the rest of the run still opens
        return [note for note in source.rows("notes") if note["topic"] in (UNSTORED_ROWS, LOST_ROWS)]
    return []


def _apply_note(note: dict[str, Any], latest: dict[int, dict[str, Any]]) -> None:
    """Makes the note its rank's `reason`. One on unstored rows counts only until the rank's last row is delivered."""
    if not (row := latest.get(note["rank"])):
        return
    if note["topic"] == LOST_ROWS:
        latest[note["rank"]] = dict(row, reason="; ".join(filter(None, [row["reason"], note["message"]])))
    elif row["state"] == "live" and row["time_ns"] <= note["time_ns"]:
        latest[note["rank"]] = dict(row, state="crashed", reason=note["message"])


def last_written(source: Source) -> float:
    """When the store last heard of the run, as Unix time."""

    def read() -> float:
        newest = {(table, file.writer): file for table in ("runs", "system") for file in source.files(table)}
        places = (paths.control_dir(source.dir) / source.id).glob("places-w*.json")  # they come while the GIL is held
        return max(path.stat().st_mtime for path in (*(file.path for file in newest.values()), *places))

    return source.retrying(read)


def is_unaccounted_for(source: Source) -> bool:
    """Whether a rank on another host has not said that it ended. It may only be out of reach."""
    latest = {row["rank"]: row for row in sorted(source.rows("runs"), key=lambda row: row["time_ns"])}
    return any(row["state"] == "live" and row["host"] != socket.gethostname() for row in latest.values())


def _is_running_here(start: dict[str, Any]) -> bool:
    if start["host"] != socket.gethostname() or not start["pid"]:
        return False
    try:
        process = psutil.Process(start["pid"])
        is_the_same = process.create_time() <= start["time_ns"] / 1e9 + 2  # a later process may have its number
        return bool(is_the_same and process.status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, ValueError, OverflowError):
        return False
