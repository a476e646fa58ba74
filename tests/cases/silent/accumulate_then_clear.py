"""Sums the gradients of four small batches for each update, and clears them after the step; nothing is wrong."""

import hashlib

import torch
from torch import nn

ACCUMULATE = 4

torch.manual_seed(22)
x = torch.randn(1280, 15)
y = (x @ torch.randn(15, 4)).argmax(dim=1)
model = nn.Sequential(nn.Linear(15, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
criterion = nn.CrossEntropyLoss(label_smoothing=0.05)
for epoch in range(2):
    running = 0.0
    batches = torch.randperm(len(x)).split(20)
    for index, rows in enumerate(batches, start=1):
        loss = criterion(model(x[rows]), y[rows])
        (loss / ACCUMULATE).backward()
        running += loss.item()
        if index % ACCUMULATE == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    print(f"epoch {epoch} loss {running / len(batches):.3f}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
