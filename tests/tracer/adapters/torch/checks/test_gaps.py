"""Padding: left out of statistics, harmless while it stays put, and named where it leaks."""

import math

import numpy as np
import pytest
import torch
from alarm_support import assert_quiet, only_alarm
from torch import nn
from torch.nn import functional as F
from torch_support import abs_sum, abs_sums, sgd

import tracer
from tracer import mark_gaps

WIDTH = 6


class Attention(nn.Module):
    def __init__(self, masking):
        super().__init__()
        self.qkv, self.masking = nn.Linear(WIDTH, 3 * WIDTH), masking

    def forward(self, x, real):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT
        if self.masking == "boolean":
            scores = scores.masked_fill(~real[:, None], -math.inf)
        elif self.masking == "additive":
            scores = scores + (1 - real[:, None].float()) * -1e9
        return scores.softmax(-1) @ v


class Recurrent(nn.Module):
    def __init__(self, two_way):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH // (1 + two_way), batch_first=True, bidirectional=two_way)

    def forward(self, x, real):
        return self.gru(x)[0]


class AlongTime(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, real):
        return self.layer(x.mT).mT


class Mean(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.masked = masked

    def forward(self, x, real):
        if self.masked:
            return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        return x.mean(1)


class Tagger(nn.Module):
    def __init__(self, mix, tokens):
        super().__init__()
        self.embed = nn.Embedding(20, WIDTH) if tokens else nn.Linear(3, WIDTH)
        self.mix, self.head = mix, nn.Linear(WIDTH, 2)

    def forward(self, x, real):
        return self.head(self.mix(self.embed(x).tanh(), real))


LEAKY = {
    "unmasked attention": (lambda: Attention(None), "mix"),
    "an unpacked two-way GRU": (lambda: Recurrent(True), "mix.gru"),
    "batch norm": (lambda: AlongTime(nn.BatchNorm1d(WIDTH)), "mix.layer"),
    "a plain mean": (lambda: Mean(False), "mix"),
    "a convolution": (lambda: AlongTime(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)), "mix.layer"),
}
SOUND = {
    "attention with a boolean mask": lambda: Attention("boolean"),
    "attention with an additive mask": lambda: Attention("additive"),
    "a masked mean": lambda: Mean(True),
    "a one-way GRU": lambda: Recurrent(False),
}
LENGTHS = [[5, 2, 3, 4], [7, 7, 1, 2], [3, 2]]
SQUARE = [[6, 2, 3, 4, 5, 1]] * 2  # batch, time and width are all one size


def fit(mix, tokens, batches=LENGTHS):
    model = Tagger(mix, tokens)
    for lengths in map(torch.tensor, batches):
        real = torch.arange(lengths.max()) < lengths[:, None]
        x = torch.randint(20, real.shape) if tokens else torch.randn(*real.shape, 3)
        output = model(mark_gaps(x, lengths if tokens else real), real)
        (output[real] if output.dim() == 3 else output).square().mean().backward()
        sgd(model).step()


@pytest.mark.parametrize("batches", [LENGTHS, SQUARE], ids=["ragged", "square"])
@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "floats"])
class TestNineModels:
    @pytest.mark.parametrize("name", LEAKY)
    def test_a_leak_is_named(self, finished, name, tokens, batches):
        fit(LEAKY[name][0](), tokens, batches)
        alarm = only_alarm(finished())
        assert (alarm.kind, alarm.step, alarm.module) == ("gap", 0, LEAKY[name][1]) and alarm.file == __file__

    @pytest.mark.parametrize("name", SOUND)
    def test_a_sound_model_is_quiet(self, finished, name, tokens, batches):
        fit(SOUND[name](), tokens, batches)
        run = finished()
        assert_quiet(run)
        assert run.notes().empty


def test_a_loss_that_counts_the_padding(finished):
    model, ids = nn.Sequential(nn.Embedding(20, WIDTH), nn.Linear(WIDTH, 20)), torch.randint(20, (3, 5))
    F.cross_entropy(model(mark_gaps(ids, [5, 2, 3])).flatten(0, 1), ids.flatten()).backward()
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.node) == ("gap", "/nll_loss")


