"""What a collector that is stopped or gone costs a training job, and what `kill -9` of the job loses."""

import argparse
import random
import signal
import statistics
import time

import pandas as pd
from processes import end, scratch, start_daemon, start_job

# For each line on stdin, trains for that many seconds and prints its steps a second.
TRAINER = """
import sys, time, torch, tracer
tracer.set_trace_level(1000)
tracer.set_node_timing(True)
model = torch.nn.Sequential(*(part for _ in range(8) for part in (torch.nn.Linear(128, 128), torch.nn.ReLU())))
optimizer, x = torch.optim.SGD(model.parameters(), 0.001), torch.randn(64, 128)
for line in sys.stdin:
    began_at, steps = time.monotonic(), 0
    while time.monotonic() - began_at < float(line):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        steps += 1
    print(steps / (time.monotonic() - began_at), flush=True)
"""


def train(job, seconds):
    print(seconds, file=job.stdin, flush=True)
    return float(job.stdout.readline())


def speeds(folder, rounds, seconds):
    """One job meets each condition in turn, with so little memory that an outage reaches its spool."""
    daemon, endpoint = start_daemon(folder / "store")
    job = start_job(TRAINER, TRACER_COLLECTOR=endpoint, TRACER_DIR=str(folder / "job"), TRACER_MEMORY_LIMIT="8MB")
    ratios = {"stopped": [], "gone": []}
    try:
        train(job, 3)
        for _ in range(rounds):
            usual = train(job, seconds)
            daemon.send_signal(signal.SIGSTOP)
            ratios["stopped"].append(train(job, seconds) / usual)
            end(daemon)
            ratios["gone"].append(train(job, seconds) / usual)
            daemon, _ = start_daemon(folder / "store")
            train(job, 3)  # while it catches up
        end(daemon)
        began_at = time.monotonic()
        assert "collector deliver" in job.communicate(timeout=60)[1]
        exit_s = time.monotonic() - began_at
    finally:
        end(job, daemon)
    for condition, found in ratios.items():
        spread = f"{min(found):.3f} to {max(found):.3f}"
        print(f"collector {condition}: {statistics.median(found):.3f} of the speed with one ({spread})")
    print(f"{usual:,.0f} steps a second; with its collector gone, the job took {exit_s:.1f} s to exit")


def loss_at_a_kill(store, has_daemon):
    daemons = [start_daemon(store)[0]] if has_daemon else []
    job = start_job(TRAINER, **({} if has_daemon else dict(TRACER_DIR=str(store))))
    try:
        train(job, 2)
        print(60, file=job.stdin, flush=True)
        time.sleep(random.uniform(0.5, 1.5))
        killed_ns = time.time_ns()
        job.kill()
        job.communicate(timeout=60)  # a private collector holds the job's stderr until it has sealed
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
    finally:
        end(job, *daemons)
    return (killed_ns - pd.read_parquet(store / "timings").start_ns.max()) / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    with scratch() as folder:
        speeds(folder, options.rounds, options.seconds)
        for has_daemon in (True, False):
            lost_s = [loss_at_a_kill(folder / f"{has_daemon}{index}", has_daemon) for index in range(options.rounds)]
            where = "daemon" if has_daemon else "private collector"
            print(f"kill -9 of the job, {where}: {max(lost_s):.2f} s lost at most")
