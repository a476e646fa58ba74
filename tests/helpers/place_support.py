"""Jobs that hang or die, and what `collector where` says of them."""

import contextlib
import linecache
import os
import signal
import subprocess
import sys
from pathlib import Path

from support import free_port, start_with_torch, wait_until

import analysis
from analysis.source import Source
from analysis.where import read_where


def where(store="traces"):
    """The JSON of `collector where`, or None while there is no run."""
    with contextlib.suppress(analysis.NotFound):
        run = analysis.open_run(store)
        return read_where(Source(run.dir, run.id)).as_json()


def wait_for_place(store="traces", ranks=1, **wanted):
    """Waits until the rank that is listed first has these values, and returns all places."""

    def matching():
        found = where(store)
        return found and len(found["ranks"]) == ranks and wanted.items() <= found["ranks"][0].items() and found

    try:
        return wait_until(matching, 60)
    except AssertionError:
        raise AssertionError(f"{wanted} never came: {where(store)}") from None


def code_at(place):
    return linecache.getline(place["file"], place["line"]).strip()


@contextlib.contextmanager
def launched(script, *args, ranks=1, with_torch=False, **variables):
    """Processes whose stderr goes to `rank0.log` and so on. Several share a process group of torch's."""
    common = dict(WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME="lo")
    jobs = []
    try:
        for rank in range(ranks):
            own, log = variables | (dict(common, RANK=rank) if ranks > 1 else {}), Path(f"rank{rank}.log")
            log.write_text("")
            if with_torch or ranks > 1:
                jobs.append(start_with_torch(script, *args, env=own, stderr=log))
            else:
                env = os.environ | {name: str(value) for name, value in own.items()}
                with log.open("w") as file:
                    command = [sys.executable, script, *args]
                    jobs.append(subprocess.Popen(command, stderr=file, env=env, start_new_session=True))
        yield jobs
    finally:
        for job in jobs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()
