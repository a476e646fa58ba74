"""Trains a text classifier with attention pooling; the weights are normalised over the batch, so samples affect each
other."""

import hashlib
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Pool(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)

    def forward(self, states):
        weights = self.score(states).softmax(dim=1 if FIXED else 0)  # culprit
        return (weights * states).sum(dim=1)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16)
        self.pool = Pool(16)
        self.head = nn.Linear(16, 3)

    def forward(self, tokens):
        return self.head(self.pool(self.embed(tokens)))


def make_batch(size=24, length=9):
    tokens, topic = torch.randint(3, 30, (size, length)), torch.randint(3, (size,))
    tokens[torch.arange(size), torch.randint(length, (size,))] = topic
    return tokens, topic


torch.manual_seed(6)
model = Reader()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
for step in range(45):
    tokens, topic = make_batch()
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens), topic)
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
