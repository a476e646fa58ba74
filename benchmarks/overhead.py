"""Step time under the tracer and its peers, against plain training. One thread trains; a real collector writes.

Short blocks of the modes take turns in a shuffled order, and each is compared with the plain blocks around it. One run
stays open throughout, with every hook off in the blocks that are not its own. The sender's thread works at its own
times, in all blocks alike, so its CPU time is measured in an unbroken stretch of each mode, and added in full.
"""

import argparse
import contextlib
import gc
import importlib.util
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import other_tools
import torch
from other_tools import Step
from pairs import Ratio, weighted_medians
from workloads import WORKLOADS

import analysis
import tracer
from tracer import session

OURS: dict[str, dict[str, Any]] = {
    "level 0": dict(),
    "timing": dict(timing=True),
    "level 1000": dict(level=1000),
    "level 1000, budget=0.01": dict(level=1000, budget=0.01),
    "level 1000 on ops": dict(level=1000, nodes="op"),
    "checked mode": dict(checked=True),
    "costs": dict(costs=True),
    "timing and costs": dict(timing=True, costs=True),
}
LABELS = ["plain", *OURS, *other_tools.FLOORS, *other_tools.CLOSE, *other_tools.SLOW]
SHORT_BLOCK_S = 0.05
"""A block is this long, after two steps that are not timed; or, where one step is longer, it is `--steps` steps."""
SLOW_PAIRS = 5
SHARES = dict(close=0.75, slow=0.17, sender=0.08)
"""Of a workload's seconds."""


@dataclass
class Mode:
    label: str
    context: Callable[[], contextlib.AbstractContextManager[Step]]
    ratios: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By the number of steps in the block that a budget recorded."""
    total_s: float = 0.0
    plain_total_s: float = 0.0
    sender: float = 0.0
    """The CPU time of the other threads, as a share of plain training's time."""
    stored: float | None = None
    """The overhead that the run itself has stored, likewise."""
    steps: int = 1

    @property
    def ratio(self) -> Ratio:
        """Of the training thread alone."""
        return weighted_medians(list(self.ratios.values()))

    def __str__(self) -> str:
        ratio = Ratio(*(value + self.sender for value in self.ratio))
        ratios = sorted(value + self.sender for group in self.ratios.values() for value in group)
        quartiles = f"{ratios[len(ratios) // 4]:.2f} to {ratios[len(ratios) * 3 // 4]:.2f}"
        own = "" if self.stored is None else f"{self.sender:8.2%}{self.stored:9.2%}"
        total = self.total_s / self.plain_total_s + self.sender
        return f"  {self.label:26}{ratio!s:27}{quartiles:18}{total:7.3f}{len(ratios):7}{own}"


HEADING = f"  {'':26}{'median [95% interval]':27}{'quartiles':18}{'totals':>7}{'pairs':>7}{'sender':>8}{'stored':>9}"


def switch(level: int = 0, timing: bool = False, checked: bool = False, costs: bool = False, **options: Any) -> None:
    tracer.configure(**dict(nodes=None, budget=None) | options)
    tracer.set_node_timing(timing)
    tracer.set_checked_mode(checked)
    tracer.set_node_costs(costs)
    tracer.set_trace_level(level)


@contextlib.contextmanager
def traced(step: Step, settings: dict[str, Any]) -> Iterator[Step]:
    core = session.current.core
    core.features.is_armed = True
    switch(**settings)
    if settings.get("costs"):
        step()  # which counts the FLOPs anew, as only a job's first step does
    yield step
    core.steps.settle(final=False)
    core.features.is_armed = False  # which removes even the hooks of level 0
    switch()


def run_block(mode: Mode, warms_up: bool) -> tuple[float, int]:
    """Seconds a step, and how many of the steps a budget recorded."""
    elapsed_s, recorded = 0.0, 0
    with mode.context() as step:
        for _ in range(2 * warms_up):
            step()
        for number in range(mode.steps):
            began = time.perf_counter()
            step()
            if mode.label in OURS and not warms_up and number == mode.steps - 1:
                session.current.core.steps.settle(final=False)  # what the next step's beginning would do
            elapsed_s += time.perf_counter() - began
            recorded += "budget" in mode.label and session.current.core.steps.current.is_sampled
    return elapsed_s / mode.steps, recorded


def take_turns(plain: Mode, modes: list[Mode], seconds: float, least: int, warms_up: bool, between: int) -> None:
    """`between` blocks of modes lie between two plain ones."""
    order, stop_at, rounds = random.Random(0), time.monotonic() + seconds, 0
    before_s = run_block(plain, warms_up)[0]
    while rounds < least or time.monotonic() < stop_at:
        rounds += 1
        turns = order.sample(modes, len(modes))
        for start in range(0, len(turns), between):
            blocks = [(mode, *run_block(mode, warms_up)) for mode in turns[start : start + between]]
            after_s = run_block(plain, warms_up)[0]
            for place, (mode, step_s, recorded) in enumerate(blocks, 1):
                plain_s = before_s + (after_s - before_s) * place / (len(blocks) + 1)
                mode.ratios[recorded].append(step_s / plain_s)
                mode.total_s, mode.plain_total_s = mode.total_s + step_s, mode.plain_total_s + plain_s
            before_s = after_s


