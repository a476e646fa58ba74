"""Step time under the tracer and its peers, against plain training. One thread trains; a real collector writes."""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch
from pairs import compare, time_block
from torch import nn
from workloads import WORKLOADS

import tracer

AGAINST_THE_HOOK = "1000 / hook"
BLOCK_S = 0.6
"""Of a timed block; long enough to hold the sender's work, which comes every 0.25 s."""


@contextlib.contextmanager
def traced(endpoint: str, switch_on: Callable[[], object]) -> Iterator[None]:
    """A run of its own for each block, so that the plain blocks have no hook, thread or busy collector beside them."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        tracer.configure(collector=endpoint)
        switch_on()
        yield
        assert tracer.finish()
    assert said.getvalue().count("tracer:") == 1, said.getvalue()


@contextlib.contextmanager
def by_hand(model: nn.Module) -> Iterator[None]:
    """The abs-sums of the same tensors, as people write it."""
    sums: list[float] = []

    def note(tensor: torch.Tensor) -> None:
        sums.append(tensor.detach().abs().sum().item())

    def on_output(module: nn.Module, args: object, output: torch.Tensor) -> None:
        note(output)
        output.register_hook(note)

    def on_model(module: nn.Module, args: object) -> None:
        for parameter in parameters:
            note(parameter)

    parameters = list(model.parameters())
    handles = [module.register_forward_hook(on_output) for module in model.modules()]
    handles += [parameter.register_hook(note) for parameter in parameters]
    handles.append(model.register_forward_pre_hook(on_model))
    yield
    for handle in handles:
        handle.remove()


def modes(model: nn.Module, endpoint: str) -> dict[str, Callable[[], contextlib.AbstractContextManager[object]]]:
    return {
        "plain": contextlib.nullcontext,
        "level 0": partial(traced, endpoint, lambda: tracer.set_trace_level(0)),
        "timing": partial(traced, endpoint, lambda: tracer.set_node_timing(True)),
        "level 1000": partial(traced, endpoint, lambda: tracer.set_trace_level(1000)),
        "checked": partial(traced, endpoint, lambda: tracer.set_checked_mode(True)),
        "1000 on ops": partial(traced, endpoint, lambda: (tracer.configure(nodes="op"), tracer.set_trace_level(1000))),
        "hook by hand": partial(by_hand, model),
        "torch.profiler": torch.profiler.profile,
        "detect_anomaly": partial(torch.autograd.set_detect_anomaly, True),
    }


@contextlib.contextmanager
def daemon() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "collector", "serve", "--dir", folder, "--listen", f"ipc://{folder}/socket"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout and b"listening" in process.stdout.readline()
                yield command[-1]
            finally:
                process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--modes", nargs="+")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"median of {args.pairs} pairs, with its 95% interval")
    with daemon() as endpoint:
        for name in args.workloads:
            torch.manual_seed(0)
            model, step = WORKLOADS[name]()
            plain_s = time_block(step, contextlib.nullcontext, 5)
            print(f"{name}: {plain_s * 1000:.1f} ms a step")
            for label, mode in modes(model, endpoint).items():
                if not args.modes or label in args.modes:
                    ratio = compare(step, mode, args.pairs, max(round(BLOCK_S / plain_s), 2))
                    print(f"  {label:16} {ratio}", flush=True)
            if not args.modes or AGAINST_THE_HOOK in args.modes:
                ours, hook = (modes(model, endpoint)[label] for label in ("level 1000", "hook by hand"))
                print(
                    f"  {AGAINST_THE_HOOK:16} {compare(step, ours, args.pairs, max(round(BLOCK_S / plain_s), 2), hook)}"
                )


if __name__ == "__main__":
    main()
