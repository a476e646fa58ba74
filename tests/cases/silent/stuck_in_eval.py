"""Trains a net with batch norm and dropout; validation leaves it in eval mode, and the training goes on that way."""

import hashlib
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(14, 32)
        self.norm = nn.BatchNorm1d(32)
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.drop(self.norm(self.hidden(x)).relu()))


@torch.no_grad()
def validate(model, x, y):
    model.eval()  # culprit
    accuracy = (model(x).argmax(dim=1) == y).float().mean().item()
    if FIXED:
        model.train()
    return accuracy


torch.manual_seed(4)
features = torch.randn(600, 14)
classes = (features @ torch.randn(14, 4)).argmax(dim=1)
model = Scorer()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model.train()
for step in range(1, 49):
    rows = torch.randint(500, (32,))
    loss = nn.functional.cross_entropy(model(features[rows]), classes[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 12 == 0:
        accuracy = validate(model, features[500:], classes[500:])
        print(f"step {step} accuracy {accuracy:.2f} batches seen by the norm {model.norm.num_batches_tracked.item()}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
