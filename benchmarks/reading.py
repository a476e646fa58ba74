"""Time and memory of reading a run of 100M rows, which eight senders first put through a collector."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from processes import end, peak_bytes, scratch, start_daemon
from senders import STEP_ROWS, Load, send

RANKS = 8


def generate(store, rows):
    daemon, endpoint = start_daemon(store)
    try:
        send(endpoint, Load("timings", rows // RANKS // 5000), RANKS)
    finally:
        end(daemon)


def summary(run):
    found = run.timing_summary()
    return f"{2 * found.calls.sum():,} rows"


def one_step(run):
    found = run.timings(steps=1234)
    assert len(found) == RANKS * STEP_ROWS
    return f"{len(found):,} rows"


def with_dask(run):
    from distributed import Client, LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster):
        found = run.timings(engine="dask").groupby("node").self_ns.sum().compute()
    expected = run.sql("SELECT node, sum(self_ns)::BIGINT AS total FROM timings GROUP BY node")
    assert found.to_dict() == dict(zip(expected.node, expected.total, strict=True))
    return f"the same sums as DuckDB for {len(found)} nodes; the workers' memory is not counted"


def timed(read, store):
    import pyarrow.dataset  # noqa: F401

    import analysis.run
    import analysis.sql  # as the others, so that its import is not timed

    began_at = time.monotonic()
    outcome = read(analysis.open_run(store))
    return f"{read.__name__}: {time.monotonic() - began_at:.2f} s, {peak_bytes(os.getpid()) / 1e6:,.0f} MB; {outcome}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--store", type=Path, help="keep the run here, or use the one that is here")
    options = parser.parse_args()
    with scratch() as folder:
        store = options.store or folder / "store"
        if not store.exists():
            generate(store, options.rows)
        files = list(store.glob("timings/*/*.parquet"))
        print(f"{len(files)} files, {sum(file.stat().st_size for file in files) / 1e6:,.0f} MB", flush=True)
        for read in (summary, one_step, with_dask):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print(fresh.submit(timed, read, store).result(), flush=True)
