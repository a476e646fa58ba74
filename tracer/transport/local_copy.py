"""Keeps graph records in the job's own directory too, beside its results, when the rows go to a store elsewhere."""

import os
from collections import Counter
from pathlib import Path

from tracer.core.rows import Row
from tracer.protocol import files, paths
from tracer.protocol.tables import TABLES

_FIRST_WRITER = 1_000_000
"""Far above the numbers that collectors take, should one ever serve this directory."""


class LocalCopy:
    def __init__(self, root: Path, run: str, rank: int) -> None:
        self._root, self._run, self._rank = root, run, rank
        self._writer = _FIRST_WRITER + int.from_bytes(os.urandom(3))
        self._commits: Counter[str] = Counter()

    def add(self, table: str, rows: list[Row]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        self._commits[table] += 1
        commit, directory = self._commits[table], paths.sealed_dir(self._root, table, self._run)
        directory.mkdir(parents=True, exist_ok=True)
        schema = TABLES[table].arrow_schema(pa).with_metadata({paths.MARKS_KEY: "{}"})
        with files.replacing(directory / paths.file_name(self._writer, commit, commit)) as draft:
            pq.write_table(pa.Table.from_pylist([dict(row, rank=self._rank) for row in rows], schema), draft)
