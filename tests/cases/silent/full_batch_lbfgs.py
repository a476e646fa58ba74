"""Fits a curve on one fixed batch, first with Adam and then with L-BFGS, so every step sees the same data on
purpose; nothing is wrong."""

import hashlib

import torch
from torch import nn

torch.manual_seed(28)
x = torch.linspace(-2, 2, 64).unsqueeze(1)
y = torch.sin(2 * x) + 0.05 * torch.randn_like(x)
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))


def closure():
    model.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    return loss


adam = torch.optim.Adam(model.parameters(), lr=0.03)
for _ in range(30):
    loss = closure()
    adam.step()
print(f"after Adam {loss.item():.4f}")

lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=5, history_size=10, line_search_fn="strong_wolfe")
for _ in range(15):
    loss = lbfgs.step(closure)
print(f"after L-BFGS {loss.item():.4f}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
