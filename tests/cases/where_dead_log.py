"""Regresses on log energies, guarding the log with where(); the third batch has a silent frame."""

import hashlib

import torch
from torch import nn


class LogEnergy(nn.Module):
    def forward(self, bands):
        energy = bands.square()
        level = energy.log()  # culprit
        return torch.where(energy > 0, level, -20.0)


class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Linear(8, 4, bias=False)
        self.compress = LogEnergy()
        self.head = nn.Linear(4, 1)

    def forward(self, frames):
        return self.head(self.compress(self.filters(frames)))


torch.manual_seed(0)
model = Meter()
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
recordings, ratings = torch.randn(5, 8, 8), torch.randn(5, 8, 1)
recordings[2, 4] = 0.0
for step, (frames, rating) in enumerate(zip(recordings, ratings)):
    loss = nn.functional.mse_loss(model(frames), rating)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
