"""Time and size of `collector report` and `export` on a run of 10M rows: a real model's step, repeated with noise."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from processes import scratch
from workloads import Block

import analysis
import tracer
from collector.store.parquet import MARKS_KEY
from tracer.protocol import paths
from tracer.protocol.tables import TABLES

FILE_ROWS = 1_000_000
NOISY = ["abs_sum", "mean", "rms", "min", "max", "fingerprint", "total_ns", "self_ns", "loss"]


def trace(store, blocks):
    tracer.configure(dir=store, run="benchmark")
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    model = torch.nn.Sequential(*(Block(16, 2) for _ in range(blocks)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 8, 16)).square().mean().backward()
        optimizer.step()
    assert tracer.finish()
    return analysis.open_run(store)


def lengthen(run, rows):
    """Repeats step 1. Each number gets fresh noise, so that compression has no easy time."""
    random = np.random.default_rng(0)
    samples = dict(values=run.values(steps=1), timings=run.timings(steps=1), steps=run.steps(steps=1))
    step_count, step_ns = rows // sum(map(len, samples.values())) + 1, int(samples["steps"].duration_ns[0])
    for table, sample in samples.items():
        folder = paths.sealed_dir(run.dir, table, run.id)
        for file in folder.iterdir():
            file.unlink()
        for number, steps in enumerate(np.array_split(range(step_count), step_count * len(sample) // FILE_ROWS + 1)):
            frame = pd.DataFrame(sample.iloc[np.tile(sample.index, len(steps))]).assign(step=steps.repeat(len(sample)))
            for column in frame.columns.intersection(["train_step", "updates", "start_ns"]):
                frame[column] += (frame.step - 1) * (step_ns if column == "start_ns" else 1)
            for column in frame.columns.intersection(NOISY):
                frame[column] = (frame[column] * random.uniform(0.6, 1, len(frame))).astype(frame[column].dtype)
            part = pa.Table.from_pandas(frame, TABLES[table].arrow_schema(pa), preserve_index=False)
            part = part.replace_schema_metadata({MARKS_KEY: "{}"})  # so that a collector can add to the run
            pq.write_table(part, folder / paths.file_name(0, number, number), 1 << 17, compression="zstd")


def timed(command, store, file):
    began_at = time.monotonic()
    arguments = [sys.executable, "-P", "-m", "collector", command, "--dir", store, "-o", file]
    subprocess.run(arguments, check=True, capture_output=True)
    return f"{command} {time.monotonic() - began_at:.1f} s, {file.stat().st_size / 1e6:.1f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 10, 95], help="of 21 nodes each; a run for each")
    parser.add_argument("--keep", type=Path, help="keep the runs and files here, or use the runs that are here")
    options = parser.parse_args()
    with scratch() as folder:
        for blocks in options.blocks:
            store = (options.keep or folder) / f"{blocks}-blocks"
            if not store.exists():
                lengthen(trace(store, blocks), options.rows)
            run = analysis.open_run(store)
            rows = run.sql("SELECT (SELECT count(*) FROM values) + (SELECT count(*) FROM timings) AS n").n[0]
            print(f"{rows:,} rows, {len(run.nodes()):,} nodes, {len(run.steps()):,} steps", flush=True)
            for command, suffix in [("report", ".html"), ("export", ".json")]:
                print(f"  {timed(command, store, store.with_suffix(suffix))}", flush=True)
