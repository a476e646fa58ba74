"""How each rank of a run has ended, from its rows of `runs` and from what it left on its own disk."""

import json
from pathlib import Path
from typing import Any

from tracer.protocol import paths
from tracer.protocol.places import OUTCOMES

Row = dict[str, Any]


def outcome_of(row: Row) -> str:
    """Of a rank's latest row. A release that stored no outcome gave the reason."""
    if row.get("outcome") in OUTCOMES:
        return str(row["outcome"])
    if row["state"] == "crashed":
        return "killed" if row["reason"] == "killed" else "failed"
    return (
        "live"
        if row["state"] == "live"
        else "stopped"
        if row["reason"] in ("interrupted", "terminated")
        else "completed"
    )


def left_in_spool(start: Row) -> Row | None:
    """The label of a spool in which the rank, or its watcher, has left its last rows, if we can reach that."""
    if not start["spool"] or "\0" in start["spool"] or not (own := Path(start["spool"])).name:
        return None
    for directory in (own.with_name(paths.watcher_stream(own.name)), own):
        label_file = directory / "stream.json"
        try:
            label = json.loads(label_file.read_bytes()) if label_file.is_file() else {}
            if label["ending"]["outcome"] in OUTCOMES and type(label["ending"]["time_ns"]) is int:
                return dict(label)
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return None


def of_run(endings: list[Row]) -> Row:
    """The ending that stands for the run. When one rank fails, the others fail or are stopped because of it."""
    order = dict(live=0, failed=1, killed=1, stopped=2, completed=3)
    return min(endings, key=lambda ending: (order[ending["outcome"]], ending["time_ns"]))
