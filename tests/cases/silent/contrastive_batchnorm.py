"""Trains an encoder with batch norm and an InfoNCE loss, which both mix the samples of a batch on purpose; nothing
is wrong."""

import hashlib

import torch
import torch.nn.functional as F
from torch import nn


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(20, 40, bias=False), nn.BatchNorm1d(40), nn.ReLU(), nn.Linear(40, 12))
        self.log_scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, first, second):
        a, b = F.normalize(self.encoder(torch.cat([first, second])), dim=1).chunk(2)
        return self.log_scale.exp() * a @ b.T


def augment(x):
    return x * (torch.rand_like(x) > 0.15) + 0.3 * torch.randn_like(x)


torch.manual_seed(24)
items = torch.randn(320, 20)
model = Contrast()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(4):
    for rows in torch.randperm(320).split(32):
        similarity = model(augment(items[rows]), augment(items[rows]))
        loss = -(similarity.log_softmax(dim=0).diagonal() + similarity.log_softmax(dim=1).diagonal()).mean() / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.3f}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
