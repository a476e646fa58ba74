"""Healthy programs raise no alarm."""

import math

import numpy as np
import pytest
import torch
import transformers
from alarm_support import assert_quiet
from checked_support import Around
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch_support import Apply, Net, batch, train
from workloads import Residual

MASK = torch.tensor([False, True, False, True])


def written_later(x):
    unwritten = torch.full((5, 4), math.nan)
    del unwritten
    out = torch.empty(5, 4)
    out[:2], out[2:] = x[:2], x[2:]
    return out


def set_by_index(x):
    x = x.clone()
    x[:, 1] = float("-inf")
    return x.softmax(1)


def top_k(x):
    values, indices = x.topk(2)
    return torch.full_like(x, -math.inf).scatter(1, indices, values).softmax(1)


IDIOMS = {
    "masked_fill": lambda x: x.masked_fill(MASK, -math.inf).softmax(1),
    "an added mask": lambda x: (x + torch.zeros(4).masked_fill(MASK, -math.inf)).softmax(1),
    "a scaled mask": lambda x: (x.masked_fill(MASK, -math.inf) / 0.7).softmax(1),
    "the log of a mask": lambda x: (x + (~MASK).float().log()).softmax(1),
    "a mask from NumPy": lambda x: (x + torch.from_numpy(np.array([0, -np.inf, 0, 0], "f"))).softmax(1),
    "a mask set by index": set_by_index,
    "top-k gates": top_k,
    "masked maximum": lambda x: x * x.masked_fill(MASK, -math.inf).amax(1, keepdim=True),
    "masked minimum": lambda x: x * torch.where(MASK, math.inf, x).min(1, keepdim=True).values,
    "logsumexp": lambda x: x - x.masked_fill(MASK, -math.inf).logsumexp(1, keepdim=True),
    "exp of a mask": lambda x: x.masked_fill(MASK, -math.inf).exp(),
    "a discarded NaN": lambda x: [x.log().mean().item(), x][1],
    "a NaN replaced without a gradient": lambda x: x * torch.nan_to_num(x.detach().log(), 0.0),
    "a NaN that where leaves out": lambda x: x + torch.where(x > 0, x.detach().log(), 0.0),
    "a clamped Inf": lambda x: x + (x.detach() + 200).exp().clamp(max=1),
    "unwritten memory": written_later,
    "the infinity norm": lambda x: x / torch.linalg.vector_norm(x, math.inf),
    "a deliberate outer difference": lambda x: x + (x[:, 0][:, None] - x[:, 1]).mean(1, keepdim=True),
    "unsqueeze": lambda x: x + (x.sum(1).unsqueeze(1) * x.sum(1)).mean(),
    "keepdim": lambda x: x + (x.square().sum(1, keepdim=True) + x.square().sum(1) - 2 * x @ x.T).mean(),
    "a reshaped column": lambda x: x + (x.sum(1).view(-1, 1) * 2 + x.sum(1)).mean(),
    "cdist": lambda x: x + torch.cdist(x, x).mean(),
    "pdist": lambda x: x + F.pdist(x).mean(),
    "labels compared in pairs": lambda x: x * (torch.arange(5).view(5, 1).clone() == torch.arange(5)).float().mean(),
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_idioms(finished, idiom):
    train(Around(IDIOMS[idiom]), 3)
    assert_quiet(finished())


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, labels: F.mse_loss(output[~labels.isnan()], labels[~labels.isnan()]),
        lambda output, labels: ((output - labels.nan_to_num()) * ~labels.isnan()).square().mean(),
        lambda output, labels: (output - torch.where(labels.isnan(), output.detach(), labels)).square().mean(),
        lambda output, labels: (output - labels)[labels == labels].square().mean(),
    ],
)
def test_missing_labels_that_are_masked(finished, loss):
    labels = torch.from_numpy(np.array([[1, np.nan]] * 5, "f"))
    train(Net(), 3, loss=lambda output: loss(output, labels))
    assert_quiet(finished())


def test_missing_inputs_that_the_model_fills_in(finished):
    x = torch.from_numpy(np.array([[1, np.nan, 2, 3]] * 5, "f"))
    train(nn.Sequential(Apply(lambda x: torch.where(x.isnan(), 0, x)), Net()), 3, inputs=lambda: x)
    assert_quiet(finished())


