"""Trains a small decoder with the usual additive causal mask of zeros and -inf."""

import hashlib

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.softmax = nn.Softmax(dim=2)

    def forward(self, x, mask):
        query, key, value = self.qkv(x).chunk(3, dim=2)
        return self.softmax(query @ key.mT / 8**0.5 + mask) @ value


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.attention = Attention()
        self.head = nn.Linear(8, 12)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.attention(self.embedding(tokens), mask))


torch.manual_seed(0)
model = Decoder()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step, text in enumerate(torch.randint(12, (5, 4, 7))):
    loss = nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
