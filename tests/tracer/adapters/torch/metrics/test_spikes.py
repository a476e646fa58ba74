"""The batch at a spike is kept, and its worst sample is named."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import analysis
import tracer
from tracer.adapters.torch.metrics import batches, sample_losses
from tracer.core.spikes import SpikeDetector


def fit(steps, spoil=lambda step, x, y: None, accumulate=1):
    """A classifier on three clusters. Returns the batches."""
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)), []
    optimizer, centres = torch.optim.Adam(model.parameters(), 0.01), 4 * torch.randn(3, 8)
    for step in range(steps):
        y = torch.randint(3, (32,))
        x = centres[y] + torch.randn(32, 8)
        spoil(step, x, y)
        seen.append((x, y))
        F.cross_entropy(model(x), y).backward()
        if step % accumulate == accumulate - 1:
            optimizer.step()
            optimizer.zero_grad()
    return seen


def scale_one(at):
    return lambda step, x, y: at(step) and x[17].mul_(-100)


@pytest.mark.parametrize("mode", ["checked", "asked for"])
def test_one_corrupt_sample_in_500_steps(finished, mode):
    tracer.configure(keep_batches=mode == "asked for")
    tracer.set_checked_mode(mode == "checked")
    x, y = fit(500, scale_one(lambda step: step == 312))[312]
    run = finished()
    (finding,) = run.findings().itertuples()
    assert finding.step == 312 and "sample 17 of the batch" in finding.evidence
    kept = eval(finding.next_step.split()[-3], dict(run=run))
    assert (
        np.array_equal(kept["batch 0"], x) and np.array_equal(kept["target"], y) and kept["sample_loss"].argmax() == 17
    )
    assert kept["sample_loss"].mean() == pytest.approx(run.steps(steps=312).loss[0], rel=1e-5)


def test_a_wrong_label_is_found_too(finished):
    tracer.configure(keep_batches=True)
    tracer.set_trace_level(0)
    fit(300, lambda step, x, y: step == 250 and y[5].add_(1).remainder_(3), accumulate=2)
    (finding,) = finished().findings().itertuples()
    assert finding.step == 250 and "sample 5 of the batch" in finding.evidence


def test_a_nan_s_finding_gives_the_call_for_its_batch(finished):
    tracer.configure(keep_batches=True)
    tracer.set_trace_level(1000)
    fit(20, lambda step, x, y: step == 15 and x[3].fill_(torch.nan))
    run = finished()
    next_step = run.findings().set_index("kind").next_step["not_finite"]
    assert next_step.endswith("run.batch(step=15) returns the batch.")
    assert np.isnan(run.batch(step=15)["batch 0"][3]).all()


def test_no_data_is_stored_unless_it_is_asked_for(finished):
    tracer.set_trace_level(1000)
    fit(60, scale_one(lambda step: step == 50))
    run = finished()
    assert run.spikes().empty and list(run.findings().kind) == ["loss_spike"]
    with pytest.raises(analysis.NotFound, match="keep_batches=True"):
        run.batch(50)


def test_a_spike_of_the_gradient_alone(finished):
    tracer.configure(keep_batches=True)
    tracer.set_trace_level(0)
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for step in range(40):
        x = torch.randn(64, 4) * (1000 if step == 30 else 1)
        output = model(x)
        (output - output.detach()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    run = finished()
    assert run.findings()[["kind", "step"]].values.tolist() == [["gradient_spike", 30]]
    assert run.batch(30)["batch 0"].std() > 500


def test_the_limits_on_size_and_number(finished, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_BYTES", 4 * (8 * 4 + 8))
    monkeypatch.setattr(batches, "MAX_BATCHES", 2)
    tracer.configure(keep_batches=True)
    tracer.set_trace_level(0)
    seen = fit(100, scale_one(lambda step: step in (50, 70, 90)))
    run = finished()
    assert run.spikes().query("signal == 'loss'")[["step", "is_kept"]].values.tolist() == [
        [50, True],
        [70, True],
        [90, False],
    ]
    kept = run.batch(50)
    assert kept["sample_index"][0] == 17 and np.array_equal(kept["batch 0"], seen[50][0][kept["sample_index"]])
    assert len(kept["target"]) == 4 and set(run.notes().topic) == {"large batch", "many spikes"}


LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "smooth l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.3),
    "huber": lambda x, y: F.huber_loss(x, y, delta=0.3),
    "bce": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y),
    "bce with logits": F.binary_cross_entropy_with_logits,
    "by hand": lambda x, y: ((x - y) ** 2).mean(),
    "per position": lambda x, y: F.cross_entropy(x, y.argmax(1)),
    "tokens": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.argmax(2).where(y[..., 0] < 0.8, -100).flatten()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_sample_s_loss(name):
    torch.manual_seed(0)
    weight, loss = torch.randn(6, 5, 3, requires_grad=True), LOSSES[name]
    x, y = weight * 1, torch.rand(6, 5, 3)
    total = loss(x, y) / 4 + 0.1 * (weight**2).sum()
    expected = [loss(x[at : at + 1], y[at : at + 1]).item() for at in range(6)]
    assert sample_losses.find([total.grad_fn], 6).losses.tolist() == pytest.approx(expected, rel=1e-5)
    total.backward()


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_the_zigzag_of_a_gan_are_no_spikes(seed):
    random, steps = np.random.default_rng(seed), np.arange(2000)
    for values in (
        3 * np.exp(-steps / 300) + random.gamma(8, 0.02, 2000),
        3 * (steps % 2) + random.normal(0.7, 0.1, 2000),
    ):
        detector = SpikeDetector()
        assert [at for at, value in enumerate([*values, 30, 31, 0.1, np.nan, np.nan]) if detector.add(value)] == [
            2000,
            2003,
        ]


def test_the_steep_fall_at_the_start_hides_no_spike():
    values = [0.5 + 10 * 0.7**step for step in range(60)]
    detector = SpikeDetector()
    assert [at for at, value in enumerate([*values, 5.0]) if detector.add(value)] == [60]
