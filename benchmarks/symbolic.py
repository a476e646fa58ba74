"""PyTensor: what recording adds to compiling and to a call, level 1000 beside the debugging modes, and an audit."""

import argparse
import contextlib
import gc
import io
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pairs import compare, median_with_interval, time_block
from processes import end, scratch, start_daemon
from pytensor.compile.debug.monitormode import MonitorMode
from pytensor.compile.debug.nanguardmode import NanGuardMode

import tracer

UNTRACED = ("plain", "recording")


def training_step(size: int, mode: Any = None) -> Any:
    """Four dense layers and their update, on square matrices."""
    random = np.random.default_rng(0)
    x, data = pt.matrix("x"), random.standard_normal((size, size))
    weights = [pytensor.shared(random.standard_normal((size, size)) / size**0.5, f"w{n}") for n in range(4)]
    hidden = x
    for weight in weights:
        hidden = pt.tanh(hidden @ weight)
    loss = ((hidden - x) ** 2).mean()
    updates = [(w, w - 0.01 * g) for w, g in zip(weights, pytensor.grad(loss, weights), strict=True)]
    return partial(pytensor.function([x], loss, updates=updates, mode=mode, name="train"), data)


@contextlib.contextmanager
def traced(endpoint: str, switch_on: Any) -> Any:
    with contextlib.redirect_stderr(io.StringIO()):
        tracer.configure(collector=endpoint)
        switch_on()
        yield
        assert tracer.finish()


def compiling(recording: Any, pairs: int) -> None:
    """With Numba's cache warm, which is when the rewrites' share is largest."""

    @contextlib.contextmanager
    def steady(mode: Any = contextlib.nullcontext) -> Any:
        """A full collection of garbage takes as long as a compilation, so all of them come between the blocks."""
        gc.collect()
        gc.disable()
        with mode():
            yield
        gc.enable()

    for label, work in (("compiling", lambda: training_step(8)), ("with its first call", lambda: training_step(8)())):
        print(f"{label:20} plain {compare(work, steady, pairs, 2, steady)}", end="")
        print(f", recorded {compare(work, partial(steady, recording), pairs, 2, steady)}", flush=True)


def calling(endpoint: str, recording: Any, size: int, pairs: int) -> None:
    with recording():
        step = training_step(size)
    steps = max(round(0.5 / time_block(step, contextlib.nullcontext, 20)), 2)
    print(f"{size} x {size}: {time_block(step, contextlib.nullcontext, steps) * 1e6:,.0f} us a call")
    modes = {
        "plain": contextlib.nullcontext,
        "recording": recording,
        "level 1000": partial(traced, endpoint, lambda: tracer.set_trace_level(1000)),
        "checked": partial(traced, endpoint, lambda: tracer.set_checked_mode(True)),
    }
    for label, mode in modes.items():
        print(f"  {label:14} {compare(step, mode, pairs, steps if size > 8 or label in UNTRACED else steps // 30)}")

    def abs_sums(graph: Any, at: int, node: Any, thunk: Any) -> None:
        [np.abs(cell[0]).sum() for cell in thunk.outputs]

    for label, mode in (
        ("NanGuardMode", NanGuardMode(True, True, False)),
        ("MonitorMode", MonitorMode(None, abs_sums)),
    ):
        peer = training_step(size, mode)
        times = [[time_block(which, contextlib.nullcontext, 20) for which in (peer, step)] for _ in range(pairs)]
        print(f"  {label:14} {median_with_interval([slow / plain for slow, plain in times])}")


def auditing(runs: int) -> None:
    """Copies of one real run, each in an experiment's own directory."""
    with contextlib.redirect_stderr(io.StringIO()):
        tracer.configure(dir="first")
        tracer.set_graph_recording(True)
        training_step(8)()
        pt.log(pt.sqrt(k := pt.lvector())).eval({k: [4]})
        run = tracer.current_run().id
        tracer.finish()
    for number in range(runs):
        for table in Path("first").glob(f"*/run={run}"):
            shutil.copytree(table, f"experiments/{number}/traces/{table.parent.name}/run={run}{number}")
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "collector", "audit", "experiments"], capture_output=True, text=True)
    print(f"auditing {runs:,} runs: {time.perf_counter() - began:.1f} s ({done.stdout.splitlines()[-1]})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=15)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--sizes", type=int, nargs="*", default=[128, 8])
    args = parser.parse_args()
    with scratch() as folder, contextlib.chdir(folder), contextlib.ExitStack() as stack:
        daemon, endpoint = start_daemon(folder / "traces")
        stack.callback(end, daemon)
        recording = partial(traced, endpoint, lambda: tracer.set_graph_recording(True))
        training_step(8)()
        compiling(recording, args.pairs)
        for size in args.sizes:
            calling(endpoint, recording, size, args.pairs)
        auditing(args.runs)


if __name__ == "__main__":
    main()
