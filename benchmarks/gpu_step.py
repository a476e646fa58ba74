"""GPT-2 small in bfloat16 on a GPU: step time under the tracer, against plain training. A real collector writes."""

import argparse
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from overhead import OURS, daemon, switch
from pairs import compare

import tracer


@contextlib.contextmanager
def traced(endpoint: str, settings: dict[str, Any]) -> Iterator[None]:
    tracer.configure(collector=endpoint)
    switch(**settings)
    yield
    assert tracer.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5, help="in a block; the host waits only after the last")
    parser.add_argument("--tokens", type=int, nargs=2, default=(16, 1024), metavar=("BATCH", "LENGTH"))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compiled", action="store_true")
    args = parser.parse_args()
    config = transformers.GPT2Config(n_layer=args.layers, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(args.device)
    tokens = torch.randint(config.vocab_size, args.tokens, device=args.device)
    call = torch.compile(model) if args.compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def block() -> None:
        for _ in range(args.steps):
            optimizer.zero_grad()
            with torch.autocast(args.device, torch.bfloat16):
                loss = call(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
        torch.get_device_module(args.device).synchronize()

    with daemon() as (_, endpoint):
        print(f"{'plain':26}{compare(block, contextlib.nullcontext, args.pairs, 1)}", flush=True)
        for label in ("timing", "level 1000", "checked mode"):
            print(f"{label:26}{compare(block, partial(traced, endpoint, OURS[label]), args.pairs, 1)}", flush=True)


if __name__ == "__main__":
    main()
