"""Twins in Flax and PyTorch, for the tests of diffing a port."""

import flax.linen as linen
import jax
import numpy as np
import torch
from torch import nn

import tracer


class FlaxNet(linen.Module):
    @linen.compact
    def __call__(self, images):
        x = linen.relu(linen.Conv(6, (3, 3))(images))
        x = linen.Dense(16)(x.reshape(len(x), -1, 6))
        hidden = linen.Dense(16)(linen.LayerNorm()(x))
        with jax.named_scope("gelu"):
            hidden = linen.gelu(hidden)
        x = x + linen.Dense(16)(hidden)
        return linen.Dense(3)(x.mean(1))


class Twin(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(inplace=True)
        self.embed, self.norm, self.gelu = nn.Linear(6, 16), nn.LayerNorm(16, eps=1e-6), nn.GELU("tanh")
        self.up, self.down, self.head = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 3)
        params = jax.tree.map(lambda array: torch.tensor(np.asarray(array)), params)
        conv, norm = params["Conv_0"], params["LayerNorm_0"]
        self.conv.load_state_dict(dict(weight=conv["kernel"].permute(3, 2, 0, 1), bias=conv["bias"]))
        self.norm.load_state_dict(dict(weight=norm["scale"], bias=norm["bias"]))
        for number, linear in enumerate([self.embed, self.up, self.down, self.head]):
            dense = params[f"Dense_{number}"]
            linear.load_state_dict(dict(weight=dense["kernel"].T, bias=dense["bias"]))

    def forward(self, images):
        x = self.embed(self.relu(self.conv(images.permute(0, 3, 1, 2))).flatten(2).mT)
        return self.head((x + self.down(self.gelu(self.up(self.norm(x))))).mean(1))


def train_flax(images, steps=3):
    """Returns the parameters that it began with."""
    model = FlaxNet()
    params = start = jax.jit(model.init)(jax.random.key(0), images)["params"]

    @tracer.jax_jit
    def train_step(params, images):
        gradients = jax.grad(lambda params: (model.apply({"params": params}, images) ** 2).mean())(params)
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients)

    tracer.set_trace_level(1000)
    for _ in range(steps):
        params = train_step(params, images)
    return start
