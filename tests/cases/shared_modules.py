"""Trains a model that applies one block three times, under two names, and ties its embeddings."""

import hashlib

import torch
from torch import nn


class Recycler(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.first = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        self.again = self.first
        self.head = nn.Linear(8, 12, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.first(self.embedding(tokens))
        for _ in range(2):
            x = x + self.again(x)
        return self.head(x)


torch.manual_seed(0)
model = Recycler()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(4):
    loss = nn.functional.cross_entropy(model(torch.randint(12, (6,))), torch.randint(12, (6,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
