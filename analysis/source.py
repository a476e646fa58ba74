"""Reads one run's Parquet files, live and sealed, while a collector may be replacing them."""

import contextlib
import glob
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from analysis import progress
from analysis.errors import DamagedFile, NotFound
from tracer.protocol import paths
from tracer.protocol.tables import TABLES

_T = TypeVar("_T")
_ATTEMPTS = 10
_SQL_MEMORY = "600MB"
_ASKS_FOR_TABLES = re.compile(r"\b(show|describe|pragma|information_schema|(duckdb|sqlite|pg)_\w+)\b", re.IGNORECASE)
_NO_TABLE = re.compile(r"Table with name (.+?) does not exist")
_database = ContextVar[duckdb.DuckDBPyConnection | None]("database", default=None)


@contextlib.contextmanager
def one_database() -> Iterator[None]:
    """For work of many queries. Starting DuckDB takes longer than a query on a small run."""
    with _connect() as database:
        token = _database.set(database)
        try:
            yield
        finally:
            _database.reset(token)


def _connect() -> duckdb.DuckDBPyConnection:
    database = _database.get()
    return database.cursor() if database else duckdb.connect(config={"memory_limit": _SQL_MEMORY})


@dataclass(frozen=True)
class Source:
    dir: Path
    id: str
    on_damage: Callable[[DamagedFile], object] | None = field(default=None, compare=False)
    """If it is set, `read` hands it each damaged file, and goes on with the others."""

    def files(self, table: str) -> list[paths.StoreFile]:
        return paths.table_files(self.dir, table, self.id)

    def retrying(self, read: Callable[[], _T]) -> _T:
        """`read` lists files and reads them. A live one vanishes when it is sealed, and then we start again."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return read()
            except (FileNotFoundError, duckdb.IOException):
                continue
        return read()

    def read(self, table: str, where: Any = None, columns: list[str] | None = None) -> pa.Table:
        def read() -> pa.Table:
            files = [file.path for file in self.files(table)]
            try:
                return read_files(files, table, where, columns)
            except FileNotFoundError:
                raise
            except (OSError, pa.ArrowException):
                if not (damaged := _find_damaged(files, table)):
                    raise
            for error in damaged.values():
                if not self.on_damage:
                    raise error
                self.on_damage(error)
            return read_files([file for file in files if file not in damaged], table, where, columns)

        return self.retrying(read)

    def read_with_dask(self, table: str, where: Any) -> Any:
        try:
            import dask
            import dask.dataframe as dd
        except ImportError as error:
            raise ImportError(f"engine='dask' needs nodetrace's `dask` extra: {error}") from None

        def read() -> Any:
            # The live files are read now, since they will be gone by the time that a worker gets to them.
            files = self.files(table)
            live = read_files([file.path for file in files if not file.sealed], table, where)
            parts = [*_grouped([file.path for file in files if file.sealed]), live]
            with dask.config.set({"dataframe.convert-string": False}):  # it takes bytes and lists for text too
                return dd.from_map(_load_part, parts, args=[table, where], meta=_to_nullable(live.slice(0, 0)))

        return self.retrying(read)

    def sql(
        self, query: str, parameters: Any = None, beside: "Source | None" = None, **frames: pd.DataFrame
    ) -> pd.DataFrame:
        """The query may also read `frames`, and the tables of the run `beside` this one as `TABLE_b`."""

        def read() -> pd.DataFrame:
            with _connect() as connection:
                with contextlib.suppress(duckdb.InvalidInputException):  # refused in Jupyter without ipywidgets
                    connection.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
                for name in TABLES if _ASKS_FOR_TABLES.search(query) else filter(query.lower().__contains__, TABLES):
                    self._create_view(connection, name, name)
                    if beside:
                        beside._create_view(connection, name, f"{name}_b")
                for name, frame in frames.items():
                    connection.register(name, frame)
                percent = getattr(connection, "query_progress", lambda: -1.0)  # unknown before DuckDB 1.3
                with progress.polling(percent, "reading the run"):
                    return connection.execute(_quote_values(query), parameters).df()

        try:
            return self.retrying(read)
        except duckdb.CatalogException as error:
            if not (missing := _NO_TABLE.search(str(error))):
                raise
            raise NotFound(f"there is no table {missing[1]!r}. A run has {', '.join(TABLES)}.") from None

    def _create_view(self, connection: duckdb.DuckDBPyConnection, table: str, view: str) -> None:
        if files := [glob.escape(str(file.path)) for file in self.files(table)]:
            rows = connection.read_parquet(files, hive_partitioning=False)
            newer = [f'NULL AS "{column}"' for column in TABLES[table].columns if column not in rows.columns]
            rows.project(", ".join(["*", *newer])).create_view(view)
        else:
            connection.register(view, TABLES[table].arrow_schema(pa).empty_table())


def dataset(files: list[Path], table: str) -> Any:
    return ds.dataset(list(map(str, files)), TABLES[table].arrow_schema(pa), format="parquet")


def read_files(files: list[Path], table: str, where: Any = None, columns: list[str] | None = None) -> pa.Table:
    return dataset(files, table).to_table(columns, filter=where)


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


def _grouped(files: list[Path]) -> list[list[Path]]:
    """Dask pays for each partition, so small files share one."""
    groups: list[list[Path]] = []
    room_bytes = 0
    for file in files:
        if room_bytes <= 0:
            groups.append([])
            room_bytes = 16 << 20
        groups[-1].append(file)
        room_bytes -= file.stat().st_size
    return groups


def _load_part(part: Any, table: str, where: Any) -> pd.DataFrame:
    return _to_nullable(read_files(part, table, where) if isinstance(part, list) else part)


def _to_nullable(rows: pa.Table) -> pd.DataFrame:
    """So that a column has one type in every partition, with or without nulls."""
    types = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    return pd.DataFrame(rows.to_pandas(types_mapper=types.get))


def _quote_values(query: str) -> str:
    """VALUES is a keyword of SQL. Where no list follows it, it means our table."""
    text = query.encode()
    starts = [start for start, _ in duckdb.tokenize(query)]
    for start, end in reversed(list(zip(starts, [*starts[1:], len(text)], strict=False))):
        word = text[start:end].split(maxsplit=1)[:1]
        if word and word[0].lower() == b"values" and text[end : end + 1] != b"(":
            text = text[:start] + b'"values"' + text[start + len(b"values") :]
    return text.decode()
