"""Batches on the sender's own disk, for when memory is full or the job ends before a collector has them."""

import contextlib
import fcntl
import json
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from tracer.protocol import files, paths
from tracer.protocol.messages import RUN_ID, STREAM_ID
from tracer.protocol.tables import TABLES

SPOOL_VERSION = 1
"""Of the label, the files and the batches in them. A label that names no version is of version 1."""
_RECORD = struct.Struct("<QII")  # the batch's number, then the sizes of its two frames
_SEGMENT_BYTES = 64 << 20
_LABEL = "stream.json"
_LOCK = "lock"


class Segment:
    """A file of one table's batches. It is deleted when the last of them is acknowledged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size_bytes = 0
        self.batches = 0


class Place(NamedTuple):
    segment: Segment
    offset: int
    meta_bytes: int
    data_bytes: int

    def read(self) -> tuple[bytes, bytes]:
        with self.segment.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.meta_bytes), file.read(self.data_bytes)


class Spool:
    def __init__(self, directory: Path, label: dict[str, Any]) -> None:
        """`label` says whose batches these are, for delivering them later."""
        self.directory = directory
        self.label = label
        self.size_bytes = 0
        self.batches = 0
        self._open: dict[str, Segment] = {}
        self._lock: IO[bytes] | None = None

    @staticmethod
    def find(directory: Path) -> list[Path]:
        """The spool at `directory`, or those in it, or those of the store that it is."""
        for pattern in (_LABEL, f"*/{_LABEL}", f"{paths.spool_dir(Path())}/*/{_LABEL}"):
            if labels := sorted(directory.glob(pattern), key=lambda label: label.stat().st_mtime):
                return [label.parent for label in labels]
        raise FileNotFoundError(
            f"{directory} has no rows to deliver: "
            "it is not the directory that a job printed, or it has been delivered already"
        )

    @classmethod
    def load(cls, directory: Path) -> "Spool":
        if not (directory / _LABEL).is_file():
            raise FileNotFoundError(
                f"{directory} has no rows to deliver: it is not a spool, or it has been delivered already"
            )
        try:
            label = json.loads((directory / _LABEL).read_bytes())
            version = label.get("spool_version", 1)
            is_newer = version > SPOOL_VERSION  # its other keys may then be anything
            if not is_newer and not _names_a_stream(label):
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(
                f"{directory / _LABEL} is damaged, so it is not known which run these rows belong to"
            ) from None
        if is_newer:
            raise ValueError(
                f"{directory} has spool version {version}, and this nodetrace reads up to {SPOOL_VERSION}: "
                "upgrade it. The spool is kept."
            )
        spool = cls(directory, label)
        spool._hold()
        return spool

    def free_bytes(self) -> int:
        nearest = next(path for path in (self.directory, *self.directory.parents) if path.exists())
        return shutil.disk_usage(nearest).free

    def write(self, table: str, seq: int, meta: bytes, data: bytes) -> Place:
        segment = self._open.get(table)
        if not (segment and segment.batches and segment.size_bytes < _SEGMENT_BYTES and segment.path.exists()):
            self.directory.mkdir(parents=True, exist_ok=True)
            if not (self.directory / _LABEL).exists():
                self.close()  # the lock of a directory that someone has deleted
                self._hold()
                self._write_label()
            segment = self._open[table] = Segment(self.directory / f"{table}.{seq}")
        with open(os.open(segment.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.truncate(segment.size_bytes)  # whatever a failed write left
            file.seek(segment.size_bytes)
            file.writelines((_RECORD.pack(seq, len(meta), len(data)), meta, data))
        return self._add(segment, len(meta), len(data))

    def relabel(self, **facts: Any) -> None:
        """At once, since the job may be killed."""
        self.label.update(facts)
        with contextlib.suppress(OSError):
            if self._lock:
                self._write_label()

    def _write_label(self) -> None:
        with files.replacing(self.directory / _LABEL) as draft:
            draft.write_text(json.dumps(self.label | dict(spool_version=SPOOL_VERSION)))

    def release(self, place: Place) -> None:
        place.segment.batches -= 1
        self.batches -= 1
        if not place.segment.batches:
            place.segment.path.unlink(missing_ok=True)
            self.size_bytes -= place.segment.size_bytes

    def scan(self) -> Iterator[tuple[str, int, Place]]:
        """The whole batches that an earlier process left."""
        for table in TABLES:
            for path in self.directory.glob(f"{table}.*"):
                segment, size_bytes = Segment(path), path.stat().st_size
                with path.open("rb") as file:
                    while len(head := file.read(_RECORD.size)) == _RECORD.size:
                        seq, meta_bytes, data_bytes = _RECORD.unpack(head)
                        if file.seek(meta_bytes + data_bytes, os.SEEK_CUR) > size_bytes:
                            break
                        yield table, seq, self._add(segment, meta_bytes, data_bytes)

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        self.close()

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def sync(self) -> None:
        """So that the rows that a job leaves behind outlast a power cut."""
        with contextlib.suppress(OSError):
            self._write_label()
            for path in (*self.directory.iterdir(), self.directory):
                files.sync(path)

    def _hold(self) -> None:
        self._lock = (self.directory / _LOCK).open("ab")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, no forked worker inherits it
        except (BlockingIOError, PermissionError):
            self.close()
            raise BlockingIOError(f"{self.directory} is in use by its job, or by another delivery") from None

    def _add(self, segment: Segment, meta_bytes: int, data_bytes: int) -> Place:
        place = Place(segment, segment.size_bytes + _RECORD.size, meta_bytes, data_bytes)
        segment.size_bytes += _RECORD.size + meta_bytes + data_bytes
        self.size_bytes += _RECORD.size + meta_bytes + data_bytes
        segment.batches += 1
        self.batches += 1
        return place


def _names_a_stream(label: dict[str, Any]) -> bool:
    return bool(RUN_ID.fullmatch(label["run"]) and STREAM_ID.fullmatch(label["stream"]) and label["rank"] >= 0)
