import copy

import pytest
import torch
from silent_support import assert_found, assert_healthy, class_loss, fit, labelled, mlp
from torch import nn
from torch.nn import functional as F
from torch_support import Apply


class Centre(nn.Module):
    def __init__(self, heeds_mode):
        super().__init__()
        self.heeds_mode = heeds_mode
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        if self.training or not self.heeds_mode:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


def validated(model, before=nn.Module.eval, after=nn.Module.train, context=torch.no_grad):
    optimizer = None
    for _ in range(2):
        optimizer = fit(model, steps=4, optimizer=optimizer)
        before(model)
        x, y = labelled()
        with context():
            (model(x).argmax(1) == y).sum()  # validation
        after(model)


@pytest.mark.parametrize("layer", [nn.Dropout(0.2), Centre(True)], ids=["dropout", "own statistics"])
def test_training_goes_on_in_eval_mode(finished, layer):
    validated(mlp(copy.deepcopy(layer)), after=lambda model: None)
    assert_found(finished, "mode", "is still in eval mode")


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [nn.Dropout, lambda: nn.BatchNorm1d(16)], ids=["dropout", "batch norm"])
def test_evaluation_in_train_mode(finished, make, context):
    validated(mlp(make()), before=lambda model: None, context=context)
    assert_found(finished, "mode", "evaluated in train mode", "# validation")


@pytest.mark.parametrize(
    "dropout",
    [
        lambda x: F.dropout(x, 0.2),
        lambda x: x * (torch.rand_like(x) > 0.2).float() / 0.8,
        lambda x: F.scaled_dot_product_attention(*[x.view(-1, 1, 4, 4)] * 3, dropout_p=0.2).flatten(1),
        lambda x: nn.Dropout(0.2)(x),
    ],
    ids=["functional", "by hand", "in attention", "made in forward"],
)
def test_dropout_that_ignores_the_mode(finished, dropout):
    validated(mlp(Apply(dropout)))
    assert_found(finished, "mode", "evaluation is random", "lambda x", module="1")


def test_statistics_that_ignore_the_mode(finished):
    validated(mlp(Centre(False)))
    assert_found(finished, "mode", "1.mean has changed", module="1")


def test_batch_norm_is_frozen_again_after_each_validation(finished):
    validated(mlp(nn.BatchNorm1d(16)), after=lambda model: model.train()[1].eval())
    assert_healthy(finished)


def test_the_mode_makes_no_difference(finished):
    validated(mlp(), after=lambda model: None)
    assert_healthy(finished)


def test_a_latent_is_sampled_in_evaluation(finished):
    validated(mlp(Apply(lambda x: x + x.exp() * torch.randn_like(x)), nn.Dropout()))
    assert_healthy(finished)


def test_a_teacher_in_train_mode_gives_the_targets(finished):
    teacher = mlp(nn.BatchNorm1d(16), nn.Dropout())

    def loss(student):
        x, _ = labelled()
        with torch.no_grad():
            targets = teacher(x).argmax(1)
        return F.cross_entropy(student(x), targets)

    fit(mlp(), loss)
    assert_healthy(finished)


def test_monte_carlo_dropout_and_new_statistics_for_batch_norm(finished):
    model = mlp(nn.BatchNorm1d(16), nn.Dropout())
    optimizer = fit(model)
    x, _ = labelled()
    with torch.no_grad():
        torch.stack([model(x) for _ in range(8)]).mean(0).argmax(1)
    fit(model, optimizer=optimizer)
    torch.optim.swa_utils.update_bn([labelled() for _ in range(3)], model)
    assert_healthy(finished)


def test_adversarial_examples_are_made_in_eval_mode(finished):
    model = mlp(nn.Dropout())

    def loss(model):
        with torch.no_grad():
            model.eval()(labelled()[0])
        torch.autograd.grad(class_loss(model), model[0].weight)
        return class_loss(model.train())

    fit(model, loss, steps=8)
    assert_healthy(finished)


def test_only_the_model_s_own_flag_is_set_back(finished):
    validated(mlp(nn.Dropout()), after=lambda model: setattr(model, "training", True))
    assert_found(finished, "mode", "is still in eval mode")


def test_a_second_phase_trains_in_eval_mode_on_purpose(finished):
    model = mlp(nn.BatchNorm1d(16))
    fit(model)
    validated(model.eval(), after=lambda model: None)
    assert_healthy(finished)


def test_losses_without_gradients_choose_the_samples_to_train_on(finished):
    def loss(model):
        x, y = labelled()
        with torch.no_grad():
            easy = F.cross_entropy(model(x), y, reduction="none").numpy().argsort()[:8].tolist()
        return F.cross_entropy(model(x[easy]), y[easy])

    fit(mlp(nn.Dropout()), loss)
    assert_healthy(finished)
