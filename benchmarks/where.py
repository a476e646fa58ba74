"""How soon `collector where` names a rank that hangs, and how long it takes for many simulated ranks."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa

from analysis.source import Source
from analysis.where import read_where
from collector.store import writers
from collector.store.table import TableWriter
from tracer.core import provenance
from tracer.protocol import control, paths
from tracer.protocol.ranks import new_run_id
from tracer.protocol.tables import TABLES

CASE = Path(__file__).parents[1] / "tests/cases/one_rank_fails.py"


def simulate(store: Path, ranks: int, collectors: int, has_ended: bool) -> None:
    """Rank 1 is in a forward pass, and the others wait for it."""
    run, now_ns, first_row = new_run_id(), time.time_ns(), provenance.first_row(None, "avx2")
    for number in range(collectors):
        writer = writers.claim_lowest(store)._replace(number=number)
        own = range(number, ranks, collectors)
        places = [
            dict.fromkeys(TABLES["places"].columns)
            | dict(rank=rank, step=6, event="end", time_ns=now_ns + 10**10, since_ns=now_ns, heard_ns=time.time_ns())
            | (dict(phase="forward", node="Net.2") if rank == 1 else dict(phase="backward", in_collective=True))
            for rank in own
        ]
        ending = provenance.last_row(provenance.Ending("crashed", "RuntimeError", "failed"))
        commits = [("runs", [first_row | dict(rank=rank) for rank in own])]
        commits += [("runs", [ending | dict(rank=rank) for rank in own]), ("places", places)] * has_ended
        tables = {name: TableWriter(writer, run, name) for name in ("runs", "places")}
        for seq, (name, rows) in enumerate(commits, 1):
            tables[name].append("0" * 16, seq, pa.Table.from_pylist(rows, TABLES[name].arrow_schema(pa)))
            tables[name].seal()
        if not has_ended:
            control.write_places(store, run, number, places)
        writer.lock.close()


def time_command(ranks: int, collectors: int, has_ended: bool) -> float:
    with tempfile.TemporaryDirectory() as store:
        simulate(Path(store), ranks, collectors, has_ended)
        times = []
        for _ in range(5):
            began = time.perf_counter()
            found = json.loads(subprocess.check_output(["collector", "where", "--dir", store, "--json"]))
            times.append(time.perf_counter() - began)
            assert found["first"] == 1 and len(found["ranks"]) == ranks
    return statistics.median(times)


def time_hang(wrapper: str) -> tuple[float, float]:
    """The seconds until rank 1 is first: from the start of its hang, and from its kill."""

    def wait_for(state: str) -> dict:
        while True:
            for run in paths.run_ids(store):
                found = read_where(Source(store, run))
                if found.first == 1 and (found.places[0]["state"], found.places[0]["node"]) == (state, "Sequential.2"):
                    return found.places[0]
            time.sleep(0.1)

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder)
        command = [
            "torchrun",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
            "--nproc-per-node",
            "2",
            CASE,
            wrapper,
            "hang",
        ]
        variables = os.environ | dict(TRACER_DIR=folder, GLOO_SOCKET_IFNAME="lo")
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE) as job:
            hang_s = -wait_for("live")["since_ns"] / 1e9 + time.time()
            rows = Source(store, paths.run_ids(store)[0]).read("runs").to_pylist()
            os.kill(next(row["pid"] for row in rows if row["rank"] == 1), signal.SIGKILL)
            kill_s = -time.time() + (wait_for("killed") and time.time())
            job.communicate()
    return hang_s, kill_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    ranks = parser.parse_args().ranks
    for collectors in (1, ranks):
        live_s, ended_s = (time_command(ranks, collectors, has_ended) for has_ended in (False, True))
        print(f"{ranks} ranks on {collectors} collectors: {live_s:.2f} s while live, {ended_s:.2f} s after the end")
    for wrapper in ("ddp", "fsdp"):
        print(
            "{}: right {:.1f} s after the hang began, and {:.1f} s after the kill".format(wrapper, *time_hang(wrapper))
        )


if __name__ == "__main__":
    sys.exit(main())
