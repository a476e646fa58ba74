"""The size of updates against a full copy, the findings on them, and the rows of frozen weights."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import Net, abs_sum, batch, sgd, train

import tracer
from tracer.adapters.torch import direct, tensors
from tracer.adapters.torch.metrics.updates import RUN, stride_for


def rms(tensor):
    return tensor.detach().double().square().mean().sqrt().item()


class Mixed(nn.Module):
    """An embedding with few rows in use, features of very unlike sizes, and a weight in another memory order."""

    def __init__(self):
        super().__init__()
        self.embedding, self.wide = nn.Embedding(5000, 128), nn.Linear(128, 1024)
        self.conv = nn.Conv2d(64, 70, 3).to(memory_format=torch.channels_last)
        self.register_buffer("sizes", torch.randn(128).mul(1.5).exp())

    def forward(self, tokens):
        return self.conv(self.wide(self.embedding(tokens) * self.sizes).view(-1, 64, 4, 4))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("path", ["kernel", "torch"])
def test_a_sample_is_within_a_tenth_of_a_full_copy(finished, monkeypatch, optimizer, path):
    if path == "torch":
        monkeypatch.setattr(direct, "sample_tensors", lambda *_: None)
    torch.manual_seed(0)
    tracer.set_trace_level(1000)
    model, expected = Mixed(), {}
    optimizer = optimizer(model.parameters(), lr=1e-3)
    for step in range(3):
        before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        train(model, optimizer=optimizer, inputs=lambda: torch.randint(5000, (256,)))
        for name, parameter in model.named_parameters():
            change = rms(parameter - before[name])
            expected[step, f"Mixed.{name}"] = pytest.approx([change, change / rms(before[name])], rel=0.1)
    rows = finished().updates()
    assert {(row.step, row.node): [row.update_rms, row.ratio] for row in rows.itertuples()} == expected


@pytest.mark.parametrize("shape", [(50257, 768), (4096, 4096), (768, 3072), (10**7,), (512, 512, 3, 3)])
def test_a_large_weight_is_not_copied(shape):
    assert stride_for(torch.Size(shape)) >= 30 * RUN


@pytest.mark.parametrize("way", ["closure", "L-BFGS", "bfloat16", "subclass"])
def test_one_row_for_each_update(finished, way):
    class Wrapped(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(0.01)
            super().step()

    tracer.set_trace_level(1000)
    model = Net().to(torch.bfloat16 if way == "bfloat16" else torch.float32)
    sgd(model)  # PyTorch now hooks SGD.step too
    kind = {"L-BFGS": torch.optim.LBFGS, "subclass": Wrapped}.get(way, torch.optim.SGD)
    optimizer, x = kind(model.parameters(), lr=0.1), batch().to(model.fc.weight.dtype)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().sum()).backward()
        return loss

    expected = []
    for _ in range(2):
        before = model.fc.weight.detach().double()
        optimizer.step(closure) if way in ("closure", "L-BFGS") else (closure(), optimizer.step())
        expected.append(rms(model.fc.weight - before))
    assert list(finished().updates(nodes="Net.fc.weight").update_rms) == pytest.approx(expected, rel=1e-4, abs=1e-9)


def test_only_recorded_steps_and_chosen_trainable_parameters_have_rows(finished):
    tracer.configure(every=2, exclude="*.head.bias")
    tracer.set_trace_level(1000)
    model = Net()
    model.fc.bias.requires_grad_(False)
    nn.init.zeros_(model.head.weight)
    train(model, 4, loss=torch.sum)
    rows = finished().updates()
    assert rows.groupby("node").step.agg(list).to_dict() == {"Net.fc.weight": [0, 2], "Net.head.weight": [0, 2]}
    assert np.isnan(rows.query("node == 'Net.head.weight'").ratio).tolist() == [True, False]


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(4, 32).requires_grad_(False), nn.Linear(32, 2)
        self.down, self.up = nn.Linear(4, 4, bias=False), nn.Linear(4, 32, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.head(torch.tanh(self.base(x) + self.up(self.down(x))))


@pytest.mark.parametrize(
    ("adapter_rate", "head_rate", "expected"),
    [
        (1e-3, 1e-3, []),
        (2e-5, 2e-5, []),
        (1e-8, 1e-3, ["slow_layer"]),
        (1e-8, 0, ["slow_layer"]),
        (1e-4, 0.3, ["fast_layer"]),
    ],
)
def test_layers_that_are_far_from_the_rest(finished, adapter_rate, head_rate, expected):
    torch.manual_seed(0)
    tracer.set_trace_level(1000)
    model = Adapted()
    model.head.requires_grad_(bool(head_rate))
    groups = [dict(params=[model.down.weight, model.up.weight]), dict(params=model.head.parameters(), lr=head_rate)]
    train(model, 30, torch.optim.Adam(groups, adapter_rate), loss=lambda y: (y - torch.randn(5, 2)).square().mean())
    run = finished()
    found = run.findings().query("kind.str.endswith('_layer')")
    assert list(found.kind) == expected
    assert list(found.node) == [
        {"slow_layer": "Adapted.up.weight", "fast_layer": "Adapted.head.weight"}[k] for k in expected
    ]
    assert "Adapted.up.weight" in [line.get_label() for line in run.plot_updates().lines]


def test_a_warm_up_that_has_only_begun_is_no_finding(finished):
    tracer.set_trace_level(1000)
    optimizer = torch.optim.Adam((model := Net()).parameters())
    for update in range(20):
        optimizer.param_groups[0]["lr"] = 1e-8 * update
        train(model, optimizer=optimizer)
    assert "slow_layer" not in set(finished().findings().kind)


def run_frozen(finished, monkeypatch, steps, change):
    """Returns the stored sums of a frozen weight, the true ones, and the steps in which it was read whole."""
    model, truth, reads = nn.Sequential(nn.Linear(4, 2048).requires_grad_(False), nn.Linear(2048, 2)), [], []
    weight, read = model[0].weight, tensors.read_plain
    monkeypatch.setattr(
        tensors, "read_plain", lambda x, *args: (x is weight and reads.append(len(truth) - 1), read(x, *args))[1]
    )
    tracer.set_trace_level(1000)
    for step in range(steps):
        change(step, weight)
        truth.append(abs_sum(weight))
        train(model, loss=lambda output: output.mean() / 1000)
    return finished().values(nodes="Sequential.0.weight").abs_sum.to_numpy(), np.array(truth), reads


def test_a_frozen_weight_keeps_its_rows_and_is_seldom_read(finished, monkeypatch):
    stored, truth, reads = run_frozen(finished, monkeypatch, 100, lambda step, weight: None)
    assert stored == pytest.approx(truth) and 4 < len(reads) < 10


@pytest.mark.parametrize(
    "change",
    [
        lambda step, weight: step == 50 and weight[1, 1].add_(100),
        lambda step, weight: step == 50 and weight.data.mul_(2),
        lambda step, weight: step == 50 and setattr(weight, "data", weight.data + 1),
        lambda step, weight: weight.data[1, 1].add_(100),
    ],
    ids=["in place", "through .data", "replaced", "one element in each step"],
)
def test_most_changes_show_at_once(finished, monkeypatch, change):
    stored, truth, _ = run_frozen(finished, monkeypatch, 60, change)
    assert stored == pytest.approx(truth)


def test_a_change_of_one_element_through_data_shows_within_32_steps(finished, monkeypatch):
    stored, truth, _ = run_frozen(
        finished, monkeypatch, 85, lambda step, weight: step == 50 and weight.data[1, 1].add_(100)
    )
    assert stored[82:] == pytest.approx(truth[82:]) and truth[82] > truth[0] + 50
