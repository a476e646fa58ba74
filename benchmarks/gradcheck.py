"""Time and memory of gradcheck on a large input, beside one forward and backward pass and torch.autograd.gradcheck.

Each figure comes from a process of its own. Memory is the peak of the resident set, from before the input is made.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil
from processes import peak_bytes

METHODS = ("forward and backward", "tracer.gradcheck", "torch, fast mode", "torch, slow mode")
CASES = [("right", "float64"), ("right", "float32"), ("wrong", "float64"), ("wrong", "float32")]
ALLOWED_BYTES = 1 << 30
"""PyTorch's slow mode builds the Jacobian, which takes terabytes; so does its fast mode, to describe a failure."""


def measure(method, case, dtype, elements):
    import torch

    import tracer

    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, upstream):
            (x,) = ctx.saved_tensors
            gate = x.sigmoid()
            return upstream * gate * (1 + x * ((1 if case == "right" else 1.01) - gate))

    def run(size):
        x = torch.randn(size // 10, 10, dtype=getattr(torch, dtype), requires_grad=True)
        try:
            if method == METHODS[0]:
                return Swish.apply(x).sum().backward()
            if method == METHODS[1]:
                return {True: "right", False: "wrong", None: "undecided"}[tracer.gradcheck(Swish.apply, x).ok]
            torch.autograd.gradcheck(Swish.apply, x, fast_mode=method == METHODS[2])
        except RuntimeError as error:
            return f"out of memory, with {ALLOWED_BYTES >> 30} GiB to use" if "allocate" in str(error) else "wrong"
        return "right"

    torch.manual_seed(0)
    run(20)  # imports
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ALLOWED_BYTES,) * 2)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before_bytes, began_at = psutil.Process().memory_info().rss, time.perf_counter()
    verdict = run(elements)
    return time.perf_counter() - began_at, peak_bytes(os.getpid()) - before_bytes, verdict or ""


def in_process(*arguments, **variables):
    env = os.environ | dict(OMP_NUM_THREADS="1", **variables)
    command = [sys.executable, "-W", "ignore", __file__, "--one", json.dumps(arguments)]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=1_000_000)
    parser.add_argument("--without-torch", action="store_true", help="leave out torch.autograd.gradcheck")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one)))
        sys.exit()
    for case, dtype in CASES:
        print(f"a {case} gradient, {options.elements:,} elements of {dtype}")
        for method in METHODS[:2] if options.without_torch else METHODS:
            arguments = method, case, dtype, options.elements
            seconds, _, verdict = in_process(*arguments)
            # Freed tensors go back to the system at once, which is slow, so that the resident set is what is in use.
            memory_bytes = in_process(*arguments, MALLOC_MMAP_THRESHOLD_="131072")[1]
            if method == METHODS[0]:
                plain_bytes = memory_bytes
            memory = f"{memory_bytes / 1e6:7.1f} MB {memory_bytes / max(plain_bytes, 1):5.1f}x"
            print(f"  {method:22} {seconds:7.2f} s {memory}  {verdict}", flush=True)
