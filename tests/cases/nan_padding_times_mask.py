"""Averages series whose gaps are padded with NaN, hiding the gaps by multiplying with a mask.
The first two batches need no padding."""

import hashlib

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence


class MaskedMean(nn.Module):
    def forward(self, series, valid):
        kept = series * valid.unsqueeze(2)  # culprit
        return kept.sum(dim=1) / valid.sum(dim=1, keepdim=True)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = MaskedMean()
        self.head = nn.Linear(4, 1)

    def forward(self, series, valid):
        return self.head(self.pool(series, valid))


torch.manual_seed(0)
model = Forecaster()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step, lengths in enumerate([[6, 6, 6], [6, 6, 6], [6, 4, 6], [6, 5, 3], [6, 6, 6]]):
    items = [torch.randn(length, 4) for length in lengths]
    series = pad_sequence(items, batch_first=True, padding_value=float("nan"))
    valid = torch.arange(6) < torch.tensor(lengths).unsqueeze(1)
    loss = nn.functional.mse_loss(model(series, valid), torch.randn(3, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
