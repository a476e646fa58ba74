"""How the processes of one launch come to one run: each takes a seat in a ledger in the store."""

import fcntl
import os
import re
import time
from pathlib import Path
from typing import NamedTuple, TypedDict

from tracer.protocol import paths
from tracer.protocol.messages import RUN_ID, STREAM_ID

TIMED_RUN_ID = re.compile(r"r-[0-9]{8}-[0-9]{6}-[0-9a-f]{9}")
_LINE = re.compile(rf"^({RUN_ID.pattern}) ([0-9]+) ({STREAM_ID.pattern})$", re.MULTILINE)


class Join(TypedDict):
    key: str
    """A hash of what the launch's processes have in common."""
    named: bool
    """Whether the user chose the key. If not, a rank that comes a second time belongs to a later launch."""
    ranked: bool
    """Whether the process knows its rank. If not, it gets the lowest that is free."""


class Seat(NamedTuple):
    run: str
    rank: int
    stream: str


def new_run_id() -> str:
    """Sorts by start time, to the millisecond, in UTC."""
    seconds, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
    return f"r-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{milliseconds:03d}{os.urandom(3).hex()}"


def take_seat(root: Path, join: Join, proposed: Seat) -> Seat:
    """The first to come gives the run its id. Asking again gives the same seat."""
    paths.ledger_dir(root).mkdir(parents=True, exist_ok=True)
    with (paths.ledger_dir(root) / join["key"]).open("a+") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        ledger.seek(0)
        seats = _parse(ledger.read())
        if seat := next((seat for seat in seats if seat.stream == proposed.stream), None):
            return seat
        run = seats[-1].run if seats else proposed.run
        taken = {seat.rank for seat in seats if seat.run == run}
        if not join["ranked"] and (not seats or 0 not in taken) and paths.table_files(root, "runs", run):
            taken.add(0)  # by a process that began the run alone, and passed its id on
        rank = proposed.rank if join["ranked"] else min(set(range(len(taken) + 1)) - taken)
        if rank in taken and not join["named"]:
            run = new_run_id() if any(seat.run == proposed.run for seat in seats) else proposed.run
        ledger.write(f"\n{run} {rank} {proposed.stream}")  # the newline first, in case a full disk tore the last line
        ledger.flush()
        os.fsync(ledger.fileno())
        return Seat(run, rank, proposed.stream)


def forget_runs(root: Path, runs: set[str]) -> None:
    """Removes the ledgers that lead to these runs, so that their keys begin new ones."""
    for path in paths.ledger_dir(root).glob("*"):
        if (seats := _parse(path.read_text())) and seats[-1].run in runs:
            path.unlink(missing_ok=True)


def _parse(text: str) -> list[Seat]:
    return [Seat(run, int(rank), stream) for run, rank, stream in _LINE.findall(text)]
