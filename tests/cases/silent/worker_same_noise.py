"""Trains on randomly cut, noisy windows; each loader worker gets a copy of one generator, so workers and epochs
repeat the same batches."""

import hashlib
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

FIXED = "--fixed" in sys.argv


class Windows(Dataset):
    def __init__(self):
        self.signal = np.sin(np.arange(4000) / 5).astype("float32")
        self.random = np.random.default_rng(8)  # culprit

    def __len__(self):
        return 160

    def __getitem__(self, index):
        start = self.random.integers(len(self.signal) - 20)
        window = self.signal[start : start + 20]
        return window + 0.3 * self.random.standard_normal(20, dtype="float32"), window


def reseed(_):
    worker = get_worker_info()
    worker.dataset.random = np.random.default_rng(worker.seed)


def main():
    torch.manual_seed(8)
    loader = DataLoader(
        Windows(),
        batch_size=16,
        num_workers=2,
        worker_init_fn=reseed if FIXED else None,
        multiprocessing_context="fork",
    )
    model = nn.Sequential(nn.Linear(20, 12), nn.SiLU(), nn.Linear(12, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(4):
        for noisy, clean in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(noisy), clean)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch} loss {loss.item():.3f}")
    blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    print("RESULT", hashlib.sha256(blob).hexdigest())


if __name__ == "__main__":
    main()
