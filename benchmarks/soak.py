"""Kills the collector at random moments under three senders and a plain pandas reader, then checks every row."""

import argparse
import random
import time

import numpy as np
import pandas as pd
from processes import end, scratch, start_daemon, start_job

NODES = 20

# Every row can be told from its step and its rank. Rank 0 has so little memory that it lives off its spool.
SENDER = f"""
import os, select, sys, time
import numpy as np, tracer
rank = int(os.environ["RANK"])
tracer.configure(memory_limit="64KB" if rank == 0 else None)
tracer.set_node_timing(True)
layers = [tracer.node(lambda x: x + 1, name=f"layer{{index}}") for index in range({NODES})]
step = 0
while not select.select([sys.stdin], [], [], 0.01)[0]:
    tracer.set_trace_level(1000000 if step % 50 == 0 else 1000)
    tracer.step()
    x = np.full(100, step * 1000.0 + rank * 100)
    for layer in layers:
        x = layer(x)
    step += 1
    if step == 1:
        print("ready", flush=True)
assert tracer.finish(120)
print(step)
"""

READER = """
import os, select, sys
import pandas as pd
reads, seen = 0, {}
while not select.select([sys.stdin], [], [], 0.05)[0]:
    for table in ("values", "timings", "tensors", "steps"):
        if os.path.isdir(path := f"{sys.argv[1]}/{table}") and (len(rows := pd.read_parquet(path)) or table in seen):
            assert len(rows) >= seen.get(table, 0), f"{table} shrank"
            assert not rows.duplicated([key for key in ("step", "rank", "position") if key in rows]).any()
            reads, seen[table] = reads + 1, len(rows)
print(reads)
"""


def soak(folder, kills, seed, listen=None):
    """Returns how many rows were checked, and how many reads ran alongside."""
    store, chance = folder / "store", random.Random(seed)
    daemon, endpoint = start_daemon(store, *(["--listen", listen] if listen else []))
    variables = dict(TRACER_COLLECTOR=endpoint, TRACER_RUN_ID="soak", TRACER_DIR=str(folder / "job"))
    jobs = [start_job(SENDER, RANK=str(rank), **variables) for rank in range(3)] + [start_job(READER, store)]
    try:
        assert all(job.stdout.readline() == "ready\n" for job in jobs[:3])
        for _ in range(kills):
            _wait_for_a_moment(store, chance)
            end(daemon)
            time.sleep(chance.uniform(0, 0.2))
            daemon, _ = start_daemon(store, "--listen", endpoint)
        *steps, reads = [_result(job) for job in jobs]
    finally:
        end(daemon, *jobs)
    return _check(store, steps), reads


def _wait_for_a_moment(store, chance):
    """Any moment, or one in the middle of a write, which would seldom come up by itself."""
    if chance.random() < 0.5:
        time.sleep(chance.uniform(0, 3.5))
        return
    draft, give_up_at = store / "_live/_writers/.w0.draft", time.monotonic() + 10
    while not draft.exists() and time.monotonic() < give_up_at:
        time.sleep(0.0005)
    time.sleep(chance.uniform(0, 0.03))


def _result(job):
    output, errors = job.communicate("stop\n", timeout=180)
    assert job.returncode == 0, errors
    return int(output)


def _check(store, steps):
    tables = {name: pd.read_parquet(store / name) for name in ("values", "timings", "tensors", "steps")}
    assert tables["values"].run.nunique() == 1
    for name, rows in tables.items():
        for rank, count in enumerate(steps):
            expected = np.repeat(np.arange(0, count, 50 if name == "tensors" else 1), 1 if name == "steps" else NODES)
            found = np.sort(rows.step[rows["rank"] == rank])
            assert np.array_equal(found, expected), f"{name}, rank {rank}: {len(found)} rows, not {len(expected)}"
        assert not rows.duplicated([key for key in ("step", "rank", "node") if key in rows]).any()
    values, tensors = tables["values"], tables["tensors"]
    assert (values["mean"] == values.step * 1000 + values["rank"] * 100 + values.position + 1).all()
    for row in tensors.itertuples():
        assert row.data == np.full(100, row.step * 1000.0 + row.rank * 100 + row.position + 1).tobytes()
    return sum(map(len, tables.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--listen", help="such as tcp://127.0.0.1:0")
    options = parser.parse_args()
    with scratch() as folder:
        rows, reads = soak(folder, options.kills, options.seed, options.listen)
    print(f"{options.kills} kills: {rows:,} rows, none lost, doubled or changed; {reads} plain reads, none failed")
