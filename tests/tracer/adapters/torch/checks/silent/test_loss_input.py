import pytest
import torch
from silent_support import assert_found, assert_healthy, fit, labelled, mlp
from torch import nn
from torch.nn import functional as F
from torch_support import Apply


def trained(last, criterion):
    def loss(model):
        x, y = labelled()
        return criterion(model(x), y)

    fit(nn.Sequential(mlp(), Apply(last)), loss, steps=3)


def binary(output, y):
    return F.binary_cross_entropy_with_logits(output[:, 0], (y == 0).float())


def by_hand(output, y):
    return (output.logsumexp(1) - output.gather(1, y[:, None])[:, 0]).mean()


def divergence(output, y):
    return F.kl_div(output, F.one_hot(y, 3) * 0.7 + 0.1, reduction="batchmean")


BUGS = {
    "a softmax by hand": (lambda x: x.exp() / x.exp().sum(1, keepdim=True), F.cross_entropy, "gets probabilities", "1"),
    "a cross-entropy by hand": (lambda x: x.softmax(1), by_hand, "gets probabilities", "1"),
    "a sigmoid twice": (torch.sigmoid, binary, "gets probabilities", "1"),
    "a sigmoid by hand": (lambda x: 1 / (1 + (-x).exp()), binary, "gets probabilities", "1"),
    "probabilities for logarithms": (lambda x: x.softmax(1), F.nll_loss, "log-probabilities gets probabilities", "1"),
    "logits for logarithms": (lambda x: x, F.nll_loss, "such as logits", ...),
    "probabilities in a divergence": (lambda x: x.softmax(1), divergence, "log-probabilities gets probabilities", "1"),
    "signs for labels": (
        lambda x: x,
        lambda x, y: F.binary_cross_entropy_with_logits(x[:, 0], y - 1.0),
        "targets",
        ...,
    ),
}
HEALTHY = {
    "log_softmax before cross-entropy": (lambda x: x.log_softmax(1), F.cross_entropy),
    "a softmax as a gate": (lambda x: x * x.softmax(1).softmax(1), F.cross_entropy),
    "logits that happen to lie between 0 and 1": (lambda x: 0.5 + x / 100, binary),
    "bounded logits": (lambda x: 30 * x.sigmoid(), F.cross_entropy),
    "a focal loss": (lambda x: (1 - x.softmax(1)) ** 2 * x.log_softmax(1), F.nll_loss),
    "the logarithm of probabilities": (lambda x: (x.softmax(1) + 1e-8).log(), F.nll_loss),
    "a divergence": (lambda x: x.log_softmax(1), divergence),
    "an entropy": (lambda x: x.softmax(1), lambda p, y: torch.xlogy(p, p).sum() + (p * p).sum()),
    "a sigmoid before the plain binary loss": (
        torch.sigmoid,
        lambda p, y: F.binary_cross_entropy(p[:, 0], (y == 0).float()),
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_bug(finished, name):
    last, criterion, words, module = BUGS[name]
    trained(last, criterion)
    assert_found(finished, "loss_input", words, module=module)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(finished, name):
    trained(*HEALTHY[name])
    assert_healthy(finished)


def test_logits_with_a_nan_raise_only_the_alarm_for_that(finished):
    trained(torch.log, F.cross_entropy)
    assert set(finished().alarms().kind) == {"nan"}
