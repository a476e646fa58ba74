"""The saving that fusion_candidates() predicts for its top chain, beside the one that torch.compile brings."""

import math
import statistics
from contextlib import nullcontext

import torch
from pairs import median_with_interval, time_block
from processes import scratch
from torch import nn

import analysis
import tracer


class Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Cell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.from_input, self.from_state = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)

    def forward(self, x, h, c):
        i, f, g, o = (self.from_input(x) + self.from_state(h)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


class Lstm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = Cell(width)

    def forward(self, sequence):
        h = c = torch.zeros_like(sequence[0])
        for x in sequence:
            h, c = self.cell(x, h, c)
        return h


def gelu():
    """Twelve layers with a hand-written GELU, on 16 x 64 values."""
    return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(64, 64), Gelu()))), torch.randn(16, 64)


def lstm():
    """A hand-written LSTM cell over twelve time steps, on 8 x 32 values."""
    return Lstm(32), torch.randn(12, 8, 32)


def stepper(model, x):
    def step():
        model.zero_grad()
        model(x).sum().backward()

    return step


def predict(step, store):
    tracer.configure(dir=store, nodes="op")
    tracer.set_node_timing(True)
    for _ in range(50):
        step()
    tracer.finish()
    return analysis.open_run(store).fusion_candidates().iloc[0]


def measure(eager, compiled):
    """Microseconds of the eager step, and those saved, from interleaved pairs."""
    pairs = [[1e6 * time_block(step, nullcontext, 10) for step in (eager, compiled)] for _ in range(60)]
    return statistics.median(plain for plain, _ in pairs), median_with_interval([a - b for a, b in pairs])


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(
        "| Model | Top chain | Eager step | Predicted saving | Measured saving [95% interval] |\n|---|---|---|---|---|"
    )
    for build in (gelu, lstm):
        torch.manual_seed(0)
        model, x = build()
        with scratch() as folder:
            top = predict(stepper(model, x), folder)
        eager_us, saved = measure(stepper(model, x), stepper(torch.compile(model, fullgraph=True), x))
        print(
            f"| {build.__name__} | {len(top.ops)} ops, {top.repeats} times | {eager_us:,.0f} µs "
            f"| {top.saving_ns / 1e3:,.0f} µs | {saved.median:,.0f} µs [{saved.low:,.0f}, {saved.high:,.0f}] |",
            flush=True,
        )
