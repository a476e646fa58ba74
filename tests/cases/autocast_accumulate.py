"""Trains under bfloat16 autocast, accumulating two micro-batches per step, and evaluates in inference mode."""

import hashlib

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(6, 16)
        self.activation = nn.Tanh()
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.activation(self.hidden(x)))


torch.manual_seed(0)
model = Network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(4):
    optimizer.zero_grad()
    for x in torch.randn(2, 4, 6):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x), torch.randint(3, (4,))) / 2
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    with torch.inference_mode():
        confidence = model(torch.randn(9, 6)).softmax(dim=1).max().item()
    optimizer.param_groups[0]["lr"] *= 0.5 + confidence

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
