"""Reads one run's Parquet files, live and sealed, while a collector may be replacing them.

pandas, DuckDB and Arrow's datasets are imported only when they are used. `collector where` needs none of them, and
importing them would be most of its time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from analysis.errors import DamagedFile
from tracer.protocol import paths
from tracer.protocol.tables import TABLES

if TYPE_CHECKING:
    import pandas as pd

_T = TypeVar("_T")
_ATTEMPTS = 10


@dataclass(frozen=True)
class Source:
    dir: Path
    id: str
    on_damage: Callable[[DamagedFile], object] | None = field(default=None, compare=False)
    """If it is set, `read` hands it each damaged file, and goes on with the others."""

    def files(self, table: str) -> list[paths.StoreFile]:
        return paths.table_files(self.dir, table, self.id)

    def retrying(self, read: Callable[[], _T], *others: type[Exception]) -> _T:
        """`read` lists files and reads them. A live one vanishes when it is sealed, and then we start again.

        `others` are what `read` raises for a missing file, beside FileNotFoundError.
        """
        missing: tuple[type[Exception], ...] = (FileNotFoundError, *others)
        for _ in range(_ATTEMPTS - 1):
            try:
                return read()
            except missing:
                continue
        return read()

    def read(self, table: str, where: Any = None, columns: list[str] | None = None) -> pa.Table:
        return self._read_past_damage(table, partial(read_files, table=table, where=where, columns=columns))

    def rows(self, table: str) -> list[dict[str, Any]]:
        """All rows of a small table, such as `runs`."""
        return self._read_past_damage(table, partial(_rows_in, table=table))

    def _read_past_damage(self, table: str, read_all: Callable[[list[Path]], _T]) -> _T:
        def read() -> _T:
            files = [file.path for file in self.files(table)]
            try:
                return read_all(files)
            except FileNotFoundError:
                raise
            except (OSError, pa.ArrowException):
                if not (damaged := _find_damaged(files, table)):
                    raise
            for error in damaged.values():
                if not self.on_damage:
                    raise error
                self.on_damage(error)
            return read_all([file for file in files if file not in damaged])

        return self.retrying(read)

    def sql(
        self, query: str, parameters: Any = None, beside: "Source | None" = None, **frames: "pd.DataFrame"
    ) -> "pd.DataFrame":
        """The query may also read `frames`, and the tables of the run `beside` this one as `TABLE_b`."""
        from analysis import sql

        return sql.query(self, query, parameters, beside, frames)


def dataset(files: list[Path], table: str) -> Any:
    import pyarrow.dataset as ds

    return ds.dataset(list(map(str, files)), TABLES[table].arrow_schema(pa), format="parquet")


def read_files(files: list[Path], table: str, where: Any = None, columns: list[str] | None = None) -> pa.Table:
    return dataset(files, table).to_table(columns, filter=where)


def _rows_in(files: list[Path], table: str) -> list[dict[str, Any]]:
    """A column that an earlier release did not store is None."""
    empty, rows = dict.fromkeys(TABLES[table].columns), []
    for file in files:
        with pq.ParquetFile(file) as opened:
            rows += [empty | row for row in opened.read(use_threads=False).to_pylist()]
    return rows


def _find_damaged(files: list[Path], table: str) -> dict[Path, DamagedFile]:
    """Arrow stops at the first, and does not always name it."""
    damaged = {}
    for file in files:
        try:
            read_files([file], table)
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, OSError) and error.errno:  # the file is gone, or is not ours to read
                raise
            damaged[file] = DamagedFile(f"{file} is damaged. Move it away to read the run without its rows.")
    return damaged
