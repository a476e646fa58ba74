"""Level 1000 on a LoRA fine-tune of distilgpt2, with frozen weights read in every step and with their rows reused."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from unittest import mock

import peft
import torch
import transformers
from overhead import switch
from pairs import compare

import tracer


@contextlib.contextmanager
def level_1000(reuses: bool) -> Iterator[None]:
    never = mock.patch("tracer.adapters.torch.parameters.LEAST_ELEMENTS", sys.maxsize)
    with contextlib.nullcontext() if reuses else never:
        switch(level=1000)
        yield
        switch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    torch.set_num_threads(1)
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)).train()
    optimizer = torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)
    tokens = torch.randint(50_000, (1, args.tokens))

    def step() -> None:
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    with tempfile.TemporaryDirectory() as store:
        tracer.configure(dir=store)
        with level_1000(reuses=True):  # frozen weights are read more often in a run's first steps
            for _ in range(20):
                step()
        for label, reuses in [("read in every step", False), ("rows reused", True)]:
            print(f"{label}: {compare(step, partial(level_1000, reuses), args.pairs, 1)}", flush=True)
        tracer.finish()


if __name__ == "__main__":
    main()
