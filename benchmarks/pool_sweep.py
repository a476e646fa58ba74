"""Runs a sweep in process pools, and counts the runs that are lost or not whole. Exits with 1 if there is one.

Leaving `with Pool()` sends SIGTERM to workers just as they are ending their runs. Each pool has a worker for each of
its trials, so that nearly every run ends that way.
"""

import argparse
import subprocess
import sys

from processes import scratch

import analysis

STEPS = 100
SWEEP = f"""
import multiprocessing, sys
import numpy as np
import tracer

@tracer.node
def shift(x):
    return x + 1

def trial(name):
    tracer.configure(run=name)
    tracer.set_trace_level(1000)
    for _ in range({STEPS}):
        shift(np.ones(3))

if __name__ == "__main__":
    method, *names = sys.argv[1:]
    with multiprocessing.get_context(method).Pool(len(names)) as pool:
        pool.map(trial, names, chunksize=1)
"""


def sweep(folder, runs, workers, method):
    """Returns the names of the trials that the store does not have as finished runs with all their steps."""
    (folder / "sweep.py").write_text(SWEEP)
    names = [f"trial-{number}" for number in range(runs)]
    for start in range(0, runs, workers):
        command = [sys.executable, "sweep.py", method, *names[start : start + workers]]
        subprocess.run(command, cwd=folder, check=True, timeout=300)
    (folder / "traces").mkdir(exist_ok=True)
    found = analysis.list_runs(folder / "traces")
    whole = set(found[(found.state == "finished") & (found.steps == STEPS)].name)
    return [name for name in names if name not in whole]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--method", choices=["fork", "forkserver", "spawn"], default="fork")
    args = parser.parse_args()
    with scratch() as folder:
        lost = sweep(folder, args.runs, args.workers, args.method)
    print(f"{len(lost)} of {args.runs} runs lost", *lost)
    sys.exit(bool(lost))
