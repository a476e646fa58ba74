"""The Triton kernel on a GPU: its time against `x.sum()`, or a pass through each variant for compute-sanitizer.

Prints one line of JSON for each result.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from tracer.adapters.torch import accelerator
from tracer.adapters.torch.device import launches, pools, selftest, totals

TARGETS = {torch.float32: 1.3, torch.bfloat16: 1.5}
OTHER_SIZES = [(16, 512), (64, 512), (32, 256), (32, 1024)]
"""The blocks in a chunk, and the most programs: what to try when the kernel is tuned."""


def new_launcher(place: torch.device) -> launches.Launcher:
    return launches.Launcher(place, totals.sign_table(place), torch.ones(1, dtype=torch.int32, device=place))


def device_time_ms(work: Callable[[], object], place: torch.device, calls: int) -> float:
    """Many calls are queued between two events, so that the device never waits for the host."""
    work()
    start = pools.record_event(place, accelerator.current_stream(place), is_timed=True)
    for _ in range(calls):
        work()
    end = pools.record_event(place, accelerator.current_stream(place), is_timed=True)
    end.synchronize()
    return start.elapsed_time(end) / calls


def against_sum(x: torch.Tensor, calls: int) -> dict[str, float]:
    """The median of interleaved pairs. The row is in pinned memory, as in training."""
    measure = partial(new_launcher(x.device).measure, x, None, pools.take_page(x.device, 1), 0)
    pairs = [[device_time_ms(work, x.device, calls) for work in (measure, x.sum)] for _ in range(-(-calls // 3))]
    kernel_ms = statistics.median(ours for ours, _ in pairs)
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    return dict(ratio=ratio, kernel_ms=kernel_ms, gigabytes_per_s=x.nbytes / kernel_ms / 1e6)


def time_kernel(place: torch.device, elements: int, calls: int, other_sizes: list[tuple[int, int]]) -> None:
    for dtype, target in TARGETS.items():
        x = torch.randn(elements, device=place).to(dtype)  # larger than any GPU's cache
        report(f"{dtype}, contiguous", target=target, **against_sum(x, calls))
    report(f"{x.dtype}, transposed", **against_sum(x.view(-1, 64).t(), calls))
    small, launcher, page = x[:64], new_launcher(place), pools.take_page(place, 1)
    began_s = time.perf_counter()
    for _ in range(calls):
        launcher.measure(small, None, page, 0)
    report("one launch on the host", microseconds=(time.perf_counter() - began_s) / calls * 1e6)
    for blocks, programs in other_sizes:
        launches.CHUNK, launches.MAX_PROGRAMS = blocks * totals.BLOCK, programs
        report(f"{x.dtype}, chunks of {blocks} blocks, {programs} programs", **against_sum(x, calls))


def exercise(place: torch.device, dtypes: list[torch.dtype]) -> None:
    launcher = new_launcher(place)
    for dtype in dtypes:
        for kind in selftest.Kind if dtype in launches.FLOATS else [selftest.Kind.STRIDED]:
            selftest.check(launcher, place, dtype, kind)
            report(f"{kind.value} of {dtype}", equals_torch=True)


def report(name: str, **figures: object) -> None:
    print(json.dumps(dict(name=name, **figures)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exercise", action="store_true", help="run each variant against the torch path")
    parser.add_argument(
        "--dry-run", action="store_true", help="on the CPU, with TRITON_INTERPRET=1; times mean nothing"
    )
    args = parser.parse_args()
    place = torch.device("cpu") if args.dry_run else accelerator.current()
    if args.exercise:
        exercise(place, [torch.int64] if args.dry_run else [torch.float32, torch.bfloat16, torch.int64])
    elif args.dry_run:
        time_kernel(place, 128, 1, OTHER_SIZES[:1])
    else:
        time_kernel(place, 64 << 20, 20, OTHER_SIZES)


if __name__ == "__main__":
    main()