def measure_sender(mode: Mode, seconds: float) -> range:
    """Returns the steps of the stretch."""
    steps = session.current.core.steps
    with mode.context() as step:
        step()
        first, began = steps.current.number + 1, time.perf_counter()
        others_s = time.process_time() - time.thread_time()
        while time.perf_counter() - began < seconds:
            step()
        share = (time.process_time() - time.thread_time() - others_s) / (time.perf_counter() - began)
    mode.sender = share * mode.ratio.median
    return range(first, steps.current.number + 1)


def set_blocks(modes: list[Mode], long_steps: int) -> tuple[float, bool]:
    """Warms each mode up. Returns the seconds of the first one's step, and whether its blocks are of short steps."""
    times = [min(run_block(mode, False)[0] for _ in range(3)) for mode in modes]
    is_short = times[0] < SHORT_BLOCK_S
    for mode, step_s in zip(modes, times, strict=True):
        mode.steps = max(round(SHORT_BLOCK_S / step_s), 1) if is_short else long_steps
    return times[0], is_short


def prepare(
    name: str, tools: dict[str, Any], wanted: list[str], compiled: bool = False
) -> tuple[Step, Mode, list[Mode]]:
    torch.manual_seed(0)
    model, step = WORKLOADS[name](compiled)
    modes = [Mode(label, partial(tool, model, step)) for label, tool in tools.items() if label in wanted]
    return step, Mode("plain", partial(contextlib.nullcontext, step)), modes


def time_close(name: str, args: argparse.Namespace, store: str, endpoint: str) -> list[Mode]:
    step, plain, peers = prepare(name, other_tools.CLOSE | other_tools.FLOORS, args.modes, args.compiled)
    ours = [Mode(label, partial(traced, step, OURS[label])) for label in OURS if label in args.modes]
    modes = [Mode("plain", plain.context)] * ("plain" in args.modes) + ours + peers
    if not modes:
        return []
    tracer.configure(collector=endpoint, run=name)
    switch()
    with traced(step, {}):
        step()
    plain_s, is_short = set_blocks([plain, *modes], args.steps)
    print(f"{name}: {plain_s * 1000:.1f} ms a step", flush=True)
    take_turns(plain, modes, SHARES["close"] * args.seconds, 2, is_short, between=2 if is_short else 3)
    stretches = [measure_sender(mode, SHARES["sender"] * args.seconds / len(ours)) for mode in ours]
    assert tracer.finish()
    run = analysis.open_run(store, name)
    expected = "over budget|away|compiled timing|compiled silent bugs|no FLOPs"
    assert run.notes().topic.str.match(expected).all(), list(run.notes().message)
    for mode, stretch in zip(ours, stretches, strict=True):
        rows = run.steps(steps=stretch)
        mode.stored = (rows.overhead_ns + rows.sender_ns).sum() / rows.duration_ns.sum() * mode.ratio.median
    return modes


def time_slow(name: str, args: argparse.Namespace, labels: list[str]) -> list[Mode]:
    _, plain, modes = prepare(name, other_tools.SLOW, labels)
    if modes:
        for mode in (plain, *modes):
            run_block(mode, False)
        plain.steps = max(round(SHORT_BLOCK_S / run_block(plain, False)[0]), 1)
        seconds = SHARES["slow"] * args.seconds * len(modes) / len(other_tools.SLOW)
        take_turns(plain, modes, seconds, min(SLOW_PAIRS, int(args.seconds // 20) + 1), False, between=1)
    gc.collect()
    return modes


@contextlib.contextmanager
def daemon() -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "collector", "serve", "--dir", folder, "--listen", f"ipc://{folder}/socket"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout and b"listening" in process.stdout.readline()
                yield folder, command[-1]
            finally:
                process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=200, help="for each workload (default 200)")
    parser.add_argument("--steps", type=int, default=1, help="in a block of a large workload (default 1)")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--modes", nargs="+", choices=LABELS, default=LABELS)
    parser.add_argument("--compiled", action="store_true", help="under torch.compile, without the other tools")
    parser.add_argument("--floors", action="store_true", help="only what hooks that do nothing cost")
    args = parser.parse_args()
    if args.floors:
        args.modes = ["plain", "level 0", *other_tools.FLOORS]
    if args.compiled:
        args.modes = [label for label in args.modes if label in ("plain", *OURS) and "ops" not in label]
    if "TorchLens" in args.modes and not importlib.util.find_spec("torchlens"):
        print("TorchLens is left out: it comes with nodetrace's extra `bench`")
        args.modes = [label for label in args.modes if label != "TorchLens"]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints two lines for each block
    torch.set_num_threads(1)
    with daemon() as (store, endpoint):
        table = {name: time_close(name, args, store, endpoint) for name in args.workloads}
    # Later, since these import much, and TorchLens last, since it changes torch and the model.
    try:
        for labels in (set(args.modes) - {"TorchLens"}, set(args.modes) & {"TorchLens"}):
            for name in args.workloads:
                table[name] += time_slow(name, args, list(labels))
    finally:
        for name, modes in table.items():
            print(f"\n{name}, against plain training", HEADING, *modes, sep="\n")


if __name__ == "__main__":
    main()
