"""Steps a schedule after each batch that warms up from a rate of 0 and follows a cosine down to 0; nothing is wrong."""

import hashlib
import math

import torch
from torch import nn

STEPS, WARMUP = 60, 10


def factor(step):
    if step < WARMUP:
        return step / WARMUP
    return 0.5 * (1 + math.cos(math.pi * min(1.0, (step - WARMUP) / (STEPS - 1 - WARMUP))))


torch.manual_seed(27)
rule = torch.randn(9, 2) / 3
model = nn.Sequential(nn.Linear(9, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.05)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
for step in range(STEPS):
    x = torch.randn(32, 9)
    loss = nn.functional.smooth_l1_loss(model(x), (x @ rule).sin())
    loss.backward()
    optimizer.step()
    if step % 20 == 0 or step == STEPS - 1:
        print(f"step {step} loss {loss.item():.3f} rate {scheduler.get_last_lr()[0]:.1e}")
    scheduler.step()
    optimizer.zero_grad()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
