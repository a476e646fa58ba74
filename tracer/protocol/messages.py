"""What a sender and a collector say to each other. docs/reference/format.md specifies it."""

import json
import re
from typing import Any, TypedDict

PROTOCOL_VERSION = 1
MAX_HEADER_BYTES = 1 << 16
MAX_FRAME_BYTES = 16 << 20
CHUNK_BYTES = 4 << 20
"""The most that one row of `tensors` holds, and the size at which a sender closes a batch."""

RUN_ID = re.compile(r"r-[0-9a-z][0-9a-z-]{0,62}")
STREAM_ID = re.compile(r"[0-9a-f]{16}")
JOIN_KEY = re.compile(r"[0-9a-f]{32}")

Marks = dict[str, int]
"""For each table, the number of one stream's last batch to have reached some stage."""


class Order(TypedDict):
    """What `collector set` asks of each rank of a run."""

    number: int
    changes: dict[str, Any]
    steps: int
    """For how many steps; 0 is for good."""
    reset: bool
    """Whether earlier orders end first."""


def is_order(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and all(type(value.get(name)) is int and 0 <= value[name] < 1 << 62 for name in ("number", "steps"))
        and isinstance(value.get("reset"), bool)
        and is_changes(value.get("changes"))
    )


def is_changes(value: Any) -> bool:
    """Numbers, switches and lists of globs. Which settings they may be is for the job to say."""
    return isinstance(value, dict) and all(
        isinstance(item, int | float) or (isinstance(item, list) and all(isinstance(glob, str) for glob in item))
        for item in value.values()
    )


def encode(content: Any) -> bytes:
    # "replace", because a file name that is not UTF-8 would make Parquet refuse the whole batch.
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def header(kind: str, **fields: Any) -> bytes:
    return encode({"version": PROTOCOL_VERSION, "type": kind, **fields})


def covers(marks: Marks, wanted: Marks) -> bool:
    return all(marks.get(table, 0) >= seq for table, seq in wanted.items())
