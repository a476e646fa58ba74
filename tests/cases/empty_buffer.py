"""Unrolls a recurrent cell into a buffer from torch.empty, writing every slot before it is read.
Deterministic mode makes torch.empty return NaN, so the garbage is the same on every run."""

import hashlib

import torch
from torch import nn


class Unroller(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, series):
        history = torch.empty(series.shape[0], series.shape[1], 8)
        state = None
        for time in range(series.shape[1]):
            state = self.cell(series[:, time], state)
            history[:, time] = state
        return self.head(history)


torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
model = Unroller()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(5):
    loss = nn.functional.mse_loss(model(torch.randn(6, 4, 3)), torch.randn(6, 4, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
