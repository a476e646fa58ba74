"""Trains a next-token model on random text; its attention has no causal mask, so each position can read its own
label."""

import hashlib
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
VOCAB, LENGTH, WIDTH = 12, 8, 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, WIDTH // 2)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=FIXED)  # culprit
        return self.out(mixed.transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.attention = Attention()
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position
        return self.head(self.norm(x + self.attention(x)))


torch.manual_seed(7)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(60):
    text = torch.randint(VOCAB, (48, LENGTH + 1))
    logits = model(text[:, :-1])
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.3f}, chance is 2.485")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
