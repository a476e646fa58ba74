"""Fits a value function with a hand-written squared error of (N, 1) values and (N,) returns."""

import hashlib

import torch
from torch import nn


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 16)
        self.value = nn.Linear(16, 1)

    def forward(self, states):
        return self.value(self.body(states).tanh())


torch.manual_seed(0)
model = Critic()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(5):
    states = torch.randn(8, 4)
    returns = states.sum(dim=1)
    values = model(states)
    error = values - returns  # culprit
    loss = error.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
