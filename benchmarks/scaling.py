"""Whether the tracer's cost grows in step with the work, and what importing it, starting a run and help take."""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
MODES = {"level 1000 and timing": dict(timing=True), "ops and checked mode": dict(nodes="op", checked=True)}
IMPORT = "import time; began = time.perf_counter(); import tracer; print(time.perf_counter() - began)"


def arm(folder: str, timing: bool = False, checked: bool = False, nodes: str = "module") -> None:
    import tracer

    tracer.configure(dir=folder, nodes=nodes)
    tracer.set_trace_level(1000)
    tracer.set_node_timing(timing)
    tracer.set_checked_mode(checked)


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    began = clock()
    work()
    return clock() - began


def start(folder: str, is_called: bool) -> list[float]:
    """Wall and CPU seconds that the training thread loses to the import, the call and the first step."""
    import torch
    from workloads import transformer

    class Lit(torch.nn.Module):
        def training_step(self, layers: torch.nn.Module, x: torch.Tensor, loss: Callable) -> None:
            self.layers = layers
            loss(self.layers(x)).backward()

    step = partial(transformer()[1], None if is_called else Lit().training_step)

    def both(work: Callable[[], object]) -> tuple[float, float]:
        began = time.perf_counter(), time.thread_time()
        work()
        return time.perf_counter() - began[0], time.thread_time() - began[1]

    plain = min(both(step) for _ in range(4))
    return [spent - usual for spent, usual in zip(both(lambda: (arm(folder), step())), plain, strict=True)]


def by_nodes(folder: str, nodes: int, mode: str) -> list[list[float]]:
    """For `nodes` and ten times as many: CPU seconds that tracing adds to the first step, and to a later one."""
    from workloads import tiny

    import tracer

    models, steps = zip(*(tiny(nodes=count) for count in (2, nodes, 10 * nodes)), strict=True)
    plain = [min(seconds(step) for _ in range(5)) for step in steps]
    arm(folder, **MODES[mode])
    for at, model in enumerate(models):
        tracer.watch(model, f"model{at}")  # or a second Sequential would cost a collection of garbage
    first = [seconds(step) for step in steps]  # the smallest pays for the start
    later = [[seconds(step) for step in steps[1:]] for _ in range(7)]
    assert tracer.finish()
    return [[first[at] - plain[at], min(row[at - 1] for row in later) - plain[at]] for at in (1, 2)]


def by_steps(folder: str, steps: int) -> list[list[float]]:
    """After `steps` and ten times as many: the CPU seconds of all threads so far, and resident bytes."""
    import psutil
    from workloads import tiny

    import tracer

    step, marks = tiny(nodes=10)[1], []
    arm(folder, timing=True)
    step()
    began = time.process_time()
    for number in range(1, 10 * steps + 1):
        step()
        if number in (steps, 10 * steps):
            marks.append([time.process_time() - began, psutil.Process().memory_info().rss])
    assert tracer.finish()
    return marks


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_new_process(function: Callable[..., object], *args: object) -> list:
    with tempfile.TemporaryDirectory() as folder:
        call = json.dumps([function.__name__, folder, *args])
        return json.loads(output_of(sys.executable, __file__, "--call", call))


def spread(times: list[float]) -> str:
    return f"{median(times) * 1000:.0f} ms ({min(times) * 1000:.0f} to {max(times) * 1000:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200, help="modules of the smaller model (default 200)")
    parser.add_argument("--steps", type=int, default=1000, help="of the shorter run (default 1000)")
    parser.add_argument("--repeats", type=int, default=3, help="of each start (default 3)")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.call:
        import torch

        torch.set_num_threads(1)
        name, *arguments = json.loads(args.call)
        print(json.dumps(globals()[name](*arguments)))
        return
    for package in ("tracer", "collector", "analysis"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as pip does
    repeats = range(args.repeats)
    print("import tracer:", spread([float(output_of(sys.executable, "-c", IMPORT)) for _ in 3 * [*repeats]]))
    command = str(Path(sys.executable).with_name("collector")), "--help"
    print(
        "collector --help:", spread([seconds(lambda: output_of(*command), time.perf_counter) for _ in 3 * [*repeats]])
    )
    for is_called, label in ((True, "starting a run"), (False, "the same, if the model itself is never called")):
        wall, cpu = zip(*(in_new_process(start, is_called) for _ in repeats), strict=True)
        print(f"{label}: {spread(list(wall))}; of CPU time, {spread(list(cpu))}", flush=True)
    for mode in MODES:
        few, many = in_new_process(by_nodes, args.nodes, mode)
        for label, a, b in zip(("the first step", "a later step"), few, many, strict=True):
            print(
                f"{mode} adds to {label}: {a * 1000:,.1f} ms with {args.nodes:,} modules, "
                f"{b * 1000:,.1f} ms with {10 * args.nodes:,}; {b / a:.1f} times"
            )
    (short_s, short_bytes), (long_s, long_bytes) = in_new_process(by_steps, args.steps)
    print(
        f"{args.steps:,} steps: {short_s:.1f} s, {short_bytes / 1e6:.1f} MB; "
        f"{10 * args.steps:,}: {long_s:.1f} s, {long_bytes / 1e6:.1f} MB; {long_s / short_s:.1f} times"
    )


if __name__ == "__main__":
    main()
