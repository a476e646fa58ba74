"""What the checks for silent bugs add to checked mode over a run's first steps, probes and all.

Plain steps, steps in checked mode without those checks, and steps with them take turns in a shuffled order.
"""

import argparse
import random
import tempfile
import time

import numpy as np
import torch
from workloads import WORKLOADS

import tracer
from tracer.protocol.alarms import SILENT_BUGS

MODES = {"plain": (False, ()), "without": (True, tuple(SILENT_BUGS)), "with": (True, ())}


def measure(name: str, steps: int) -> None:
    _, step = WORKLOADS[name]()
    times: dict[str, list[float]] = {mode: [] for mode in MODES}
    order = random.Random(0)
    with tempfile.TemporaryDirectory() as store:
        tracer.configure(dir=store)
        tracer.set_checked_mode(True, ignore=SILENT_BUGS)
        for _ in range(10):  # opens the run, and names the nodes
            step()
        for _ in range(steps):
            for mode in order.sample(list(MODES), len(MODES)):
                tracer.set_checked_mode(MODES[mode][0], ignore=MODES[mode][1])
                began = time.thread_time()
                step()
                times[mode].append(time.thread_time() - began)
        tracer.finish()
    plain, without, with_them = (np.array(times[mode]) for mode in MODES)
    added = (with_them - without) / plain.mean()
    print(
        f"{name}: {plain.mean() * 1000:.0f} ms a step; checked mode {without.sum() / plain.sum():.3f} without and "
        f"{with_them.sum() / plain.sum():.3f} with them; they add {added.mean():.3f} "
        f"(standard error {added.std() / len(added) ** 0.5:.3f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["transformer", "resnet"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.workloads:
        measure(name, args.steps)


if __name__ == "__main__":
    main()
