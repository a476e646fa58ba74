"""Trains a residual block that uses in-place ReLU, dropout and addition."""

import hashlib

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)
        self.norm = nn.BatchNorm2d(2)
        self.dropout = nn.Dropout(0.2, inplace=True)
        self.relu = nn.ReLU(inplace=True)
        self.head = nn.Linear(2, 3)

    def forward(self, x):
        out = self.dropout(self.norm(self.conv(x)))
        out += x
        return self.head(self.relu(out).mean(dim=(2, 3)))


torch.manual_seed(0)
model = Residual()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(4):
    loss = nn.functional.cross_entropy(model(torch.randn(4, 2, 5, 5)), torch.randint(3, (4,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
