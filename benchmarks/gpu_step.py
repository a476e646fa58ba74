"""GPT-2 small in bfloat16 on a GPU: step time under the tracer, against plain training. A real collector writes.

Prints one line of JSON for each result.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from overhead import OURS, daemon, switch
from pairs import Mode, compare, time_block
from torch import nn
from torch.utils._pytree import tree_leaves

import analysis
import tracer

EAGER_TARGETS = {"level 1000": 1.15, "timing": 1.05, "checked mode": 1.25, "level 1000, budget=0.01": 1.015}
COMPILED_TARGETS = {"level 1000": 1.10}
BUDGET_BLOCKS = 10
"""A budget records few steps, so its mode is timed over so many blocks at once."""


@contextlib.contextmanager
def traced(store: str, endpoint: str, settings: dict[str, Any], facts: dict[str, Any]) -> Iterator[None]:
    """`facts` gets what shows that the tracer was at work: a mode that a fault has switched off would look cheap."""
    tracer.configure(collector=endpoint)
    switch(**settings)
    yield
    opened = tracer.current_run()
    assert opened and tracer.finish()
    run = analysis.open_run(store, run=opened.id)
    facts.update(kernel=run.info.kernel, values=len(run.values()), timings=len(run.timings()))
    facts.update(notes=list(run.notes().message))


@contextlib.contextmanager
def by_hand(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Only the abs-sums of the tensors of level 1000, by someone who knows that the host must not wait for each."""
    sums: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> None:
        sums.append(torch.linalg.vector_norm(tensor.detach(), 1, dtype=torch.float32))

    def on_output(module: nn.Module, args: object, output: object) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                note(tensor)
                tensor.register_hook(note)

    def on_update(*_: object) -> None:
        for parameter in model.parameters():
            note(parameter)
            note(parameter.grad)
        torch.stack(sums).to("cpu", non_blocking=True)
        sums.clear()

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(optimizer.register_step_pre_hook(on_update))
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(on_output))
        yield


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="in a block; the host waits only after the last")
    parser.add_argument("--tokens", type=int, nargs=2, default=(16, 1024), metavar=("BATCH", "LENGTH"))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768, help="a multiple of 12")
    parser.add_argument("--vocabulary", type=int, default=50257)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--pause", action="store_true", help="after compiling, wait until standard input is closed")
    return parser.parse_args()


def main() -> None:
    args = parse_flags()
    sizes = dict(n_layer=args.layers, n_embd=args.width, vocab_size=args.vocabulary)
    config = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(args.device)
    tokens = torch.randint(config.vocab_size, args.tokens, device=args.device)
    call = torch.compile(model, backend=args.backend) if args.compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def block(steps: int = args.steps) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(args.device, torch.bfloat16):
                loss = call(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
        torch.get_device_module(args.device).synchronize()

    def report(name: str, mode: Mode, facts: dict[str, Any]) -> None:
        steps = args.steps * (BUDGET_BLOCKS if "budget" in name else 1)
        ratio = compare(partial(block, steps), mode, args.pairs, 1)
        print(json.dumps(dict(name=name, ratio=ratio.median, interval=[ratio.low, ratio.high], **facts)), flush=True)

    with daemon() as (store, endpoint):
        block(1)
        with traced(store, endpoint, OURS["level 1000"], {}):
            block(1)
        if args.pause:
            print(json.dumps(dict(name="warmed up")), flush=True)
            sys.stdin.read()
        report("plain", contextlib.nullcontext, dict(step_s=time_block(block, contextlib.nullcontext, 1) / args.steps))
        for name, target in (COMPILED_TARGETS if args.compiled else EAGER_TARGETS).items():
            facts = dict(target=target)
            report(name, partial(traced, store, endpoint, OURS[name], facts), facts)
        if not args.compiled:
            report("a hook written by hand", partial(by_hand, model, optimizer), {})
        report("torch.profiler, capturing", torch.profiler.profile, {})


if __name__ == "__main__":
    main()
