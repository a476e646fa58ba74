"""`sample_leak` and `future_leak`."""

import pytest
import torch
from silent_support import assert_found, assert_healthy, class_loss, fit, mlp
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_support import Apply

import tracer

BATCH, TIME, WIDTH = 5, 12, 8


class First(nn.Module):
    """For a layer that returns a tuple."""

    def __init__(self, inner, copies=1):
        super().__init__()
        self.inner, self.copies = inner, copies

    def forward(self, x):
        return self.inner(*[x] * self.copies)[0]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(1).max(1)
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows = (choices == number).nonzero()[:, 0][:15]
            output.index_add_(0, rows, expert(tokens[rows]) * weights[rows, None])
        return output.view_as(x)


def attention(x, diagonal=1):
    hidden = torch.ones(TIME, TIME, dtype=torch.bool).triu(diagonal)
    return x + (x @ x.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ x


def along_time(layer):
    return nn.Sequential(Apply(lambda x: x.mT), layer, Apply(lambda x: x.mT[:, :TIME]))


def classify(middle, pool=lambda x: x.mean(1)):
    model = nn.Sequential(middle, Apply(pool), nn.Linear(WIDTH, 3))
    fit(model, lambda model: F.cross_entropy(model(torch.randn(BATCH, TIME, WIDTH)), torch.randint(3, (BATCH,))), 1)


def predict_tokens(middle, targets=lambda text: text[:, 1:]):
    def loss(model):
        text = torch.randint(20, (BATCH, TIME + 1))
        return F.cross_entropy(model(text[:, :-1]).flatten(0, 1), targets(text).flatten())

    fit(nn.Sequential(nn.Embedding(20, WIDTH), middle, nn.Linear(WIDTH, 20)), loss, 1)


def predict_floats(middle, distance=1):
    def loss(model):
        series = torch.randn(BATCH, TIME + distance, WIDTH)
        return (model(series[:, :-distance]) - series[:, distance:]).square().mean()

    fit(nn.Sequential(nn.Identity(), middle, nn.Linear(WIDTH, WIDTH)), loss, 1)


SAMPLE_LEAKS = {
    "attention without batch_first": (lambda: First(nn.MultiheadAttention(WIDTH, 2), 3), "0.inner"),
    "an LSTM without batch_first": (lambda: First(nn.LSTM(WIDTH, WIDTH)), "0.inner"),
    "a reshape for a transpose": (lambda: Apply(lambda x: x.reshape(TIME, BATCH, WIDTH).transpose(0, 1)), "0"),
    "a log-softmax by hand": (lambda: Apply(lambda x: x - x.exp().sum(0).log()), "0"),
    "a softmax by hand": (lambda: Apply(lambda x: x.exp() / x.exp().sum(0)), "0"),
    "a gate from the mean of the batch": (lambda: Apply(lambda x: x * x.mean((0, 1)).sigmoid()), "0"),
}
MIX_ON_PURPOSE = {
    "batch norm": lambda: along_time(nn.BatchNorm1d(WIDTH)),
    "batch norm by hand": lambda: Apply(lambda x: (x - x.mean(0)) / ((x - x.mean(0)).square().mean(0) + 1e-5).sqrt()),
    "a mean by a sum": lambda: Apply(lambda x: x - x.sum(0) / len(x)),
    "the deviation of the minibatch": lambda: Apply(lambda x: x + x.std(0).mean()),
    "mixup": lambda: Apply(lambda x: 0.7 * x + 0.3 * x[torch.arange(BATCH).roll(1)]),
    "mixup by a flip": lambda: Apply(lambda x: 0.7 * x + 0.3 * x.flip(0)),
    "experts with a capacity": Experts,
    "a global maximum for stability": lambda: Apply(lambda x: (x - x.max()).softmax(-1)),
}


@pytest.mark.parametrize("name", SAMPLE_LEAKS)
def test_sample_leak(finished, name):
    make, module = SAMPLE_LEAKS[name]
    classify(make())
    assert_found(finished, "sample_leak", "changing sample 1 of 5", module=module)


def test_a_sample_leak_behind_batch_norm_and_inside_a_checkpoint(finished):
    leak = Apply(lambda x: checkpoint(lambda x: x.softmax(0), x, use_reentrant=False))
    classify(nn.Sequential(along_time(nn.BatchNorm1d(WIDTH)), nn.Dropout(), leak))
    assert_found(finished, "sample_leak", "softmax of [5, 12, 8]", "softmax(0)", module="0.2")


def test_shifted_targets_tell_which_axis_is_the_batch_s(finished):
    predict_tokens(First(nn.GRU(WIDTH, WIDTH)))
    assert_found(finished, "sample_leak", "changing sample", module="1.inner")


@pytest.mark.parametrize("name", MIX_ON_PURPOSE)
def test_samples_that_mix_on_purpose(finished, name):
    classify(MIX_ON_PURPOSE[name]())
    assert assert_healthy(finished).notes().empty


@pytest.mark.parametrize("way", ["wrong", "batch_first", "transposed"])
def test_a_loader_that_shuffles_tells_which_axis_is_the_batch_s(finished, way):
    model = nn.Sequential(First(nn.LSTM(WIDTH, WIDTH, batch_first=way == "batch_first")), nn.Linear(WIDTH, 3))
    loader = torch.utils.data.DataLoader(torch.randn(4 * BATCH, TIME, WIDTH), BATCH, shuffle=True)
    swap = (0, 1) if way == "transposed" else (0, 0)
    fit(model, lambda model: model(next(iter(loader)).transpose(*swap)).square().mean(), 1)
    if way == "wrong":
        assert_found(finished, "sample_leak", "batch_first", module="0.inner")
    else:
        assert_healthy(finished)


def test_a_short_run_says_which_axis_it_took_for_time(finished, monkeypatch):
    monkeypatch.setenv("TRACER_STOP_AFTER", "9")
    tracer.finish()  # so that the variable is read
    tracer.set_checked_mode(True)
    model = nn.Sequential(First(nn.LSTM(WIDTH, WIDTH)), nn.Linear(WIDTH, 3))
    fit(model, lambda model: model(torch.randn(BATCH, TIME, WIDTH)).square().mean(), 1)
    assert finished().notes().message.str.contains("axis 0, so that axis was taken for time").sum() == 1


def test_time_first(finished):
    model = nn.Sequential(First(nn.LSTM(WIDTH, WIDTH)), nn.Linear(WIDTH, 3))
    fit(model, lambda model: model(torch.randn(TIME, BATCH, WIDTH)).square().mean(), 1)
    assert_healthy(finished)


@pytest.mark.parametrize(
    "pairs", [lambda z: z @ z.T, lambda z: (z @ z.T).log_softmax(1).diagonal(), lambda z: torch.cdist(z, z)]
)
def test_a_contrastive_loss_inside_the_model(finished, pairs):
    model = nn.Sequential(nn.Linear(6, 4), Apply(pairs))
    fit(model, lambda model: model(torch.randn(BATCH, 6)).square().mean(), 1)
    assert_healthy(finished)


@pytest.mark.parametrize("edges", [torch.randint(BATCH, (2, 20)), torch.rand(BATCH, BATCH)], ids=["listed", "dense"])
def test_the_nodes_of_a_graph(finished, edges):
    passing = Apply(lambda h: edges @ h if edges.is_floating_point() else h.index_add(0, edges[0], h[edges[1]]))
    model = nn.Sequential(nn.Linear(6, 4), passing, nn.Linear(4, 3))
    fit(model, lambda model: model(torch.randn(BATCH, 6)).square().mean(), 1)
    assert_healthy(finished)


FUTURE_LEAKS = {
    "a mask that is off by one": (lambda: Apply(lambda x: attention(x, diagonal=2)), "1"),
    "a centred convolution": (lambda: along_time(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)), "1.1"),
    "a two-way RNN": (lambda: First(nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)), "1.inner"),
    "a norm over time": (lambda: along_time(nn.GroupNorm(2, WIDTH)), "1.1"),
    "the second layer": (lambda: nn.Sequential(Apply(attention), Apply(lambda x: x + x.mean(1, keepdim=True))), "1.1"),
}
CAUSAL = {
    "attention": lambda: Apply(attention),
    "a convolution that is cut at the end": lambda: along_time(nn.Conv1d(WIDTH, WIDTH, 3, padding=2)),
    "an LSTM with dropout": lambda: First(nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.5)),
    "a convolution by FFT": lambda: Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x, 32, 1) ** 2, 32, 1)[:, :TIME]),
    "batch norm": lambda: along_time(nn.BatchNorm1d(WIDTH)),
    "experts": Experts,
}


