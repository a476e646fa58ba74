"""Trains a 1-D conv classifier on noisy tones; the loop never clears the gradients, so each update uses the sum of
all so far."""

import hashlib
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class ToneNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 12, 9, stride=2)
        self.head = nn.Linear(12, 3)

    def forward(self, wave):
        return self.head(self.conv(wave.unsqueeze(1)).relu().mean(dim=2))


def run_epoch(model, optimizer, batches):
    total = 0.0
    for wave, label in batches:
        loss = nn.functional.cross_entropy(model(wave), label)
        if FIXED:
            optimizer.zero_grad()
        loss.backward()  # culprit
        optimizer.step()
        total += loss.item()
    return total / len(batches)


torch.manual_seed(1)
labels = torch.randint(3, (240,))
waves = torch.sin((0.4 + 0.5 * labels[:, None]) * torch.arange(48) + 6 * torch.rand(240, 1)) + 0.5 * torch.randn(
    240, 48
)
model = ToneNet()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(4):
    batches = [(waves[rows], labels[rows]) for rows in torch.randperm(240).split(24)]
    print(f"epoch {epoch} loss {run_epoch(model, optimizer, batches):.3f}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
