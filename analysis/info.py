"""What a run was, and whether it is still going."""

import socket
import time
from dataclasses import dataclass
from typing import Any

import psutil

from analysis.source import Source
from tracer.protocol.tables import FORMAT_VERSION, TABLES

SILENT_FOR_S = 15
"""Each live rank sends a row of `system` every second, so a run that is silent for this long has crashed,
unless we can see its process."""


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


def read_info(source: Source) -> RunInfo:
    rows = sorted(source.read("runs").to_pylist(), key=lambda row: row["time_ns"])
    # A collector that refused the run's first row has left a file without one.
    rows = rows or [dict.fromkeys(TABLES["runs"].columns) | dict(rank=0, state="live", time_ns=0, format_version=1)]
    starts = [row for row in rows if row["state"] == "live"] or rows
    first = min(starts, key=lambda row: row["rank"])
    if first["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"run {source.id} has format version {first['format_version']}, and this nodetrace reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )
    latest = {row["rank"]: row for row in rows}
    states = {row["state"] for row in latest.values()}
    if "live" in states:
        is_heard = time.time() - last_written(source) < SILENT_FOR_S
        is_running = any(_is_running_here(row) for row in latest.values() if row["state"] == "live")
        state = "live" if is_heard or is_running else "crashed"
    else:
        state = "crashed" if "crashed" in states else "finished"
    return RunInfo(
        name=first["name"],
        state=state,
        reason=next((row["reason"] for row in latest.values() if row["reason"]), None),
        start_ns=rows[0]["time_ns"],
        ranks=sorted(latest),
        command=first["command"] or [],
        cwd=first["cwd"],
        host=first["host"],
        versions=dict(version.split("==", 1) for version in first["versions"] or []),
        git_commit=first["git_commit"],
        kernel=[row["kernel"] for row in starts if row["rank"] == first["rank"]][-1],
        format_version=first["format_version"],
    )


def last_written(source: Source) -> float:
    """When the store last heard of the run, as Unix time."""

    def read() -> float:
        newest = {(table, file.writer): file for table in ("runs", "system") for file in source.files(table)}
        return max(file.path.stat().st_mtime for file in newest.values())

    return source.retrying(read)


def is_unaccounted_for(source: Source) -> bool:
    """Whether a rank on another host has not said that it ended. It may only be out of reach."""
    latest = {row["rank"]: row for row in sorted(source.read("runs").to_pylist(), key=lambda row: row["time_ns"])}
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
