"""Trains a classifier in mixed precision; gradients are clipped while still scaled, so the updates are 65,536 times
too small."""

import hashlib
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv

torch.manual_seed(2)
centres = torch.randn(5, 20)
model = nn.Sequential(nn.Linear(20, 48), nn.GELU(), nn.Linear(48, 5))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cpu")
criterion = nn.CrossEntropyLoss()
for step in range(40):
    label = torch.randint(5, (32,))
    x = centres[label] + 1.5 * torch.randn(32, 20)
    optimizer.zero_grad(set_to_none=True)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = criterion(model(x), label)
    scaler.scale(loss).backward()
    if FIXED:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # culprit
    scaler.step(optimizer)
    scaler.update()
    if step % 13 == 0:
        print(f"step {step} loss {loss.item():.3f}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
