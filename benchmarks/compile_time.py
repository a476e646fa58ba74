"""How long the first step under torch.compile takes, plain and traced, each in a new process."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time

from workloads import WORKLOADS

import tracer


def first_step_s(workload: str, level: int, folder: str) -> float:
    if level:
        tracer.configure(dir=f"{folder}/traces")
        tracer.set_trace_level(level)
    _, step = WORKLOADS[workload](True)
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def in_new_process(workload: str, level: int, folder: str) -> float:
    command = [sys.executable, __file__, "--workload", workload, "--child", str(level), folder]
    env = os.environ | dict(TORCHINDUCTOR_CACHE_DIR=f"{folder}/cache")
    return float(subprocess.run(command, env=env, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="transformer")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(first_step_s(args.workload, int(args.child[0]), args.child[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        in_new_process("tiny", 0, folder)  # Inductor's headers and probes of the CPU, which all graphs share
        shared = f"{folder}/cache"
        for level in (0, 1000):
            shutil.copytree(shared, f"{shared}-kept")
            cold_s, warm_s = (in_new_process(args.workload, level, folder) for _ in range(2))
            print(f"level {level}: {cold_s:.1f} s with a cold cache, {warm_s:.1f} s with a warm one", flush=True)
            shutil.rmtree(shared)
            os.rename(f"{shared}-kept", shared)


if __name__ == "__main__":
    main()
