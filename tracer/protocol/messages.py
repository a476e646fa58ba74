"""What a sender and a collector say to each other. docs/format.md specifies it."""

import json
import re
from typing import Any

PROTOCOL_VERSION = 1
MAX_HEADER_BYTES = 1 << 16
MAX_FRAME_BYTES = 16 << 20
CHUNK_BYTES = 4 << 20
"""The most that one row of `tensors` holds, and the size at which a sender closes a batch."""

RUN_ID = re.compile(r"r-[0-9a-z][0-9a-z-]{0,62}")
STREAM_ID = re.compile(r"[0-9a-f]{16}")

Marks = dict[str, int]
"""For each table, the number of one stream's last batch to have reached some stage."""


def encode(content: Any) -> bytes:
    # "replace", because a file name that is not UTF-8 would make Parquet refuse the whole batch.
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def header(kind: str, **fields: Any) -> bytes:
    return encode({"version": PROTOCOL_VERSION, "type": kind, **fields})


def covers(marks: Marks, wanted: Marks) -> bool:
    return all(marks.get(table, 0) >= seq for table, seq in wanted.items())
