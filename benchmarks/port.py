"""A port of distilgpt2 against its reference: right, and with each of five faults. Then the time for 5,000 nodes."""

import argparse
import time

import torch
from port_models import FAULTS, Port, plant, predict
from processes import scratch
from torch import nn

import analysis
import tracer

TEXT = (
    "A port computes what its reference does, under other names and often in lower precision. To see where the two "
    "part, record one batch in each, pair the layers by what they computed, and look for the place where the error "
    "jumps. Rounding builds up slowly with depth, while a fault appears at once."
)


def record(store, program, *arguments, **options):
    tracer.configure(dir=store)
    program(*arguments, **options)
    run = tracer.current_run()
    assert tracer.finish(timeout=300)
    return analysis.open_run(store, run.id)


def verdict(reference, port, expected=None):
    found = analysis.diff(reference, port, "auto", match="values")
    if not (first := found.first):
        return f"{'MISSED' if expected else 'no difference'}; largest forward {found.pairs.forward.max():.2g}"
    outcome = "found" if (first.node, first.node_b) == expected else "WRONG NODE" if expected else "FALSE ALARM"
    numbers = f"{first.difference:.2g} against {first.tolerance:.2g}"
    return f"{outcome}: {first.phase}, {first.node} = {first.node_b}, {numbers}; cause: {first.cause}"


def distilgpt2(store, depths):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    batches = [AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT, return_tensors="pt").input_ids]
    exact, rounded = (record(store, predict, model, batches, bfloat16=is_half) for is_half in (False, True))
    cases = [(fault, depth) for fault in FAULTS for depth in (depths[:1] if fault == "positions" else depths)]
    for fault, depth in [(None, 0), *cases]:
        port = Port(model)
        expected = plant(port, fault, depth) if fault else None
        full, half = (record(store, predict, port, batches, bfloat16=is_half) for is_half in (False, True))
        print(f"{fault} in layer {depth}" if fault else "the right port")
        print(f"  float32             {verdict(exact, full, expected)}")
        print(f"  port in bfloat16    {verdict(exact, half, expected)}")
        print(f"  both in bfloat16    {verdict(rounded, half, expected)}", flush=True)

    def with_tensors(model, **options):
        tracer.configure(exclude=["*.weight", "*.bias"])
        predict(model, batches, level=1_000_000, **options)

    exact = record(store, with_tensors, model)
    for fault, depth in [(None, 0), *(case for case in cases if case[0] in ("epsilon", "gelu"))]:
        port = Port(model)
        expected = plant(port, fault, depth) if fault else None
        print(f"{fault} in layer {depth}, full tensors" if fault else "the right port, full tensors")
        for label, is_half in {"float32": False, "port in bfloat16": True}.items():
            print(f"  {label:20}{verdict(exact, record(store, with_tensors, port, bfloat16=is_half), expected)}")


class Residual(nn.Sequential):
    def forward(self, x):
        return x + 0.05 * super().forward(x)


def deep_model(name, wrong_at):
    """5,001 modules that run, and 5,000 parameters."""
    torch.manual_seed(0)
    blocks = [Residual(nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh()) for _ in range(1250)]
    if wrong_at is not None:
        blocks[wrong_at][2] = nn.Sigmoid()
    tracer.set_trace_level(1000)
    tracer.watch(nn.Sequential(*blocks), name)(torch.randn(8, 16)).square().mean().backward()


def many_nodes(store):
    reference = record(store, deep_model, "Reference", None)
    for wrong_at in (None, 10):
        port = record(store, deep_model, "Port", wrong_at)
        began_at = time.monotonic()
        found = analysis.diff(reference, port, "auto", match="values")
        seconds = time.monotonic() - began_at
        right = (found.pairs.node.str.removeprefix("Reference") == found.pairs.node_b.str.removeprefix("Port")).sum()
        place = found.first and found.first.node
        print(f"{len(port.nodes()):,} nodes, {right:,} paired rightly, first difference {place}: {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["distilgpt2", "nodes"])
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 3], help="where to plant the faults")
    options = parser.parse_args()
    with scratch() as folder:
        if options.only != "nodes":
            distilgpt2(folder / "store", options.layers)
        if options.only != "distilgpt2":
            many_nodes(folder / "store")
