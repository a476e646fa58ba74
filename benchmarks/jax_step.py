"""A Flax transformer's step under `tracer.jax_jit`, against `jax.jit`, and the time to compile each."""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import pairs

import tracer

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from flax_transformer import Transformer, batches, training

MODES = {
    "level 0": {},
    "level 1": dict(level=1),
    "level 1000": dict(level=1000),
    "timing": dict(timing=True),
    "checked": dict(checked=True),
    "level 1000, ops": dict(level=1000, nodes="op"),
    "level 1000, without the kernel": dict(level=1000, kernel=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", metavar="MODE", help=f"any of {list(MODES)}")
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: CPU time, and not the clock's")
    options = parser.parse_args()
    if unknown := set(options.modes) - set(MODES):
        parser.error(f"{sorted(unknown)} are no modes: there are {list(MODES)}")
    if options.cpu_time:
        time.perf_counter = time.process_time

    # The size of `transformer` in workloads.py.
    tokens = jax.numpy.asarray(next(batches(1, words=1000, size=4, length=129)))
    state, train_step = training(Transformer(words=1000, width=256, depth=4), tokens, rate=1e-5)
    current = plain = jax.jit(train_step, donate_argnums=0)

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(current(state, tokens))[0]

    @contextlib.contextmanager
    def mode(function, level=0, timing=False, checked=False, nodes="module", kernel=True) -> Iterator[None]:
        nonlocal current
        from tracer.adapters.jax import measuring

        suits_kernel, current = measuring.suits_kernel, function
        measuring.suits_kernel = suits_kernel if kernel else lambda arguments: False  # as on an accelerator
        tracer.configure(nodes=nodes)
        tracer.set_trace_level(level)
        tracer.set_node_timing(timing)
        tracer.set_checked_mode(checked)
        yield
        tracer.set_trace_level(0)
        measuring.suits_kernel, current = suits_kernel, plain

    def first_call_s() -> float:
        began = time.perf_counter()
        step()
        return time.perf_counter() - began

    print(f"jax {jax.__version__}; plain: first call {first_call_s():.1f} s", end=", ")
    print(f"a step {pairs.time_block(step, contextlib.nullcontext, 10) * 1e3:.0f} ms")
    with tempfile.TemporaryDirectory() as directory:
        tracer.configure(dir=directory)
        for name in options.modes or MODES:
            # A new function, so that its first call shares no trace with an earlier one.
            traced = tracer.jax_jit(lambda state, tokens: train_step(state, tokens), donate_argnums=0)
            with mode(traced, **MODES[name]):
                first_s = first_call_s()
            ratio = pairs.compare(step, lambda f=traced, n=name: mode(f, **MODES[n]), options.pairs, options.steps)
            print(f"{name:32}{ratio}   first call {first_s:.1f} s", flush=True)
        tracer.finish()


if __name__ == "__main__":
    main()