def test_a_first_layer_that_leaks(finished):
    model = AlongTime(nn.Conv1d(3, 2, 3, padding=1))
    real = torch.arange(5) < torch.tensor([[5], [2]])
    model(mark_gaps(torch.randn(2, 5, 3), real), real)[real].sum().backward()
    assert only_alarm(finished()).node == "AlongTime.layer/conv1d"


def test_time_first(finished):
    model = nn.GRU(3, 4, bidirectional=True)
    real = torch.arange(5)[:, None] < torch.tensor([5, 2])
    model(mark_gaps(torch.randn(5, 2, 3), [5, 2], batch_first=False))[0][real].sum().backward()
    assert only_alarm(finished()).kind == "gap"


def test_statistics_leave_the_padding_out(finished):
    tracer.set_trace_level(1000)
    model, real = nn.Linear(3, 4), torch.arange(5) < torch.tensor([[5], [2]])
    output = model(mark_gaps(torch.randn(2, 5, 3), real))
    output[real].sum().backward()
    unmarked = model(torch.randn(2, 5, 3))
    run = finished()
    assert abs_sums(run, "forward")["Linear"] == pytest.approx(abs_sum(output[real]))
    assert abs_sums(run, "forward", step=1)["Linear"] == pytest.approx(abs_sum(unmarked))
    assert list(run.values(nodes="Linear").numel) == [28, 28, 40] and run.values(nodes="Linear").zero_count.sum() == 0


def test_a_nan_that_stays_in_the_gaps_is_harmless_and_inference_is_not_checked_for_leaks(finished):
    x = torch.from_numpy(np.ones((2, 5, 3), "f"))
    x.numpy()[1, 2:] = np.nan
    with torch.no_grad():
        assert nn.Linear(3, 4).eval()(mark_gaps(x, [5, 2])).isnan().any()
    run = finished()
    assert_quiet(run)
    assert list(run.notes().topic) == ["leaks not checked"]


def test_a_nan_that_leaves_the_gaps_is_not(finished):
    x = torch.from_numpy(np.ones((2, 5, 3), "f"))
    x.numpy()[1, 2:] = np.nan
    with torch.no_grad():
        Tagger(Mean(True), False).eval()(mark_gaps(x, [5, 2]), ~x.isnan().any(2))
    assert only_alarm(finished()).kind == "nan"


@pytest.mark.parametrize(
    ("x", "lengths", "words"),
    [
        (torch.ones(4), [1], "needs a batch axis and a time axis"),
        (torch.ones(2, 5), [1, 2, 3], "takes 2 lengths or a mask of shape"),
        (torch.ones(2, 5), [1, 6], "from 0 to 5"),
        (torch.ones(2, 5), torch.full((2, 5), -math.inf), "true .or 1. at real positions"),
    ],
)
def test_bad_arguments(x, lengths, words):
    with pytest.raises(ValueError, match=words):
        mark_gaps(x, lengths)


@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_a_language_model_s_shifted_loss(finished, ignore_index):
    model, real = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), torch.arange(6) < torch.tensor([[6], [2], [4]])
    ids = mark_gaps(torch.randint(1, 9, (3, 6)) * real, real)
    F.cross_entropy(model(ids[:, :-1]).reshape(-1, 9), ids[:, 1:].reshape(-1), ignore_index=ignore_index).backward()
    assert list(finished().alarms().node) == ["/nll_loss"] * bool(ignore_index)


def test_the_last_position_of_a_padded_batch(finished):
    rnn, head = nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 2)
    last = rnn(mark_gaps(torch.randn(2, 5, 3), [5, 2]))[0][:, -1]
    head(last).sum().backward()
    alarm = only_alarm(finished())
    assert alarm.op == "select" and alarm.code.startswith("last =")


def test_a_batch_that_is_normalised_in_place_after_its_mark(finished):
    x = mark_gaps(torch.randn(2, 5, 3), [5, 2])
    x -= 0.5
    nn.Linear(3, 4)(x).mean().backward()
    assert only_alarm(finished()).node == "/mean"
