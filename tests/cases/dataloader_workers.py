"""Trains for two epochs from forked DataLoader workers that run an nn.Module as augmentation."""

import hashlib
from collections import OrderedDict

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Readings(Dataset):
    def __init__(self):
        self.rows = torch.randn(16, 6)
        self.augment = nn.Dropout(0.2)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.augment(self.rows[index]), index % 3


torch.manual_seed(0)
model = nn.Sequential(OrderedDict(hidden=nn.Linear(6, 16), activation=nn.Tanh(), head=nn.Linear(16, 3)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
loader = DataLoader(Readings(), batch_size=4, shuffle=True, num_workers=2, multiprocessing_context="fork")
for step, (x, labels) in enumerate(batch for _ in range(2) for batch in loader):
    loss = nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