@pytest.mark.parametrize("predict", [predict_tokens, predict_floats])
@pytest.mark.parametrize("name", FUTURE_LEAKS)
def test_future_leak(finished, name, predict):
    make, module = FUTURE_LEAKS[name]
    predict(make())
    assert_found(finished, "future_leak", "shifted by 1", module=module)


@pytest.mark.parametrize("predict", [predict_tokens, predict_floats])
@pytest.mark.parametrize("name", CAUSAL)
def test_causal(finished, name, predict):
    predict(CAUSAL[name]())
    assert assert_healthy(finished).notes().empty


@pytest.mark.parametrize("reach, is_leak", [(2, False), (3, True)])
def test_only_the_position_of_the_target_counts(finished, reach, is_leak):
    predict_floats(Apply(lambda x: attention(x, diagonal=reach + 1)), distance=3)
    assert_found(finished, "future_leak", "shifted by 3") if is_leak else assert_healthy(finished)


@pytest.mark.parametrize(
    "targets", [lambda text: text[:, :-1], lambda text: text[:, :-1] % 2], ids=["the same", "tags"]
)
def test_a_two_way_encoder(finished, targets):
    predict_tokens(Apply(lambda x: attention(x, diagonal=TIME)), targets)
    assert_healthy(finished)


def test_a_leak_that_comes_with_a_new_graph(finished):
    middle = Apply(torch.tanh)
    model = nn.Sequential(nn.Linear(6, 4), middle)
    optimizer = fit(model, lambda model: model(torch.randn(BATCH, 6)).square().mean(), 10)
    middle.function = lambda x: x.softmax(0)
    fit(model, lambda model: model(torch.randn(BATCH, 6)).square().mean(), 2, optimizer)
    assert_found(finished, "sample_leak", "step 11")


