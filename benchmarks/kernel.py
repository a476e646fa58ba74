"""The statistics kernel against `x.sum()`, which is the cost of reading a tensor once. One thread each."""

import contextlib
from functools import partial

import torch
from pairs import median_with_interval, time_block

from tracer.adapters.torch.tensors import read
from tracer.core.statistics import KERNEL

TENSORS = {
    "float32, 1M": lambda: torch.randn(1 << 20),
    "float32, 16M": lambda: torch.randn(1 << 24),
    "float64, 1M": lambda: torch.randn(1 << 20).double(),
    "float16, 1M": lambda: torch.randn(1 << 20).half(),
    "bfloat16, 1M": lambda: torch.randn(1 << 20).bfloat16(),
    "float32, 1M, channels last": lambda: torch.randn(16, 64, 32, 32).to(memory_format=torch.channels_last),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"kernel {KERNEL}: median of 200 pairs, with its 95% interval")
    for label, make in TENSORS.items():
        x = make()
        seconds = partial(time_block, mode=contextlib.nullcontext, steps=3)
        ratios = [seconds(partial(read, x, 1000, 1.0, print)) / seconds(x.sum) for _ in range(200)]
        print(f"  {label:28} {median_with_interval(ratios)}")
