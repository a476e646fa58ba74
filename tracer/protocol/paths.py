"""Where a run's files lie in a store, and which of them a reader takes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tracer.protocol.tables import TABLES

DEFAULT_DIR = "traces"
MARKS_KEY = b"nodetrace.streams"
"""In a file's footer: the last batch of each stream."""
_FILE_NAME = re.compile(r"w(\d+)-(\d+)-(\d+)\.parquet")
_URL = re.compile(r"[a-z][a-z0-9+.:_-]+:/", re.IGNORECASE)  # one slash, as `Path` leaves it


class StoreFile(NamedTuple):
    """A Parquet file that holds one writer's commits `first` to `last` of one table."""

    writer: int
    first: int
    last: int
    path: Path
    sealed: bool


def dir_from_variable() -> Path | None:
    """Where TRACER_DIR sends jobs, and so where commands look."""
    text = os.environ.get("TRACER_DIR")
    return local_directory(text) if text else None


def local_directory(given: str | os.PathLike[str]) -> Path:
    """The absolute path of a store that a user has named. Raises ValueError for a URL."""
    text = os.fspath(given)
    if _URL.match(text):
        raise ValueError(
            f"{text!r} is a URL, and a store must be a directory on this machine. Mount it, or copy the files."
        )
    return Path(os.path.abspath(os.path.expanduser(text)))


def file_name(writer: int, first: int, last: int) -> str:
    return f"w{writer}-{first:010d}-{last:010d}.parquet"


def sealed_dir(root: Path, table: str, run: str) -> Path:
    return root / table / f"run={run}"


def live_dir(root: Path, table: str, run: str) -> Path:
    return sealed_dir(root / "_live", table, run)


def spool_dir(root: Path) -> Path:
    return root / "_spool"


def watcher_stream(stream: str) -> str:
    """The id under which a stream's watcher reports its end, and so the name of the watcher's spool."""
    return stream.translate(str.maketrans("0123456789abcdef", "fedcba9876543210"))


def ledger_dir(root: Path) -> Path:
    return root / "_live" / "_ledgers"


def control_dir(root: Path) -> Path:
    return root / "_live" / "_board"


def names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []


def run_ids(root: Path) -> list[str]:
    """The runs in a store, oldest first."""
    names = names_in(root / "_live" / "runs") + names_in(root / "runs")
    return sorted({name.removeprefix("run=") for name in names if name.startswith("run=")})


def files_in(directory: Path, sealed: bool) -> list[StoreFile]:
    matches = filter(None, map(_FILE_NAME.fullmatch, names_in(directory)))
    return sorted(StoreFile(int(m[1]), int(m[2]), int(m[3]), directory / m[0], sealed) for m in matches)


def table_files(root: Path, table: str, run: str) -> list[StoreFile]:
    """Every commit once. A live file can vanish before it is read: the caller then lists again."""
    # Live first: a commit that is sealed between the two listings then shows in at least one.
    live = files_in(live_dir(root, table, run), sealed=False)
    sealed = files_in(sealed_dir(root, table, run), sealed=True)
    covered = {file.writer: file.last for file in sealed}
    return sorted(sealed + [file for file in live if file.first > covered.get(file.writer, 0)])


def check_writable(directory: Path) -> None:
    """Raises OSError unless `directory` exists or can be made, and takes files. Leaves nothing behind."""
    import tempfile  # a sixth of the time of `import tracer`

    try:
        nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
        os.rmdir(tempfile.mkdtemp(prefix=".probe-", dir=nearest))
    except OSError as error:
        raise type(error)(f"cannot write traces to {directory}: {error.strerror}") from None


def run_files(root: Path, run: str, tables: Iterable[str] = TABLES) -> list[Path]:
    return [file.path for table in tables for file in table_files(root, table, run)]
