"""What a run was, and whether it is still going."""

import time
from dataclasses import dataclass

from analysis.source import Source
from tracer.protocol.tables import FORMAT_VERSION

SILENT_FOR_S = 15
"""Each live rank sends a row of `system` every second, so a run that is silent for this long has crashed."""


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
        state = "live" if time.time() - source.retrying(lambda: _last_written(source)) < SILENT_FOR_S else "crashed"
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
        kernel=first["kernel"],
        format_version=first["format_version"],
    )


def _last_written(source: Source) -> float:
    newest = {(table, file.writer): file for table in ("runs", "system") for file in source.files(table)}
    return max(file.path.stat().st_mtime for file in newest.values())
