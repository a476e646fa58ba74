"""Fine-tunes a block with large weights under float16 autocast and a gradient scaler.
The inputs get louder with each batch."""

import hashlib
from collections import OrderedDict

import torch
from torch import nn


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 32)
        self.down = nn.Linear(32, 8)
        nn.init.normal_(self.up.weight, std=12.0)
        nn.init.normal_(self.down.weight, std=12.0)

    def forward(self, x):
        hidden = self.up(x).relu()
        return self.down(hidden)  # culprit


torch.manual_seed(0)
model = nn.Sequential(OrderedDict(block=FeedForward(), norm=nn.LayerNorm(8), head=nn.Linear(8, 3)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cpu", init_scale=128.0)
for step, gain in enumerate([1.0, 2.0, 4.0, 24.0, 32.0, 40.0]):
    x, labels = gain * torch.randn(8, 8), torch.randint(3, (8,))
    with torch.autocast("cpu", dtype=torch.float16):
        loss = nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
