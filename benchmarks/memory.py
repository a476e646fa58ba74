"""Resident memory of the training process and of its private collector, over 10,000 steps of `tiny`."""

import argparse
import os
import tempfile

import psutil
import torch
from processes import private_collector_of
from workloads import tiny

import analysis
import tracer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checked", action="store_true", help="in checked mode too")
    parser.add_argument("--nan", action="store_true", help="with a weight that is NaN from the start")
    parser.add_argument("--layers", type=int, default=100, help="keep only so many, for a quicker run")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        tracer.configure(dir=folder)
        tracer.set_trace_level(1000)
        tracer.set_node_timing(True)
        tracer.set_checked_mode(args.checked)
        model, step = tiny()
        del model[args.layers :]
        if args.nan:
            next(model.parameters()).detach().zero_().div_(0)
        for number in range(1, 10_001):
            step()
            if number % 1000 == 0:
                trainer, collector = (
                    p.memory_info().rss / 1e6 for p in (psutil.Process(), private_collector_of(os.getpid()))
                )
                print(f"step {number:6,}: trainer {trainer:.1f} MB, collector {collector:.1f} MB", flush=True)
        assert tracer.finish()
        print(f"{len(analysis.open_run(folder).alarms())} rows of alarms")
