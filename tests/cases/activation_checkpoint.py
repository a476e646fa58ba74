"""Trains two blocks with dropout under activation checkpointing, one of each flavour."""

import hashlib

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 8)
        self.lower = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.2))
        self.upper = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.2))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = checkpoint(self.lower, self.stem(x), use_reentrant=True)
        x = checkpoint(self.upper, x, use_reentrant=False)
        return self.head(x)


torch.manual_seed(0)
model = Network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(4):
    loss = nn.functional.cross_entropy(model(torch.randn(5, 6)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
