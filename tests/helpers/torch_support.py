"""Small models and loops for the PyTorch tests."""

import runpy
import time
from pathlib import Path

import pytest
import torch
from torch import nn

CASES = Path(__file__).parents[1] / "cases"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 8)
        self.act = nn.Tanh()
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.act(self.fc(x)))


class Apply(nn.Module):
    """A module around any function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@torch.library.custom_op("tests::double", mutates_args=())
def double(x: torch.Tensor, pause_s: float) -> torch.Tensor:
    time.sleep(pause_s)
    return 2 * x


double.register_fake(lambda x, pause_s: torch.empty_like(x))


def batch(size=5):
    return torch.randn(size, 4)


def sgd(*models):
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.01)


def train(model, steps=1, optimizer=None, inputs=batch, loss=lambda output: output.square().mean()):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(inputs())).backward()
        optimizer.step()
    return model


def abs_sum(tensor):
    return tensor.detach().double().abs().sum().item()


def abs_sums(run, phase, step=0):
    rows = run.values(steps=step, phase=phase).query("output == 0")
    assert rows.node.is_unique
    return dict(zip(rows.node, rows.abs_sum, strict=True))


def steps_of(run, node, phase="forward"):
    return list(run.values(nodes=node, phase=phase).query("output == 0").step)


def run_case(name):
    """Runs a program from cases/ in this process, and returns the bytes of its final parameters."""
    if name == "jit_export_each_epoch" and not hasattr(torch.jit, "save"):
        pytest.skip("this release of torch cannot save TorchScript")
    try:
        return runpy.run_path(str(CASES / f"{name}.py"), run_name="__main__")["blob"]
    finally:
        torch.use_deterministic_algorithms(False)
