"""Small models for the tests of checked mode."""

from torch import nn
from torch_support import Apply


class Around(nn.Module):
    """A model that applies `function` between two layers."""

    def __init__(self, function, width=4):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.middle = Apply(function)
        self.last = nn.Linear(width, 1)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def from_step(step, faulty, healthy=lambda x: x):
    """A function that turns `faulty` at its call number `step`."""
    calls = iter(range(1 << 30))
    return lambda *args: (faulty if next(calls) >= step else healthy)(*args)
