"""Trains against a target network refreshed in turn by deepcopy, pickle and torch.save of the model."""

import copy
import hashlib
import io
import pickle
from collections import OrderedDict

import torch
from torch import nn


def through_file(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def through_pickle(module):
    return pickle.loads(pickle.dumps(module))


torch.manual_seed(0)
model = nn.Sequential(OrderedDict(hidden=nn.Linear(6, 16), activation=nn.Tanh(), head=nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step, duplicate in enumerate([copy.deepcopy, through_pickle, through_file] * 2):
    states, next_states = torch.randn(2, 8, 6)
    values = model(states)
    target = duplicate(model)
    with torch.no_grad():
        returns = 1 + 0.9 * target(next_states)
    loss = nn.functional.mse_loss(values, returns)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

blob = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
print("RESULT", hashlib.sha256(blob).hexdigest())
