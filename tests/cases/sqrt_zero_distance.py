"""Trains a twin network on pairs; one pair in the fourth batch holds the same item twice."""

import hashlib

import torch
from torch import nn


class Distance(nn.Module):
    def forward(self, a, b):
        squared = (a - b).square().sum(dim=1)
        return squared.sqrt()  # culprit


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.distance = Distance()

    def forward(self, left, right):
        return self.distance(self.encoder(left), self.encoder(right))


torch.manual_seed(0)
model = Twin()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
lefts, rights = torch.randn(2, 6, 8, 6)
rights[3, 5] = lefts[3, 5]
for step, (left, right) in enumerate(zip(lefts, rights)):
    loss = model(left, right).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
