"""Sizes may change; ranks, the batch axis and named axes may not."""

import numpy as np
import pytest
import torch
from alarm_support import assert_quiet, only_alarm
from checked_support import Around
from torch import nn
from torch.nn import functional as F
from torch_support import Apply, Net, batch, run_case, sgd, train

import tracer
from tracer import expect_shape


def batches(*sizes):
    return iter(map(batch, sizes)).__next__


@pytest.mark.parametrize("nodes", ["module", "op"])
@pytest.mark.parametrize(
    "squeeze",
    [
        lambda x: x.squeeze(),
        lambda x: torch.squeeze(x[:, :, None]),
        lambda x: x.clone().squeeze_(),
        lambda x: x.squeeze(0),
    ],
)
def test_a_squeeze_that_eats_a_batch_of_one(finished, squeeze, nodes):
    tracer.configure(nodes=nodes)
    train(Around(squeeze), 4, inputs=batches(5, 3, 1, 1))
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.step, alarm.module, alarm.op) == ("shape", 2, "middle", "squeeze")
    assert "[4], and earlier [5, 4]" in alarm.message and "squeeze" in alarm.code


def test_a_rank_that_no_reshape_changed(finished):
    train(Around(lambda x: x if len(x) > 1 else x[0]), 2, inputs=batches(5, 1))
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.step, alarm.node) == ("shape", 1, "Around.middle")


def test_a_second_model_that_takes_the_names_of_the_first(finished):
    run_case("two_models")
    run = finished()
    assert_quiet(run)
    assert not run.nodes().node.str.contains("@").any()


@pytest.mark.parametrize("alive", [False, True])
def test_the_code_around_two_models_sees_the_shapes_of_each(finished, alive):
    models, score = [], nn.Softplus()
    for width in (1, 3):
        models = [*models * alive, nn.Sequential(nn.Linear(4, width))]
        train(models[-1], 2, loss=lambda output: score(output.squeeze()).sum())
    assert_quiet(finished())


def test_a_second_model_may_fold_the_batch_where_the_first_kept_it(finished):
    def fold(x):
        return x.reshape(-1, 2)

    for width in (2, 4):
        train(nn.Sequential(nn.Linear(4, width), Apply(fold)), 2)
    assert_quiet(finished())


def test_a_replaced_layer_has_shapes_of_its_own(finished):
    model = train(nn.Sequential(nn.Linear(4, 1), Apply(lambda x: x.squeeze(1))), 2)
    model[0] = nn.Linear(4, 3)
    train(model, 2)
    assert_quiet(finished())


def test_a_second_model_is_checked_too(finished):
    train(Around(lambda x: x), 2)
    train(Around(lambda x: x.squeeze()), 2, inputs=batches(5, 1))
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.node) == (3, "Around.middle/squeeze")


def test_the_first_batch_counts_though_it_is_prepared_before_the_model(finished):
    inputs = batches(5, 1)
    train(Around(lambda x: x), 2, inputs=lambda: inputs().squeeze())
    first = finished().alarms().iloc[0]
    assert first.node == "/squeeze" and "[4], and earlier [5, 4]" in first.message


@pytest.mark.parametrize(
    "fold", [lambda x: x.view(-1, 4), lambda x: x.reshape(-1, 2, 2), lambda x: x.mT.reshape(-1, 4)]
)
def test_a_reshape_that_folds_features_into_the_batch(finished, fold):
    shapes = iter([(6, 2, 2), (3, 2, 2), (6, 2, 4)])
    model = nn.Sequential(Apply(fold), nn.Flatten(), Net())
    train(model, 3, inputs=lambda: torch.randn(next(shapes)))
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.step, alarm.module) == ("shape", 2, "0") and "batch axis lost" in alarm.message


def test_folding_time_into_the_batch_and_back_is_fine(finished):
    shapes = iter([(6, 1, 4), (6, 3, 4), (2, 5, 4)])
    train(Around(lambda x: x.reshape(-1, 4).tanh().view(x.shape)), 3, inputs=lambda: torch.randn(next(shapes)))
    assert_quiet(finished())


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("op", "loss"),
    [
        ("sub", lambda output, labels: (output - labels).square().mean()),
        ("sub", lambda output, labels: (labels - output.sigmoid() * 2).square().mean()),
        ("mul", lambda output, labels: (output * labels).mean()),
        ("mse_loss", lambda output, labels: F.mse_loss(output, labels)),
        ("mse_loss", lambda output, labels: nn.MSELoss()(output, labels)),
        ("sub", lambda output, labels: F.l1_loss(output, labels)),
        ("smooth_l1_loss", lambda output, labels: F.smooth_l1_loss(output, labels)),
        ("huber_loss", lambda output, labels: F.huber_loss(output, labels)),
        ("sub", lambda output, labels: (output.gather(1, torch.zeros(5, 1).long()) - labels).square().mean()),
    ],
)
def test_a_column_against_a_vector(finished, op, loss):
    train(Around(lambda x: x), 3, loss=lambda output: loss(output, torch.ones(5)))
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.step, alarm.op) == ("shape", 0, op) and alarm.code.startswith(f'("{op}"')
    assert "[5, 1] meets [5]" in alarm.message


def test_a_conflict_has_both_places(finished):
    def halve(x):
        expect_shape(x, "batch 4")
        return expect_shape(x[: len(x) // 2] if len(x) == 6 else x, "batch _")

    train(Around(halve), 3, inputs=batches(5, 3, 6))
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.module) == (2, "middle") and alarm.code.startswith("return expect_shape")
    assert "batch is 3 here, but 6 at" in alarm.message and 'expect_shape(x, "batch 4")' in alarm.message


@pytest.mark.parametrize("axes", ["batch 5", "batch", "batch 4 1", "n n", "... 3", "_ _ _ ..."])
def test_a_shape_that_does_not_fit(finished, axes):
    train(Around(lambda x: expect_shape(x, axes)))
    assert f'"{axes}", but the shape is [5, 4]' in only_alarm(finished()).message


@pytest.mark.parametrize("wrong_at", [None, 0, 2])
def test_names_are_bound_anew_in_each_step_also_before_the_model(finished, wrong_at):
    model = Around(lambda x: expect_shape(x, "batch ... 4"))
    for step, size in enumerate([5, 3, 7, 2]):
        x = expect_shape(batch(size), "batch 4")
        labels = expect_shape(np.ones(size + (step == wrong_at)), "batch")
        expect_shape(model(x), "batch 1").sum().mul(labels[0]).backward()
        sgd(model).step()
    assert list(finished().alarms().step) == ([] if wrong_at is None else [wrong_at])


def test_raise(finished):
    tracer.set_checked_mode(True, on_alarm="raise")
    with pytest.raises(tracer.AlarmError, match="unexpected shape") as raised:
        expect_shape(batch(), "5 5")
    assert raised.value.kind == "shape"


@pytest.mark.parametrize(
    ("x", "axes", "error", "words"),
    [
        (np.ones(2), "batch, time", ValueError, "'batch,' in 'batch, time' is not an axis"),
        (np.ones(2), "... ...", ValueError, "more than one"),
        (np.ones(2), (2,), TypeError, "axes as a string"),
        ([1, 2], "n", TypeError, "a tensor or an array, not list"),
    ],
)
def test_bad_arguments(x, axes, error, words):
    with pytest.raises(error, match=words):
        expect_shape(x, axes)
