"""Trains a float16 regressor with a fixed loss scale; the total gradient norm overflows to Inf, so clipping zeroes
every gradient."""

import hashlib
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
SCALE = 8192.0


def clip(parameters, limit):
    if FIXED:
        norm = nn.utils.get_total_norm([p.grad.float() for p in parameters])
        nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        return norm
    return nn.utils.clip_grad_norm_(parameters, limit)  # culprit


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 8)).half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.3 / SCALE)
mixing = torch.randn(32, 8) * 1.2
for step in range(50):
    x = torch.randn(256, 32)
    loss = nn.functional.mse_loss(model(x.half()).float(), x @ mixing)
    optimizer.zero_grad()
    (loss * SCALE).backward()
    norm = clip(list(model.parameters()), 2.0 * SCALE)
    optimizer.step()
    if step % 7 == 0:
        print(f"step {step} loss {loss.item():.2f} norm {norm.item() / SCALE:.2f}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
