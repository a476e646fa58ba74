"""Reads each row of a table once, however late it comes.

Step numbers cannot say what has been read: tables and ranks reach the store at their own pace, and a spool may come
days later. But what one writer stores of a table only ever grows at its end, and a sealed file has the rows of the live
files that it replaces in the same order. So a count of rows for each writer says exactly what has been read.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from analysis.errors import DamagedFile, NotFound
from analysis.source import Source, dataset
from tracer.protocol.paths import StoreFile
from tracer.protocol.tables import TABLES

_FEWEST_ROWS = 1000


class Position(TypedDict):
    sealed_commit: int
    """The last commit of the last sealed file that has been read to its end."""
    rows: int
    """How many rows after that commit have been read."""


class Piece(NamedTuple):
    rows: pa.Table
    is_cut: bool
    """True if the writer may have stored more."""


class Tail:
    def __init__(self, source: Source, table: str, columns: list[str], positions: dict[str, Position]) -> None:
        """`positions` has one for each writer's number. It is kept up to date."""
        self._source = source
        self._table = table
        self._columns = columns
        self._positions = positions
        self.no_rows = TABLES[table].arrow_schema(pa).empty_table().select(columns)

    def peek(self, limit: int | Mapping[str, int]) -> dict[str, Piece]:
        """Each writer's next rows. `limit` is about how many to read in all, or exactly how many of each writer."""
        return self._source.retrying(lambda: self._peek(limit))

    def advance(self, writer: str, count: int) -> None:
        self._positions[writer]["rows"] += count

    def _peek(self, limit: int | Mapping[str, int]) -> dict[str, Piece]:
        files = defaultdict[str, list[StoreFile]](list)
        for file in self._source.files(self._table):
            files[str(file.writer)].append(file)
        writers = sorted({*files, *self._positions})
        if isinstance(limit, int):
            limit = dict.fromkeys(writers, max(limit // max(len(writers), 1), min(limit, _FEWEST_ROWS)))
        pieces = {writer: self._read(writer, files[writer], count) for writer, count in limit.items()}
        return {writer: piece for writer, piece in pieces.items() if len(piece.rows)}

    def _read(self, writer: str, files: list[StoreFile], wanted: int) -> Piece:
        position = self._positions.setdefault(writer, Position(sealed_commit=0, rows=0))
        skipped, last_commit, parts = position["rows"], position["sealed_commit"], [self.no_rows]
        has_lost_files = last_commit > max((file.last for file in files), default=0)
        for file in [file for file in files if file.last > last_commit]:
            if not wanted or (file.first > last_commit + 1 and not file.sealed):  # the listing has missed a new file
                break
            last_commit = file.last
            with _naming_damage(file.path):
                count = _count_rows(file.path, file.path.stat().st_mtime_ns)
                if skipped < count:
                    parts.append(self._read_rows(file.path, skipped, min(skipped + wanted, count)))
                    skipped, wanted = 0, wanted - len(parts[-1])
                    continue
            skipped -= count
            if file.sealed and len(parts) == 1:
                position.update({"sealed_commit": file.last, "rows": skipped})
        if has_lost_files or skipped:
            raise NotFound(f"files of run {self._source.id} were deleted from {self._source.dir} during its export")
        return Piece(pa.concat_tables(parts), is_cut=not wanted)

    def _read_rows(self, path: Path, start: int, stop: int) -> pa.Table:
        whole = dataset([path], self._table)
        (fragment,) = whole.get_fragments()
        bounds = np.cumsum([0, *(group.num_rows for group in fragment.row_groups)])
        groups = np.flatnonzero((bounds[:-1] < stop) & (bounds[1:] > start))
        rows = fragment.subset(row_group_ids=groups.tolist()).to_table(whole.schema, self._columns)
        return rows.take(np.arange(start, stop) - bounds[groups[0]])  # a slice would keep the other rows in memory


@functools.lru_cache(maxsize=16384)
def _count_rows(path: Path, written_ns: int) -> int:
    return int(pq.read_metadata(path).num_rows)


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, FileNotFoundError) or getattr(error, "errno", None):  # it is gone, or not ours to read
            raise
        raise DamagedFile(f"{path} is damaged. Move it away to export the run without its rows.") from None
