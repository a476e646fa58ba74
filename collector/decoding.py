"""Checks each message and turns a batch into an Arrow table. Nothing received is trusted."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from collector.refusals import Refusal
from tracer.protocol import messages, ranks
from tracer.protocol.tables import FORMAT_VERSION, PHASES, TABLES, Table

MAX_BATCH_ROWS = 200_000
MAX_BATCH_NAME_CHARACTERS = 64 << 20
"""Of the `node` column once it is spelled out."""

SCHEMAS = {name: table.arrow_schema(pa) for name, table in TABLES.items()}
_PLACE = TABLES["places"].columns


def decode_header(frame: memoryview) -> dict[str, Any]:
    if len(frame) > messages.MAX_HEADER_BYTES:
        raise Refusal(f"a header of {len(frame)} bytes is over the limit of {messages.MAX_HEADER_BYTES}", "oversized")
    header = _json(frame, dict)
    if not _count(1 << 31)(version := header.get("version")):
        raise Refusal("its `version` is missing or malformed")
    if version != messages.PROTOCOL_VERSION:
        raise Refusal(
            f"it is of protocol version {version}, and this collector speaks "
            f"{messages.PROTOCOL_VERSION}: install the same nodetrace on both sides",
            "wrong version",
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
    if (size_bytes := max(map(len, frames))) > messages.MAX_FRAME_BYTES:
        raise Refusal(f"a frame of {size_bytes} bytes is over the limit of {messages.MAX_FRAME_BYTES}", "oversized")
    meta, data = _json(frames[0], list), frames[1]
    if len(meta) > MAX_BATCH_ROWS:
        raise Refusal(f"a batch has at most {MAX_BATCH_ROWS} rows", "oversized")
    try:
        columns = _unpack(TABLES[table], meta, data) if TABLES[table].packed else _from_rows(table, meta, data)
        columns["rank"] = pa.array(np.full(len(next(iter(columns.values()))), rank, np.int32))
        return pa.table([columns[name] for name in SCHEMAS[table].names], schema=SCHEMAS[table])
    except (pa.ArrowException, ValueError, TypeError, IndexError, OverflowError) as error:
        raise Refusal(f"its rows do not fit the table `{table}`: {str(error)[:200]}") from None


def _unpack(table: Table, names: list[Any], data: memoryview) -> dict[str, pa.Array]:
    records = np.frombuffer(data, table.record_dtype())
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name is no string")
    columns = {field: pa.array(np.ascontiguousarray(records[field])) for field, _ in table.record_fields()}
    if "phase" in columns:
        columns["phase"] = pa.array(PHASES).take(columns["phase"])
    if np.array([len(name) for name in names], np.int64)[records["node"]].sum() > MAX_BATCH_NAME_CHARACTERS:
        raise ValueError("its names are too long")
    columns["node"] = pa.array(names, pa.string()).take(columns["node"])
    return columns


def _from_rows(table: str, rows: list[Any], data: memoryview) -> dict[str, pa.Array]:
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError("a row is no object")
    if table == "runs" and not all(map(_is_run_row, rows)):
        raise ValueError("a row lacks its state, its time or a format version that we know")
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
    elif data:
        raise ValueError("this table has no data")
    return columns


def _is_run_row(row: dict[str, Any]) -> bool:
    """Listing a store reads these rows of every run, so one bad row would spoil it for all."""
    versions = row.get("versions") or []
    return (
        row.get("state") in ("live", "finished", "crashed")
        and _count(1 << 62)(row.get("time_ns"))
        and _count(FORMAT_VERSION + 1)(row.get("format_version"))
        and all(isinstance(version, str) and "==" in version for version in versions)
    )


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


def _optional(is_valid: Any) -> Any:
    return lambda value: value is None or is_valid(value)


def _object(**fields: Any) -> Any:
    return lambda value: (
        isinstance(value, dict)
        and value.keys() == fields.keys()
        and all(is_valid(value[name]) for name, is_valid in fields.items())
    )


def _is_switch(value: Any) -> bool:
    return isinstance(value, bool)


def _is_short_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= 1000


def _is_join(value: Any) -> bool:
    fields = dict(key=_spelled(messages.JOIN_KEY), named=_is_switch, ranked=_is_switch)
    return bool(_object(**fields)(value) or _object(**fields, process=_spelled(ranks.PROCESS))(value))


def _is_taken(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(_count(1 << 63), value))


def _is_place(value: Any) -> bool:
    """One comes with each ping, so this is quicker than making a table of it."""
    kinds = {"string": str, "bool": bool, "int32": int, "int64": int, "list<int64>": list}
    return (
        isinstance(value, dict)
        and all(_count(1 << 63)(value.get(name)) for name in ("time_ns", "since_ns", "step"))
        and all(value.get(name) is None or type(value[name]) is kinds[kind] for name, kind in _PLACE.items())
        and all(type(size) is int for name in ("batch_shape", "usual_batch_shape") for size in value.get(name) or ())
    )


def plain_place(place: dict[str, Any]) -> dict[str, Any]:
    """With each column of `places`, and nothing else."""
    return {name: place.get(name) for name in _PLACE}


_STREAM = dict(run=_spelled(messages.RUN_ID), stream=_spelled(messages.STREAM_ID), rank=_count(1 << 31))
_FIELDS: dict[str, dict[str, Any]] = {
    "info": {},
    "ranks": {},
    "set": dict(run=_STREAM["run"], changes=messages.is_changes, steps=_count(1 << 62), reset=_is_switch),
    "join": dict(_STREAM, join=_is_join),
    "ping": dict(
        _STREAM,
        seal=_is_marks,
        echo=_optional(_object(epoch=_count(1 << 62), sent=_is_marks)),
        name=_optional(_is_short_text),
        doubt=_optional(_is_short_text),
        seat=_optional(_spelled(messages.JOIN_KEY)),
        blocked=_optional(_is_switch),
        taken=_optional(_is_taken),
        place=_optional(_is_place),
    ),
    "place": dict(_STREAM, place=_is_place, wants_all=_is_switch),
    "batch": dict(_STREAM, table=lambda value: isinstance(value, str) and value in TABLES, seq=_count(1 << 62)),
}
