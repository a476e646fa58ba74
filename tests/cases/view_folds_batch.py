"""Trains a critic built for 8x8 images; the fourth batch is 16x16 and gets four scores per image."""

import hashlib

import torch
from torch import nn


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3, padding=1)
        self.pool = nn.AvgPool2d(4)
        self.score = nn.Linear(8, 1)

    def forward(self, images):
        features = self.pool(self.conv(images).relu())
        flat = features.view(-1, 8)  # culprit
        return self.score(flat)


torch.manual_seed(0)
model = Critic()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step, size in enumerate([8, 8, 8, 16, 8]):
    images = torch.randn(6, 1, size, size)
    loss = nn.functional.softplus(-model(images)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
