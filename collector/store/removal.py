"""Removes a run, or its tensors, from a store."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from collector.store import writers
from collector.store.table import TableWriter
from tracer.protocol import paths, ranks
from tracer.protocol.tables import TABLES

GRAPH_TABLES = ("graphs", "rewrites")


def doomed_tables(root: Path, run: str, only_tensors: bool, keep_graphs: bool) -> list[str]:
    """`runs` is last, so that a removal that was interrupted can be repeated."""
    if only_tensors:
        return ["tensors"]
    tables = [table for table in TABLES if table != "runs"] + ["runs"]
    if keep_graphs and size_bytes(root, run, GRAPH_TABLES):
        return [table for table in tables if table not in (*GRAPH_TABLES, "runs", "notes")]
    return tables


def size_bytes(root: Path, run: str, tables: Iterable[str] = TABLES) -> int:
    total = 0
    for path in paths.run_files(root, run, set(tables)):
        with contextlib.suppress(FileNotFoundError):  # a live run's file, sealed meanwhile
            total += path.stat().st_size
    return total


def remove(root: Path, run: str, tables: list[str]) -> None:
    for table in tables:
        for directory in (paths.live_dir(root, table, run), paths.sealed_dir(root, table, run)):
            _remove_directory(directory)
    if "runs" in tables:
        _remove_directory(paths.control_dir(root) / run)
        ranks.forget_runs(root, {run})
    else:
        what = "full tensors" if tables == ["tensors"] else "rows, but for its graph records,"
        _note(root, run, f"`collector prune` removed this run's {what} on {time.strftime('%Y-%m-%d')}.")


def _remove_directory(directory: Path) -> None:
    # Readers pass over a name that begins with a dot, so they see all of the run's files or none.
    hidden = directory.with_name(f".{directory.name}")
    for path in (hidden, directory):
        if path.is_symlink():
            path.unlink()  # what it points to is not the store's
        elif path.exists():
            os.rename(path, hidden)
            shutil.rmtree(hidden)


def _note(root: Path, run: str, message: str) -> None:
    # A number of its own: a daemon that still has the run open would otherwise write a file of the same name.
    writer = writers.claim_lowest(root)
    with writer.lock:
        row = dict(step=0, rank=0, time_ns=time.time_ns(), topic="pruned", message=message)
        notes = TableWriter(writer, run, "notes")
        notes.append("collector", 0, pa.Table.from_pylist([row], TABLES["notes"].arrow_schema(pa)))
        notes.close()
