"""`tracer.log`, and the scalars that a run has without any call."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch_support import Net, batch, sgd, train

import tracer


def series(run, name):
    return list(run.scalars().query("name == @name").value)


def norm_of(model):
    return math.hypot(*(parameter.grad.double().norm().item() for parameter in model.parameters()))


@pytest.mark.parametrize("level", [0, 1000])
def test_numbers_before_and_after_the_backward_pass_share_a_step(finished, level):
    tracer.set_trace_level(level)
    optimizer = sgd(model := Net())
    for step in range(4):
        loss = model(batch()).sum()
        tracer.log({"early": step})
        loss.backward()
        optimizer.step()
        tracer.log({"late": step})
    rows = finished().scalars().query("name in ('early', 'late')")
    assert len(rows) == 8 and list(rows.step) == list(rows.value)


def test_your_own_rate_is_kept_apart(finished):
    tracer.set_trace_level(0)
    train(model := Net(), 1, torch.optim.SGD(model.parameters(), 0.5))
    tracer.log({"lr": 7})
    run = finished()
    assert (series(run, "lr"), series(run, "logged/lr")) == ([0.5], [7])


def test_numbers_go_to_the_current_step(finished):
    tracer.set_trace_level(0)
    tracer.log({"before": 1})
    model = Net()
    for step in range(3):
        train(model)
        tracer.log({"val/loss": torch.tensor([step / 2], requires_grad=True) * 2})
    given = [np.float32(0.5), np.array([3]), True, Fraction(1, 4), torch.tensor(2, dtype=torch.bfloat16), -math.inf]
    tracer.log({f"kind {at}": value for at, value in enumerate(given)} | dict(nan=math.nan))
    run = finished()
    rows = run.scalars()
    assert rows.query("name == 'val/loss'")[["step", "update", "value"]].values.tolist() == [
        [0, 1, 0],
        [1, 2, 1],
        [2, 3, 2],
    ]
    assert list(rows[rows.name.str.startswith("kind")].value) == [0.5, 3, 1, 0.25, 2, -math.inf]
    assert math.isnan(*series(run, "nan")) and list(rows.query("name == 'before'").step) == [0]
    assert len(run.steps()) == 3 and run.notes().empty and len(run.scalars(engine="dask").compute()) == len(rows)


def test_it_does_nothing_while_no_run_is_armed(tmp_path, capsys):
    tracer.log({"x": 1, "y": "text"})
    assert tracer.current_run() is None and not list(tmp_path.iterdir()) and capsys.readouterr().err == ""


def test_a_run_of_only_logged_numbers_is_stored(finished):
    tracer.set_trace_level(0)
    tracer.log({"x": 1})
    assert series(finished(), "x") == [1]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"x": "high"}, "did not store 'x': it is a str"),
        ({"x": None}, "it is a NoneType"),
        ({"x": {"y": 1}}, "it is a dict"),
        ({"x": torch.ones(1000, 1000)}, "it has the shape [1000, 1000]"),
        ({"x": np.zeros(0)}, "it has the shape [0]"),
        ({"x": np.array("text")}, "cannot be read"),
        ({"x": torch.tensor(1j)}, "complex64 value cannot be read"),
        ({"x": torch.empty((), device="meta")}, "cannot be read"),
        ({"x": 10**400}, "too large"),
        ({3: 1}, "a name must be a string"),
        ({"x" * 10_000: 1}, "1 to 200 characters"),
        (0.5, "it takes a dict"),
    ],
)
def test_what_is_no_number_is_refused_once_and_training_goes_on(finished, given, words):
    tracer.set_trace_level(1)
    for _ in range(2):
        train(Net())
        tracer.log(given | dict(good=1) if isinstance(given, dict) else given)
    run = finished()
    (note,) = run.notes().message
    assert words in note and len(note) < 300 and series(run, "good") == [1, 1] * isinstance(given, dict)


def test_names_and_refusals_are_limited(finished, monkeypatch):
    monkeypatch.setattr("tracer.core.scalars.MAX_NAMES", 5)
    tracer.set_trace_level(0)
    tracer.log({f"sample {number}": number for number in range(100)})
    run = finished()
    assert len(run.scalars()) == 5 and len(run.notes()) == 21 and "Do not put the step" in run.notes().message[0]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_logging_in_a_compiled_function(finished, fullgraph):
    @torch.compile(backend="aot_eager", fullgraph=fullgraph)
    def work(x):
        tracer.log({"sum": x.sum()})
        return x * 2

    tracer.set_trace_level(0)
    tracer.step()
    assert [work(torch.full([2], x)).tolist() for x in (1.0, 2.0)] == [[2, 2], [4, 4]]
    run = finished()
    assert series(run, "sum") == ([] if fullgraph else [2, 4])
    assert any("fullgraph=True" in note for note in run.notes().message) == fullgraph


@pytest.mark.parametrize(("level", "every"), [(0, 1), (1000, 1), (1000, 4)])
def test_the_rate_is_the_one_that_each_update_used(finished, level, every):
    tracer.configure(every=every)
    tracer.set_trace_level(level)
    model = Net()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer := sgd(model), 0.5)
    for _ in range(9):
        train(model, optimizer=optimizer)
        schedule.step()
    run = finished()
    assert series(run, "lr") == [0.01 * 0.5**update for update in range(9)]
    assert list(run.scalars().query("name == 'lr'").step) == list(range(9))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (dict(weight_decay=0.1), {}, {"lr": [0, 0.1]}),
        (dict(lr=0.2), {}, {"lr/0": [0, 0.2], "lr/1": [0, 0.1]}),
        (dict(lr=0.2, name="body"), dict(name="head"), {"lr/body": [0, 0.2], "lr/head": [0, 0.1]}),
        (dict(lr=torch.tensor(0.25)), {}, {"lr/0": [0, 0.25], "lr/1": [0, 0.1]}),
    ],
)
def test_groups_are_told_apart_if_their_rates_differ(finished, first, second, expected):
    tracer.set_trace_level(0)
    model = Net()
    groups = [dict(first, params=model.fc.parameters()), dict(second, params=model.head.parameters())]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer := torch.optim.SGD(groups, 0.1), lambda update: update)
    for _ in range(2):
        train(model, optimizer=optimizer)
        schedule.step()
    assert finished().scalars().groupby("name").value.agg(list).to_dict() == expected


@pytest.mark.parametrize("level", [0, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_norm_before_and_after_clipping(finished, level, dtype):
    tracer.set_trace_level(level)
    model, before, after = Net().to(dtype), [], []
    optimizer = sgd(model)
    for most in (0.01, 1e6):
        optimizer.zero_grad()
        for _ in range(2):
            model(batch().to(dtype)).square().sum().backward()
        before.append(norm_of(model))
        clip_grad_norm_(model.parameters(), most)
        after.append(norm_of(model))
        optimizer.step()
    run = finished()
    assert series(run, "grad_norm") == pytest.approx(before, rel=1e-5)
    assert series(run, "grad_norm_clipped") == pytest.approx(after, rel=1e-5) and after[0] < before[0] / 10


@pytest.mark.parametrize("way", ["plain", "by value", "closure", "scaler", "fused scaler", "sparse", "bfloat16"])
def test_the_norm_without_a_clip_by_norm(finished, way):
    tracer.set_trace_level(1000)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=way == "sparse"), Net())
    model = model.bfloat16() if way == "bfloat16" else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=way == "fused scaler")
    scaler, expected = torch.amp.GradScaler("cpu", 64, enabled="scaler" in way), {}

    def closure():
        scaler.scale(model(torch.tensor([1, 1, 5])).square().sum()).backward()
        squares = sum(parameter.grad.to_dense().double().square().sum() for parameter in model.parameters())
        expected["grad_norm"] = squares.sqrt().item() / scaler.get_scale()

    if way == "closure":
        optimizer.step(closure)
    else:
        closure()
        if way == "by value":
            nn.utils.clip_grad_value_(model.parameters(), 0.001)
            expected["grad_norm_clipped"] = norm_of(model)
        scaler.step(optimizer)
    assert finished().scalars().set_index("name").value.drop("lr").to_dict() == pytest.approx(expected, rel=1e-5)


class WithLoss(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.net, self.wrap = Net(), wrap

    def forward(self, x):
        logits = self.net(x)
        self.last_loss = logits.square().mean()
        return self.wrap(logits, self.last_loss)


@pytest.mark.parametrize(
    ("wrap", "loss_of", "is_known"),
    [
        (lambda logits, loss: dict(loss=loss, logits=logits), lambda output: output["loss"], True),
        (lambda logits, loss: (logits.mean(), loss), lambda output: output[1] / 4, True),
        (lambda logits, loss: (logits, loss), lambda output: output[0].sum() + output[1], False),
        (lambda logits, loss: logits, lambda output: nn.MSELoss()(output, 0 * output.detach()), True),
    ],
    ids=["by name", "as in training", "an auxiliary loss", "a loss module"],
)
def test_the_loss_in_evaluation(finished, wrap, loss_of, is_known):
    tracer.set_trace_level(1)
    model, expected = train(WithLoss(wrap), 2, loss=loss_of).eval(), []
    with torch.no_grad():
        for _ in range(2):
            loss_of(model(batch()))
            expected.append(model.last_loss.item())
    rows = finished().scalars().query("name.str.startswith('eval_loss')")
    assert list(rows.value) == pytest.approx(expected * is_known) and list(rows.step) == [2, 3] * is_known
