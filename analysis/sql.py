"""Runs SQL on a run's tables with DuckDB. Call it through `Source.sql`."""

import contextlib
import glob
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import pandas as pd
import pyarrow as pa

from analysis import progress
from analysis.errors import NotFound
from tracer.protocol.tables import TABLES

if TYPE_CHECKING:
    from analysis.source import Source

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
    if database := _database.get():
        return database.cursor()
    # DuckDB makes this directory if a query outgrows its memory, and removes it. Its own choice is ./.tmp.
    spill = Path(tempfile.gettempdir(), f"nodetrace-sql-{uuid.uuid4().hex}")
    return duckdb.connect(config={"memory_limit": _SQL_MEMORY, "temp_directory": str(spill)})


def query(
    source: "Source", text: str, parameters: Any, beside: "Source | None", frames: dict[str, pd.DataFrame]
) -> pd.DataFrame:
    def read() -> pd.DataFrame:
        with _connect() as connection:
            with contextlib.suppress(duckdb.InvalidInputException):  # refused in Jupyter without ipywidgets
                connection.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
            for name in TABLES if _ASKS_FOR_TABLES.search(text) else filter(text.lower().__contains__, TABLES):
                _create_view(connection, source, name, name)
                if beside:
                    _create_view(connection, beside, name, f"{name}_b")
            for name, frame in frames.items():
                connection.register(name, frame)
            percent = getattr(connection, "query_progress", lambda: -1.0)  # unknown before DuckDB 1.3
            with progress.polling(percent, "reading the run"):
                return connection.execute(_quote_values(text), parameters).df()

    try:
        return source.retrying(read, duckdb.IOException)
    except duckdb.CatalogException as error:
        if not (missing := _NO_TABLE.search(str(error))):
            raise
        raise NotFound(f"there is no table {missing[1]!r}. A run has {', '.join(TABLES)}.") from None


def _create_view(connection: duckdb.DuckDBPyConnection, source: "Source", table: str, view: str) -> None:
    if files := [glob.escape(str(file.path)) for file in source.files(table)]:
        rows = connection.read_parquet(files, hive_partitioning=False)
        newer = [f'NULL AS "{column}"' for column in TABLES[table].columns if column not in rows.columns]
        rows.project(", ".join(["*", *newer])).create_view(view)
    else:
        connection.register(view, TABLES[table].arrow_schema(pa).empty_table())


def _quote_values(query: str) -> str:
    """VALUES is a keyword of SQL. Where no list follows it, it means our table."""
    text = query.encode()
    starts = [start for start, _ in duckdb.tokenize(query)]
    for start, end in reversed(list(zip(starts, [*starts[1:], len(text)], strict=False))):
        word = text[start:end].split(maxsplit=1)[:1]
        if word and word[0].lower() == b"values" and text[end : end + 1] != b"(":
            text = text[:start] + b'"values"' + text[start + len(b"values") :]
    return text.decode()
