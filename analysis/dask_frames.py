"""Reads a table as a Dask frame, for `engine="dask"`."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from analysis.source import Source, read_files


def read_with_dask(source: Source, table: str, where: Any) -> Any:
    try:
        import dask
        import dask.dataframe as dd
    except ImportError as error:
        raise ImportError(f"engine='dask' needs nodetrace's `dask` extra: {error}") from None

    def read() -> Any:
        # The live files are read now, since they will be gone by the time that a worker gets to them.
        files = source.files(table)
        live = read_files([file.path for file in files if not file.sealed], table, where)
        parts = [*_grouped([file.path for file in files if file.sealed]), live]
        with dask.config.set({"dataframe.convert-string": False}):  # it takes bytes and lists for text too
            return dd.from_map(_load_part, parts, args=[table, where], meta=_to_nullable(live.slice(0, 0)))

    return source.retrying(read)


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
