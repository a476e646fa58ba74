"""How the processes of one launch come to one run: each is assigned its rank through a ledger in the store."""

import contextlib
import fcntl
import hashlib
import os
import re
import socket
import time
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import psutil

from tracer.protocol import control, paths
from tracer.protocol.messages import RUN_ID, STREAM_ID

TIMED_RUN_ID = re.compile(r"r-[0-9]{8}-[0-9]{6}-[0-9a-f]{9}")
PROCESS = re.compile(r"[0-9a-f]{16}:[0-9]{1,9}")
_LINE = re.compile(rf"^({RUN_ID.pattern}) ([0-9]+) ({STREAM_ID.pattern})$", re.MULTILINE)
_HOLDER = re.compile(rf"^({STREAM_ID.pattern}) (ended|{PROCESS.pattern})$", re.MULTILINE)


class Join(TypedDict):
    key: str
    """A hash of what the launch's processes have in common."""
    named: bool
    """Whether the user chose the key. If not, a rank that comes a second time belongs to a later launch."""
    ranked: bool
    """Whether the process knows its rank. If not, it gets the lowest that is free."""
    process: NotRequired[str]
    """Of one that is running, and so may go on as a rank that has ended: see `this_process`."""


class Assignment(NamedTuple):
    run: str
    rank: int
    stream: str


def new_run_id() -> str:
    """Sorts by start time, to the millisecond, in UTC."""
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return f"r-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{milliseconds:03d}{os.urandom(3).hex()}"


def this_process() -> str:
    return f"{_machine()}:{os.getpid()}"


def assign_rank(root: Path, join: Join, proposed: Assignment) -> Assignment:
    """The first to come gives the run its id. Asking again gives the same answer."""
    paths.ledger_dir(root).mkdir(parents=True, exist_ok=True)
    with (paths.ledger_dir(root) / join["key"]).open("a+") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        ledger.seek(0)
        assignments = _parse(text := ledger.read())
        if entry := next((entry for entry in assignments if entry.stream == proposed.stream), None):
            return entry
        run = assignments[-1].run if assignments else proposed.run
        taken = {entry.rank for entry in assignments if entry.run == run}
        if not join["ranked"]:
            taken = _ranks_in_use(root, run, text, can_resume=join["named"] and "process" in join)
        rank = proposed.rank if join["ranked"] else min(set(range(len(taken) + 1)) - taken)
        if rank in taken and not join["named"]:
            run = new_run_id() if any(entry.run == proposed.run for entry in assignments) else proposed.run
        ledger.write(f"\n{run} {rank} {proposed.stream}")  # the newline first, in case a full disk tore the last line
        if join["named"] and "process" in join:
            ledger.write(f"\n{proposed.stream} {join['process']}")
        ledger.flush()
        os.fsync(ledger.fileno())
        return Assignment(run, rank, proposed.stream)


def release_rank(root: Path, key: str, stream: str) -> None:
    """Frees the stream's rank for a process that resumes the run."""
    with contextlib.suppress(OSError), (paths.ledger_dir(root) / key).open("r+") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        ledger.seek(0, os.SEEK_END)
        ledger.write(f"\n{stream} ended")


def forget_runs(root: Path, runs: set[str]) -> None:
    """Removes the ledgers that lead to these runs, so that their keys begin new ones."""
    for path in paths.ledger_dir(root).glob("*"):
        if (assignments := _parse(path.read_text())) and assignments[-1].run in runs:
            path.unlink(missing_ok=True)


def _ranks_in_use(root: Path, run: str, ledger: str, can_resume: bool) -> set[int]:
    assignments = [entry for entry in _parse(ledger) if entry.run == run]
    if not can_resume:
        # Rank 0 may be a process that began the run alone, and passed its id on.
        return {entry.rank for entry in assignments} | ({0} if paths.table_files(root, "runs", run) else set())
    holders, assigned = dict(_HOLDER.findall(ledger)), {entry.stream for entry in assignments}
    unassigned = [rank for rank in control.heard_ranks(root) if rank["run"] == run and rank["stream"] not in assigned]
    held = {entry.rank for entry in assignments if not _has_ended(holders.get(entry.stream, ""))}
    return held | {rank["rank"] for rank in unassigned if not rank["has_ended"]}


def _has_ended(holder: str) -> bool:
    """A silent process on another machine may only be out of reach, so it keeps its rank."""
    machine, _, pid = holder.partition(":")
    if machine != _machine():
        return holder == "ended"
    try:
        return bool(psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _machine() -> str:
    """Equal for processes that can see each other's numbers, which containers of one host cannot."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return hashlib.sha256(ascii((socket.gethostname(), namespace)).encode()).hexdigest()[:16]


def _parse(text: str) -> list[Assignment]:
    return [Assignment(run, int(rank), stream) for run, rank, stream in _LINE.findall(text)]
