"""Trains a model under torch.compile with fullgraph=True, so that any graph break is an error."""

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
compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(4):
    loss = nn.functional.cross_entropy(compiled(torch.randn(8, 6)), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
