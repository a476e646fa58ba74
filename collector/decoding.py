"""Checks each message and turns a batch into an Arrow table. Nothing received is trusted."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracer.protocol import messages
from tracer.protocol.tables import PHASES, TABLES, Table

MAX_BATCH_ROWS = 200_000
MAX_BATCH_NAME_CHARACTERS = 64 << 20
"""Of the `node` column once it is spelled out."""

SCHEMAS = {name: table.arrow_schema(pa) for name, table in TABLES.items()}


class Refusal(Exception):
    """A message that we will not take, and why."""


def decode_header(frame: memoryview) -> dict[str, Any]:
    if len(frame) > messages.MAX_HEADER_BYTES:
        raise Refusal(f"a header of {len(frame)} bytes is over the limit of {messages.MAX_HEADER_BYTES}")
    header = _json(frame, dict)
    if header.get("version") != messages.PROTOCOL_VERSION:
        raise Refusal(
            f"it is of protocol version {str(header.get('version'))[:20]}, and this collector speaks "
            f"{messages.PROTOCOL_VERSION}: install the same nodetrace on both sides"
        )
    kind = header.get("type")
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise Refusal("its type is unknown")
    for name, is_valid in _FIELDS[kind].items():
        if not is_valid(header.get(name)):
            raise Refusal(f"its `{name}` is missing or malformed")
    return dict(header)


def decode_batch(table: str, rank: int, frames: Sequence[memoryview]) -> pa.Table:
    if len(frames) != 2:
        raise Refusal(f"a batch has 3 frames, not {len(frames) + 1}")
    meta, data = _json(frames[0], list), frames[1]
    if len(meta) > MAX_BATCH_ROWS:
        raise Refusal(f"a batch has at most {MAX_BATCH_ROWS} rows")
    try:
        columns = _unpack(TABLES[table], meta, data) if TABLES[table].packed else _from_rows(table, meta, data)
        columns["rank"] = pa.array(np.full(len(next(iter(columns.values()))), rank, np.int32))
        return pa.table([columns[name] for name in SCHEMAS[table].names], schema=SCHEMAS[table])
    except (pa.ArrowException, ValueError, TypeError, IndexError, OverflowError) as error:
        raise Refusal(f"its rows do not fit the table `{table}`: {str(error)[:200]}") from None


def _unpack(table: Table, names: list[Any], data: memoryview) -> dict[str, pa.Array]:
    records = np.frombuffer(data, [(field, "<" + code) for field, code in table.record_fields()])
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name is no string")
    columns = {field: pa.array(np.ascontiguousarray(records[field])) for field, _ in table.record_fields()}
    columns["phase"] = pa.array(PHASES).take(columns["phase"])
    if np.array([len(name) for name in names], np.int64)[records["node"]].sum() > MAX_BATCH_NAME_CHARACTERS:
        raise ValueError("its names are too long")
    columns["node"] = pa.array(names, pa.string()).take(columns["node"])
    return columns


def _from_rows(table: str, rows: list[Any], data: memoryview) -> dict[str, pa.Array]:
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError("a row is no object")
    schema = SCHEMAS[table]
    columns = {field.name: pa.array([row.get(field.name) for row in rows], field.type) for field in schema}
    if "data" in columns:
        sizes = columns["size_bytes"].to_pylist()
        if not all(size is not None and size >= 0 for size in sizes) or sum(sizes) != len(data):
            raise ValueError("the sizes of its chunks do not add up to its data")
        offsets = np.cumsum([0, *sizes], dtype=np.int32)
        columns["data"] = pa.Array.from_buffers(
            pa.binary(), len(rows), [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        )
    return columns


def _json(frame: memoryview, kind: type) -> Any:
    try:
        value = json.loads(bytes(frame))
    except (ValueError, RecursionError):
        raise Refusal("it is not JSON where the protocol has JSON") from None
    if not isinstance(value, kind):
        raise Refusal(f"it has no JSON {kind.__name__} where the protocol has one")
    return value


def _count(limit: int) -> Any:
    return lambda value: type(value) is int and 0 <= value < limit


def _spelled(pattern: re.Pattern[str]) -> Any:
    return lambda value: isinstance(value, str) and pattern.fullmatch(value)


def _is_marks(value: Any) -> bool:
    return isinstance(value, dict) and all(table in TABLES and _count(1 << 62)(seq) for table, seq in value.items())


_STREAM = dict(run=_spelled(messages.RUN_ID), stream=_spelled(messages.STREAM_ID), rank=_count(1 << 31))
_FIELDS: dict[str, dict[str, Any]] = {
    "info": {},
    "ping": dict(_STREAM, seal=_is_marks),
    "batch": dict(_STREAM, table=lambda value: isinstance(value, str) and value in TABLES, seq=_count(1 << 62)),
}
