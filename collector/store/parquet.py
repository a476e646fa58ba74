"""How one Parquet file gets to disk, whole or not at all, with the marks of the streams in it."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tracer.protocol import files
from tracer.protocol.paths import MARKS_KEY

_ROW_GROUP_ROWS = 1 << 17

StreamMarks = dict[str, int]
"""For each stream, its last batch in this file or in an earlier one of the same writer."""


def write(path: Path, draft: Path, parts: Sequence[pa.Table], marks: StreamMarks, compact: bool) -> None:
    """`draft` is a path on the same file system that no reader looks at."""
    schema = parts[0].schema.with_metadata({MARKS_KEY: json.dumps(marks)})
    has_blobs = "data" in schema.names
    try:
        # Opened twice, since before pyarrow 25 a file that is open for writing does not give its descriptor.
        with pa.OSFile(str(draft), "wb") as file, draft.open("rb", buffering=0) as same_file:
            with pq.ParquetWriter(file, schema, **_options(schema, compact and not has_blobs)) as writer:
                # A row group for each batch of tensors, so that reading one tensor reads little else.
                for part in parts if has_blobs else [pa.concat_tables(parts)]:
                    writer.write_table(part, row_group_size=_ROW_GROUP_ROWS)
                    if has_blobs and sys.platform == "linux":  # sets the disk to work while the next part is encoded
                        os.posix_fadvise(same_file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.fsync(same_file.fileno())
        _make_directory(path.parent)
        draft.rename(path)
        files.sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> pa.Table:
    with _reading(path), pq.ParquetFile(path) as file:
        return file.read(use_threads=False).replace_schema_metadata()


def read_marks(path: Path) -> StreamMarks:
    with _reading(path):
        return dict(json.loads(pq.read_metadata(path).metadata[MARKS_KEY]))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A damaged file stops its own run, as a disk's error would, and not the collector."""
    try:
        yield
    except (pa.ArrowException, ValueError, KeyError, TypeError):
        raise OSError(f"{path} is damaged; move it away") from None


def _options(schema: pa.Schema, compact: bool) -> dict[str, object]:
    strings = [field.name for field in schema if field.type == pa.string()]
    # None for floats: statistics leave NaN out, and readers that trust them then fail to find it.
    options: dict[str, object] = dict(write_statistics=["step", "rank"], use_dictionary=strings, compression="none")
    if compact:
        encodings = {
            pa.float64(): "BYTE_STREAM_SPLIT",
            pa.int64(): "DELTA_BINARY_PACKED",
            pa.int32(): "DELTA_BINARY_PACKED",
        }
        options["column_encoding"] = {field.name: encodings[field.type] for field in schema if field.type in encodings}
        options["compression"] = "zstd"
    return options


def _make_directory(directory: Path) -> None:
    if not directory.is_dir():
        _make_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        files.sync(directory.parent)
