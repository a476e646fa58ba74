"""`stale_gradient` and `scaled_gradient`."""

import pytest
import torch
from silent_support import assert_found, assert_healthy, class_loss, labelled, mlp
from torch import nn


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr=lr)


def gan(clears_in_time, clear=lambda optimizer: optimizer.zero_grad()):
    generator, critic = nn.Linear(2, 6), mlp(classes=1)
    for_generator, for_critic = sgd(generator), sgd(critic)
    for _ in range(8):
        if clears_in_time:
            clear(for_critic)
        (critic(generator(torch.randn(8, 2)).detach()).mean() - critic(labelled()[0]).mean()).backward()  # critic
        for_critic.step()
        if not clears_in_time:
            clear(for_critic)
        clear(for_generator)
        critic(generator(torch.randn(8, 2))).mean().neg().backward()  # generator
        for_generator.step()


def clear_through_data(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad.data.zero_()


def test_a_critic_keeps_the_gradient_of_the_generator_s_loss(finished):
    gan(clears_in_time=False)
    assert_found(finished, "stale_gradient", "another optimizer's loss", "# critic")


def test_only_a_part_is_cleared(finished):
    model = mlp()
    optimizer = sgd(model)
    for _ in range(4):
        model[0].zero_grad()
        class_loss(model).backward()
        optimizer.step()
    assert_found(finished, "stale_gradient", "Sequential.2.weight, and 1 more", "backward()", module="2")


def test_accumulation_that_never_clears(finished):
    model = mlp()
    optimizer = sgd(model)
    for step in range(9):
        class_loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if step % 3 == 2:
            optimizer.step()
    assert_found(finished, "stale_gradient", "applied before")


@pytest.mark.parametrize("clear", [torch.optim.SGD.zero_grad, clear_through_data])
def test_a_gan_that_clears_in_time(finished, clear):
    gan(clears_in_time=True, clear=clear)
    assert_healthy(finished)


def test_two_optimizers_of_one_loss_at_different_intervals(finished):
    model = mlp()
    often, seldom = sgd(model[0]), sgd(model[2])
    for step in range(13):
        class_loss(model).backward()
        for optimizer in [often, seldom] if step % 3 == 0 else [often]:
            optimizer.step()
            clear_through_data(optimizer)
    assert_healthy(finished)


def test_a_pass_for_an_adversarial_example_before_the_clearing(finished):
    model = mlp()
    optimizer = sgd(model)
    for _ in range(6):
        class_loss(model).backward()
        optimizer.zero_grad(set_to_none=False)
        class_loss(model).backward()
        optimizer.step()
    assert_healthy(finished)


def with_scaler(finish, **options):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(class_loss(model)).backward()
        finish(model, optimizer, scaler)


def with_own_scale(finish, lr=0.05, optimizer=torch.optim.SGD):
    model = mlp()
    optimizer = optimizer(model.parameters(), lr=lr)
    for _ in range(3):
        optimizer.zero_grad()
        (class_loss(model) * 1024).backward()
        finish(model)
        optimizer.step()


def unscale(model):
    for parameter in model.parameters():
        parameter.grad /= 1024


def clip_by_hand(model):
    norm = sum(parameter.grad.square().sum() for parameter in model.parameters()).sqrt().item()
    for parameter in model.parameters():
        parameter.grad.mul_(min(1, 0.5 / norm))


def test_the_optimizer_is_stepped_past_the_scaler(finished):
    with_scaler(lambda model, optimizer, scaler: optimizer.step())
    assert_found(finished, "scaled_gradient", "Adam applies gradients while a loss scale of 1,024", "optimizer.step()")


@pytest.mark.parametrize("fused", [False, True])
def test_values_are_clipped_under_the_scaler(finished, fused):
    def finish(model, optimizer, scaler):
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()

    with_scaler(finish, fused=fused)
    assert_found(finished, "scaled_gradient", "clipped", "clip_grad_value_")


def test_a_clip_by_hand_comes_before_an_unscaling_by_hand(finished):
    with_own_scale(lambda model: (clip_by_hand(model), unscale(model)))
    assert_found(finished, "scaled_gradient", "clipped", "mul_(")


def test_an_own_scale_is_never_taken_off(finished):
    with_own_scale(lambda model: None)
    assert_found(finished, "scaled_gradient", "moved the parameters")


@pytest.mark.parametrize("fused", [False, True])
def test_a_clip_whose_limit_is_scaled_too(finished, fused):
    def finish(model, optimizer, scaler):
        nn.utils.clip_grad_norm_(model.parameters(), 0.2 * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()

    with_scaler(finish, fused=fused)
    assert_healthy(finished)


@pytest.mark.parametrize(
    "options",
    [
        dict(finish=lambda model: (unscale(model), clip_by_hand(model))),
        dict(finish=lambda model: None, lr=0.05 / 1024),
        dict(finish=lambda model: None, lr=0.1, optimizer=torch.optim.Adam),
    ],
    ids=["unscaled first", "the rate makes up for it", "a weight under Adam"],
)
def test_an_own_scale_that_does_no_harm(finished, options):
    with_own_scale(**options)
    assert_healthy(finished)


def by_hand(clears, accumulates=1):
    model = mlp()
    for step in range(1, 9):
        class_loss(model).backward()
        for parameter in model.parameters() if step % accumulates == 0 else ():
            parameter.data -= 0.1 * parameter.grad
            if clears:
                parameter.grad.data.zero_()


def test_an_update_by_hand_that_never_clears(finished):
    by_hand(clears=False)
    assert_found(finished, "stale_gradient", "a manual update", "backward()")


@pytest.mark.parametrize("accumulates", [1, 2])
def test_an_update_by_hand_that_clears(finished, accumulates):
    by_hand(clears=True, accumulates=accumulates)
    assert_healthy(finished)


def test_new_tensors_replace_the_gradients_in_the_wrong_order(finished):
    def finish(model):
        for parameter in model.parameters():
            parameter.grad = parameter.grad.clamp(-0.01, 0.01)
            parameter.grad = parameter.grad / 1024

    with_own_scale(finish)
    assert_found(finished, "scaled_gradient", "clipped", ".clamp(")
