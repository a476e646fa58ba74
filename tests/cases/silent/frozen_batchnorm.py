"""Pretrains a conv net, then fine-tunes it on small batches with its batch norms frozen in eval mode on purpose;
nothing is wrong."""

import hashlib

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 8, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 12, 3, bias=False),
            nn.BatchNorm2d(12),
            nn.ReLU(),
        )
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(12, 4))

    def forward(self, images):
        return self.head(self.backbone(images).mean(dim=(2, 3)))


def fit(model, colours, steps, batch, rate):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=rate, momentum=0.9)
    for _ in range(steps):
        label = torch.randint(4, (batch,))
        loss = nn.functional.cross_entropy(model(colours[label] + torch.randn(batch, 3, 8, 8)), label)
        model.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


torch.manual_seed(23)
model = Net()
colours = torch.randn(4, 3, 1, 1)
fit(model, colours, steps=20, batch=24, rate=0.05)
for module in model.modules():
    if isinstance(module, nn.BatchNorm2d):
        module.eval().requires_grad_(False)
fit(model, colours + 0.2 * torch.randn_like(colours), steps=35, batch=6, rate=0.01)

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
