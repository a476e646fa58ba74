"""Trains a classifier that ends in a softmax with cross-entropy, which applies another, so the loss cannot fall
below 1.04."""

import hashlib
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Classifier(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 24), nn.Tanh(), nn.Linear(24, classes))
        self.output = nn.Identity() if FIXED else nn.Softmax(dim=1)

    def forward(self, x):
        return self.output(self.layers(x))  # culprit


torch.manual_seed(5)
labels = torch.arange(6).repeat(50)
points = 1.5 * torch.randn(6, 10)[labels] + torch.randn(300, 10)
model = Classifier(10, 6)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.005)
for epoch in range(4):
    for rows in torch.randperm(300).chunk(10):
        loss = criterion(model(points[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"epoch {epoch} loss {loss.item():.3f}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
