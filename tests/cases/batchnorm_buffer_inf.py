"""Trains a classifier that normalises raw readings; the third batch holds a 1e30 fill value.
Loss and parameters stay finite, but the running variance that evaluation uses does not."""

import hashlib

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 3)

    def forward(self, readings):
        scaled = self.norm(readings)  # culprit
        return self.head(scaled)


torch.manual_seed(0)
model = Classifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
batches = torch.randn(5, 8, 4)
batches[2, 6, 1] = 1e30
for step, readings in enumerate(batches):
    loss = nn.functional.cross_entropy(model(readings), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
