"""Pools padded sequences with attention; the fourth batch has a sequence of length zero."""

import hashlib

import torch
from torch import nn


class AttentionPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1)

    def forward(self, tokens, padding):
        scores = self.score(tokens).masked_fill(padding.unsqueeze(2), float("-inf"))
        weights = scores.softmax(dim=1)  # culprit
        return (weights * tokens).sum(dim=1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = AttentionPool()
        self.head = nn.Linear(8, 3)

    def forward(self, tokens, padding):
        return self.head(self.pool(tokens, padding))


torch.manual_seed(0)
model = Classifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step, lengths in enumerate([[5, 3, 2], [4, 5, 1], [2, 2, 5], [5, 0, 3], [3, 4, 5]]):
    padding = torch.arange(5) >= torch.tensor(lengths).unsqueeze(1)
    logits = model(torch.randn(3, 5, 8), padding)
    loss = nn.functional.cross_entropy(logits, torch.randint(3, (3,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
