"""Trains an image denoiser; a schedule meant for epochs is stepped after each batch, so the rate is nearly 0 within
one epoch."""

import hashlib
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.PReLU(), nn.Conv2d(8, 1, 3, padding=1))

    def forward(self, image):
        return image - self.body(image)


torch.manual_seed(3)
clean = nn.functional.interpolate(torch.randn(96, 1, 3, 3), size=12, mode="bilinear")
loader = DataLoader(TensorDataset(clean + 0.5 * torch.randn_like(clean), clean), batch_size=8, shuffle=True)
model = Denoiser()
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.1)
for epoch in range(4):
    for noisy, target in loader:
        optimizer.zero_grad()
        loss = nn.functional.l1_loss(model(noisy), target)
        loss.backward()
        optimizer.step()
        if not FIXED:
            scheduler.step()  # culprit
    if FIXED:
        scheduler.step()
    print(f"epoch {epoch} loss {loss.item():.3f} rate {scheduler.get_last_lr()[0]:.0e}")

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