SIZES = dict(vocab_size=50, pad_token_id=0, bos_token_id=1, eos_token_id=2)
LAYERS = dict(SIZES, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
T5 = dict(SIZES, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0)
FAMILIES = {
    "gpt2": ("AutoModelForCausalLM", dict(SIZES, n_embd=16, n_layer=2, n_head=2)),
    "bert": ("AutoModelForMaskedLM", LAYERS),
    "t5": ("AutoModelForSeq2SeqLM", T5),
    "llama": ("AutoModelForCausalLM", dict(LAYERS, num_key_value_heads=1)),
    "mixtral": ("AutoModelForCausalLM", dict(LAYERS, num_key_value_heads=1, num_local_experts=4)),
}


def language_model(family, attention):
    kind, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    return getattr(transformers, kind).from_config(config, attn_implementation=attention)


def padded(size, length, side):
    mask = torch.arange(length) < torch.tensor([length, 2, 3, 4][:size])[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return dict(input_ids=torch.randint(3, 50, (size, length)) * mask, attention_mask=mask.long())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", FAMILIES)
def test_language_models(finished, family, attention, autocast):
    model = language_model(family, attention).train()
    optimizer = torch.optim.AdamW(model.parameters())
    for size, length, side in [(4, 8, "right"), (4, 4, "left"), (4, 16, "right"), (2, 5, "left"), (1, 7, "right")]:
        inputs = padded(size, length, side)
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            model(**inputs, labels=labels).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    run = finished()
    assert_quiet(run)
    assert np.isfinite(run.steps().loss).all() and len(run.steps()) == 5


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "t5", "llama"])
def test_text_generation(finished, family, attention):
    model = language_model(family, attention).eval()
    for size, options in [(3, {}), (1, dict(do_sample=True, top_k=5, top_p=0.9)), (2, dict(num_beams=3))]:
        model.generate(**padded(size, 6, "left"), min_new_tokens=3, max_new_tokens=4, **options)
    assert_quiet(finished())


def test_a_resnet(finished):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), Residual(8), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    sizes = iter([8, 8, 3, 1, 8])
    train(model, 5, inputs=lambda: torch.randn(next(sizes), 3, 12, 12))
    with torch.no_grad():
        model.eval()(torch.randn(1, 3, 20, 20))
    assert_quiet(finished())


def test_an_lstm_on_packed_sequences(finished):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), nn.Linear(6, 2)

        def forward(self, inputs):
            packed = rnn.pack_padded_sequence(*inputs, batch_first=True, enforce_sorted=False)
            return self.head(rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])

    lengths = iter([[3, 5, 2], [3, 3, 1], [4], [1, 1]])
    train(Tagger(), 4, inputs=lambda: (rnn.pad_sequence(list(map(batch, sizes := next(lengths))), True), sizes))
    assert_quiet(finished())


def test_a_mixture_of_experts(finished):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(4, 6), nn.ModuleList(Net() for _ in range(6))

        def forward(self, x):
            weights, out = top_k(self.gate(x)), x.new_zeros(len(x), 2)
            for number, expert in enumerate(self.experts):
                (rows,) = torch.where(weights[:, number] > 0)
                out.index_add_(0, rows, expert(x[rows].view(-1, 4)) * weights[rows, number, None])
            return out

    sizes = iter([4, 4, 2, 1] * 5)
    train(Mixture(), 20, inputs=lambda: batch(next(sizes)))
    assert_quiet(finished())


def test_a_width_that_equals_the_batch_size_and_a_short_last_batch(finished):
    class Square(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.scale, self.norm = nn.Linear(4, 4), nn.Parameter(torch.ones(4)), nn.LayerNorm(4)

        def forward(self, x):
            gate = self.fc(x)[:, :1] * self.scale
            return self.norm(x @ self.fc.weight.view(4, 2, 2).reshape(4, 4) + gate).view(-1, 2, 2).flatten(1)

    sizes = iter([4, 4, 3, 4, 1])
    train(Square(), 5, inputs=lambda: batch(next(sizes)))
    assert_quiet(finished())


def test_a_model_that_returns_its_loss_when_it_is_given_labels(finished):
    class Either(Net):
        def forward(self, x, labels):
            return super().forward(x) if labels is None else F.mse_loss(super().forward(x), labels)

    model = Either()
    for labels in (torch.ones(5, 2), None):
        model(batch(), labels).sum().backward()
    assert_quiet(finished())


def test_a_shared_module_with_a_call_that_comes_and_goes(finished):
    model, criterion = Net(), nn.MSELoss(reduction="none")
    for step in range(4):
        output = model(batch())
        extra = criterion(output[:, 0], torch.ones(5)).mean() if step % 2 else 0
        (extra + criterion(output, torch.ones(5, 2)).mean()).backward()
    assert_quiet(finished())


def test_a_last_batch_as_long_as_a_constant_vector(finished):
    sizes, quantiles = iter([8, 8, 3]), torch.tensor([0.1, 0.5, 0.9])
    train(nn.Linear(4, 1), 3, inputs=lambda: batch(next(sizes)), loss=lambda output: (output * quantiles).sum())
    assert_quiet(finished())
