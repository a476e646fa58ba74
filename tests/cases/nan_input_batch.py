"""Trains a regressor on a NumPy table that has one missing reading, in row 37."""

import hashlib

import torch
from torch import nn


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(5, 16)
        self.activation = nn.Tanh()
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.activation(self.hidden(x)))


torch.manual_seed(0)
table = torch.randn(48, 6).numpy()
table[37, 2] = float("nan")
model = Regressor()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step, start in enumerate(range(0, len(table), 8)):
    x = torch.tensor(table[start : start + 8, :5])
    y = torch.tensor(table[start : start + 8, 5:])
    prediction = model(x)  # culprit
    loss = nn.functional.mse_loss(prediction, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
