"""Trains with clipped per-sample gradients from torch.func; it never calls backward()."""

import hashlib

import torch
from torch import nn
from torch.func import functional_call, grad, vmap


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(6, 16)
        self.activation = nn.Tanh()
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.activation(self.hidden(x)))


def sample_loss(weights, x, y):
    return (functional_call(model, weights, (x,)) - y).square().sum()


torch.manual_seed(0)
model = Network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(4):
    weights = {name: p.detach() for name, p in model.named_parameters()}
    grads = vmap(grad(sample_loss), in_dims=(None, 0, 0))(weights, torch.randn(8, 6), torch.randn(8, 1))
    for name, p in model.named_parameters():
        p.grad = grads[name].clamp(-1.0, 1.0).mean(dim=0)
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
