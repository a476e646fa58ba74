"""One writer's share of one table of one run: pending rows, live commits and sealed files."""

import contextlib
import os
import time

import pyarrow as pa

from collector.store import parquet
from collector.store.parquet import StreamMarks
from collector.store.writers import Writer, claim
from tracer.protocol import paths
from tracer.protocol.tables import TABLES

COMMIT_AFTER_S = 1.0
_COMMIT_ALARMS_AFTER_S = 0.1
"""They are few, and someone may be watching for them."""
COMMIT_BYTES = 32 << 20
SEAL_ROWS = 1_000_000
SEAL_BYTES = 128 << 20
_RETRY_SEAL_AFTER_S = 5.0
SEAL_AFTER_S = 2.0, 300.0
"""Live files are sealed at a twentieth of the run's age, within these bounds."""


class TableWriter:
    def __init__(self, writer: Writer, run: str, table: str) -> None:
        self._writer = writer
        self._run = run
        self._table = table
        self._live_dir = paths.live_dir(writer.root, table, run)
        self._sealed_dir = paths.sealed_dir(writer.root, table, run)
        self._opened_at = self._pending_since = self._live_since = time.monotonic()
        self._commit_after_s = _COMMIT_ALARMS_AFTER_S if table == "alarms" else COMMIT_AFTER_S
        self._pending: list[pa.Table] = []
        self.pending_bytes = 0
        self._live_rows = self._live_bytes = 0
        self._seal_from = 0.0

        # What a predecessor with our number left.
        files = [file for file in paths.table_files(writer.root, table, run) if file.writer == writer.number]
        self._live = [file for file in files if not file.sealed]
        self._last_commit = files[-1].last if files else 0
        self._last_path = files[-1].path if files else None
        self.committed: StreamMarks = parquet.read_marks(files[-1].path) if files else {}
        self.received = dict(self.committed)
        self.sealed: StreamMarks = {} if self._live else dict(self.committed)
        for file in paths.files_in(self._live_dir, sealed=False):
            if file.writer == writer.number and file not in self._live:
                file.path.unlink()  # sealed, and it died before deleting them

    @property
    def has_unsealed(self) -> bool:
        return bool(self._pending or self._live)

    def is_deleted(self) -> bool:
        """True if the file that it wrote last is gone."""
        return self._last_path is not None and not os.path.exists(self._last_path)

    def recover(self, stream: str) -> None:
        """Finds how far `stream` had got with any earlier writer."""
        while True:
            latest = {file.writer: file for file in paths.table_files(self._writer.root, self._table, self._run)}
            latest.pop(self._writer.number, None)
            with contextlib.suppress(FileNotFoundError):
                seq = max((parquet.read_marks(file.path).get(stream, 0) for file in latest.values()), default=0)
                break
        if seq > self.received.get(stream, 0):
            self.received[stream] = self.committed[stream] = self.sealed[stream] = seq

    def append(self, stream: str, seq: int, rows: pa.Table) -> None:
        if not self._pending:
            self._pending_since = time.monotonic()
        self._pending.append(rows)
        self.pending_bytes += rows.get_total_buffer_size()
        self.received[stream] = seq

    def is_commit_due(self, now: float) -> bool:
        return bool(self._pending) and (
            self.pending_bytes >= COMMIT_BYTES or now - self._pending_since >= self._commit_after_s
        )

    def is_seal_due(self, now: float) -> bool:
        after_s = min(max((now - self._opened_at) / 20, SEAL_AFTER_S[0]), SEAL_AFTER_S[1])
        is_large = self._live_rows >= SEAL_ROWS or self._live_bytes >= SEAL_BYTES
        return bool(self._live) and now >= self._seal_from and (is_large or now - self._live_since >= after_s)

    def commit(self) -> None:
        # Tensors, and rows that fill a file by themselves, gain nothing by being written twice.
        is_large = self.pending_bytes >= COMMIT_BYTES and time.monotonic() >= self._seal_from
        self._write(sealed=is_large or "data" in TABLES[self._table].columns)

    def seal(self) -> None:
        """Commits too."""
        self._write(sealed=True)

    def close(self) -> None:
        self.seal()
        with contextlib.suppress(OSError):  # another writer has files there
            self._live_dir.rmdir()

    def _write(self, sealed: bool) -> None:
        replaced = self._live if sealed else []
        pending, pending_bytes = self._pending, self.pending_bytes
        self._pending, self.pending_bytes = [], 0
        if not pending and not replaced:
            return
        last = self._last_commit + bool(pending)
        first = replaced[0].first if replaced else last
        path = (self._sealed_dir if sealed else self._live_dir) / paths.file_name(self._writer.number, first, last)
        try:
            earlier = [parquet.read(file.path) for file in replaced]
            parquet.write(path, self._writer.draft, earlier + pending, self.received, compact=sealed)
        except OSError:
            if not os.path.exists(path):
                # Small commits may fit where a seal does not.
                self._seal_from = time.monotonic() + _RETRY_SEAL_AFTER_S
                self.received = dict(self.committed)  # none of it was acknowledged, so the senders still have it
                raise
        self._last_commit, self._last_path = last, path
        self.committed = dict(self.received)
        if sealed:
            self.sealed, self._live, self._live_rows, self._live_bytes = dict(self.committed), [], 0, 0
            for file in replaced:
                file.path.unlink(missing_ok=True)
        else:
            if not self._live:
                self._live_since = time.monotonic()
            self._live.append(paths.StoreFile(self._writer.number, first, last, path, False))
            self._live_rows += sum(map(len, pending))
            self._live_bytes += pending_bytes


def seal_leftovers(own: Writer, only_run: str = "*") -> list[OSError]:
    """Seals the live files of every writer that is gone. Returns what went wrong, since readers see live files too."""
    errors = []
    for directory in own.root.glob(f"_live/*/run={only_run}"):
        table, run = directory.parent.name, directory.name.removeprefix("run=")
        for number in {file.writer for file in paths.files_in(directory, sealed=False)} if table in TABLES else ():
            try:
                if number != own.number and (writer := claim(own.root, number)):
                    with writer.lock:
                        TableWriter(writer, run, table).close()
                elif number == own.number and only_run == "*":  # later on, its own open runs have them
                    TableWriter(own, run, table).close()
            except OSError as error:
                errors.append(error)
    return errors
