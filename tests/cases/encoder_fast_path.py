"""Trains a head on a frozen nn.TransformerEncoder, which runs its fused nested-tensor path.
That path writes zeros at padded positions, so leaving it changes the result."""

import hashlib

import torch
from torch import nn


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, dim_feedforward=16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2).eval()
        self.head = nn.Linear(8, 3)

    def forward(self, x, padding):
        with torch.no_grad():
            features = self.encoder(x, src_key_padding_mask=padding)
        return self.head(features.mean(dim=1))


torch.manual_seed(0)
model = Probe()
optimizer = torch.optim.SGD(model.head.parameters(), lr=0.05)
padding = torch.arange(5) >= torch.tensor([[5], [3], [2], [4]])
for step in range(4):
    loss = nn.functional.cross_entropy(model(torch.randn(4, 5, 8), padding), torch.randint(3, (4,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