def test_a_probe_leaves_no_trace(finished):
    def outcome():
        torch.manual_seed(0)
        calls = []
        middle = nn.Sequential(nn.Embedding(20, WIDTH, max_norm=1.0), along_time(nn.BatchNorm1d(WIDTH)), nn.Dropout())
        model = nn.Sequential(middle, nn.ReLU(inplace=True), First(nn.MultiheadAttention(WIDTH, 2, 0.5), 3))
        middle.register_forward_hook(lambda *_: calls.append("forward"))
        middle[0].weight.register_hook(lambda _: calls.append("gradient"))
        fit(model, lambda model: model(torch.randint(20, (BATCH, TIME))).mean(1).square().mean(), 4)
        state = [
            *model.state_dict().values(),
            *(parameter.grad for parameter in model.parameters()),
            torch.get_rng_state(),
        ]
        return calls, [tensor.tolist() for tensor in state]

    checked = outcome()
    assert finished().notes().empty
    assert outcome() == checked


def test_what_cannot_be_probed_is_noted(finished):
    edges = torch.eye(BATCH).to_sparse()
    fit(nn.Sequential(nn.Linear(6, 4), Apply(lambda h: edges @ h)), lambda model: model(torch.randn(BATCH, 6)).sum(), 1)
    assert "sample_leak and future_leak were not checked" in assert_healthy(finished).notes().message.item()


def test_one_hot_inputs_and_a_loss_by_hand(finished):
    model = nn.Sequential(
        Apply(lambda ids: F.one_hot(ids, WIDTH).float()), Apply(lambda x: attention(x, TIME)), nn.Linear(WIDTH, WIDTH)
    )
    text = torch.randint(WIDTH, (BATCH, TIME + 1))
    fit(model, lambda model: -(F.one_hot(text[:, 1:], WIDTH) * model(text[:, :-1]).log_softmax(-1)).mean(), 1)
    assert_found(finished, "future_leak", "shifted by 1", module="1")


@pytest.mark.parametrize("size", [6, 16, 3])
def test_a_batch_as_large_as_a_layer_is_wide(finished, size):
    fit(mlp(nn.Softmax(0)), lambda model: class_loss(model, size), 1)
    assert_found(finished, "sample_leak", "softmax", module="1")


def test_a_leak_between_the_parts_of_a_model(finished):
    model = mlp()
    fit(model, lambda model: class_loss(lambda x: model[2](model[0](x).softmax(0))), 1)
    assert_found(finished, "sample_leak", "from softmax on", "softmax(0)")


def test_samples_that_follow_each_other_in_a_series(finished):
    states = torch.randn(33, 6)
    fit(mlp(classes=6), lambda model: F.mse_loss(model(states[:-1]), states[1:]), 1)
    assert_healthy(finished)


def test_frames_that_are_folded_into_the_batch(finished):
    fit(mlp(Apply(lambda x: x.view(3, 4, 16).cumsum(1).view(12, 16))), steps=1)
    assert_healthy(finished)


@pytest.mark.parametrize("masked", [lambda losses, mask: losses * mask[0], lambda losses, mask: losses[mask]])
def test_a_prompt_that_is_read_both_ways_has_no_loss(finished, masked):
    def prefix_attention(x):
        hidden = torch.ones(TIME, TIME, dtype=torch.bool).triu(1) & (torch.arange(TIME) > 9)
        return x + (x @ x.mT / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ x

    def loss(model):
        text = torch.randint(20, (8, TIME + 1))
        losses = F.cross_entropy(model(text[:, :-1]).mT, text[:, 1:], reduction="none")
        return masked(losses, (torch.arange(TIME) >= 9).expand(8, TIME)).mean()

    fit(nn.Sequential(nn.Embedding(20, WIDTH), Apply(prefix_attention), nn.Linear(WIDTH, 20)), loss, 1)
    assert_healthy(finished)


def test_sliding_windows_that_are_not_shuffled(finished):
    windows = torch.randn(60).unfold(0, 2 * TIME, 1)[:32, :, None]
    model = nn.Sequential(First(nn.LSTM(1, WIDTH, batch_first=True)), nn.Linear(WIDTH, 1))
    fit(model, lambda model: F.mse_loss(model(windows[:, :TIME]), windows[:, TIME:]), 1)
    assert_healthy(finished)
