"""Trains a tagger with Adam; its float16 embedding table is unfrozen after two batches."""

import hashlib

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8, dtype=torch.float16)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).float())


torch.manual_seed(0)
model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
for step in range(5):
    model.embedding.requires_grad_(step >= 2)
    tokens, tags = torch.randint(20, (8,)), torch.randint(3, (8,))
    loss = nn.functional.cross_entropy(model(tokens), tags)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # culprit

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
