"""Gradient accumulation by hand: each micro-batch is a step, with its own loss and gradients."""

import torch
from torch import nn

import tracer

tracer.set_trace_level(1000)

MICRO_BATCHES = 3

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
inputs, targets = torch.randn(6, 4, 8), torch.randn(6, 4, 1)
for index, (x, y) in enumerate(zip(inputs, targets, strict=True), 1):
    loss = nn.functional.mse_loss(model(x), y) / MICRO_BATCHES
    loss.backward()
    if index % MICRO_BATCHES == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
