"""Several collectors can share a store. Each holds a writer number, by a lock that dies with it."""

import contextlib
import errno
import fcntl
import itertools
import os
from pathlib import Path
from typing import IO, NamedTuple


def try_lock(path: Path) -> IO[bytes] | None:
    """The lock lasts until the file is closed."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


class Writer(NamedTuple):
    root: Path
    number: int
    lock: IO[bytes]

    @property
    def draft(self) -> Path:
        return _directory(self.root) / f".w{self.number}.draft"

    def is_deleted(self) -> bool:
        """True if its lock has left the store, as after `rm -rf`. Another collector could then take its number."""
        try:
            return not os.path.samestat(os.stat(self.lock.name), os.fstat(self.lock.fileno()))
        except OSError as error:
            return isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE


class StreamClaims:
    """Only one collector of a store has a stream at a time, or a suspended one could wake and store its rows again."""

    def __init__(self, root: Path) -> None:
        # A byte of one file for each stream, so that thousands need one descriptor.
        self._file = (_directory(root) / "streams.lock").open("ab")
        with contextlib.suppress(OSError):  # for the other users of a shared store
            os.fchmod(self._file.fileno(), 0o666)

    def claim(self, stream: str) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(stream, 16) % (1 << 62))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, stream: str) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, int(stream, 16) % (1 << 62))

    def close(self) -> None:
        self._file.close()


class OpenStore:
    """The locks that one collector holds in a store."""

    def __init__(self, root: Path) -> None:
        with contextlib.ExitStack() as locks:
            self.writer = claim_lowest(root)
            locks.enter_context(self.writer.lock)
            self.claims = locks.enter_context(contextlib.closing(StreamClaims(root)))
            self.close = locks.pop_all().close


def claim(root: Path, number: int) -> Writer | None:
    _directory(root).mkdir(parents=True, exist_ok=True)
    try:
        lock = try_lock(_directory(root) / f"w{number}.lock")
    except PermissionError:
        if not (_directory(root) / f"w{number}.lock").exists():
            raise
        return None  # another user's, in a shared directory
    return Writer(root, number, lock) if lock else None


def claim_lowest(root: Path) -> Writer:
    return next(filter(None, (claim(root, number) for number in itertools.count())))


def _directory(root: Path) -> Path:
    return root / "_live" / "_writers"
