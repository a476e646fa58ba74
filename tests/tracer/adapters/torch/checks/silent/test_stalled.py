import pytest
import torch
from silent_support import assert_found, assert_healthy, class_loss, fit, labelled, mlp
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler


def scheduled(make_scheduler, steps):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = make_scheduler(optimizer)
    for _ in range(steps):
        fit(model, steps=1, optimizer=optimizer)
        scheduler.step()


def in_bfloat16(model):
    x, y = labelled()
    return F.cross_entropy(model(x.bfloat16()), y)


def test_a_head_is_replaced_after_the_optimizer_was_made(finished):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    model[2] = nn.Linear(16, 3)
    fit(model, steps=12, optimizer=optimizer)
    assert_found(finished, "stalled", "in no optimizer", module="2")


def test_updates_are_lost_in_rounding(finished):
    model = mlp().bfloat16()
    fit(model, in_bfloat16, steps=12, optimizer=torch.optim.SGD(model.parameters(), lr=1e-4))
    assert_found(finished, "stalled", "rounding of bfloat16")


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_are_cleared_before_the_update(finished, set_to_none):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(12):
        class_loss(model).backward()
        optimizer.zero_grad(set_to_none)
        optimizer.step()
    assert_found(finished, "stalled", "cleared between the backward pass and the update")


def test_backward_is_never_called(finished):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(12):
        class_loss(model)
        optimizer.step()
    assert_found(finished, "stalled", "backward() is never called", "optimizer.step()")


@pytest.mark.parametrize("is_detached", [True, False])
def test_a_generator_that_is_cut_off_from_its_loss(finished, is_detached):
    generator, critic = mlp(classes=6), mlp(classes=1)
    of_generator, of_critic = (torch.optim.Adam(model.parameters()) for model in (generator, critic))
    for _ in range(12):
        fake = generator(labelled()[0])
        of_critic.zero_grad()
        F.softplus(critic(fake.detach())).mean().backward()
        of_critic.step()
        of_generator.zero_grad()
        F.softplus(-critic(fake.detach() if is_detached else fake)).mean().backward()
        of_generator.step()
    if is_detached:
        assert_found(finished, "stalled", "no backward pass reaches them", "of_generator.step()")
    else:
        assert_healthy(finished)


def test_an_optimizer_of_a_head_that_is_not_in_use_yet(finished):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.later = mlp(), mlp()

        def forward(self, x):
            return self.first(x)

    model = TwoHeads()
    of_first, of_later = (torch.optim.Adam(head.parameters()) for head in (model.first, model.later))
    for _ in range(12):
        fit(model, steps=1, optimizer=of_first)
        of_later.step()
    assert_healthy(finished)


def test_a_clip_to_zero(finished):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(6):
        optimizer.zero_grad()
        class_loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0)
        optimizer.step()
    assert_found(finished, "stalled", "the clip", "clip_grad_norm_")


def test_a_schedule_is_too_short(finished):
    scheduled(lambda optimizer: lr_scheduler.PolynomialLR(optimizer, total_iters=10), steps=30)
    assert_found(finished, "stalled", "has collapsed")


def test_a_warm_up_is_never_stepped(finished):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 10, 1))
    fit(model, steps=16, optimizer=optimizer)
    assert_found(finished, "stalled", "never left 0")


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=61),
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [10, 20, 30]),
        lambda optimizer: lr_scheduler.PolynomialLR(optimizer, total_iters=50),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step * 1e-9),
    ],
    ids=["one cycle", "three decays", "0 near the end", "a long warm-up"],
)
def test_usual_schedules(finished, make_scheduler):
    scheduled(make_scheduler, steps=60)
    assert_healthy(finished)


def test_frozen_parts_and_a_fixed_network_in_the_loss(finished):
    model, judge = mlp(), nn.Linear(3, 3).eval()
    model[0].requires_grad_(False)
    fit(model, lambda model: class_loss(lambda x: judge(model(x))), steps=22)
    assert_healthy(finished)


def test_master_weights_are_in_the_optimizer_for_the_model_s(finished):
    model = mlp().bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.05)
    for _ in range(22):
        model.zero_grad()
        in_bfloat16(model).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
    assert_healthy(finished)


def test_an_optimizer_that_waits_for_its_turn(finished):
    model = mlp()
    later = torch.optim.SGD(model[0].parameters(), lr=0.05)
    fit(model, steps=12, optimizer=torch.optim.SGD(model[2].parameters(), lr=0.05))
    fit(model, steps=2, optimizer=later)
    assert_healthy(finished)


def test_pruned_weights_are_put_back_after_each_update(finished):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    masks = [torch.rand_like(parameter) < 0.05 for parameter in model.parameters()]
    for _ in range(22):
        for parameter, mask in zip(model.parameters(), masks, strict=True):
            parameter.data *= mask
        model[0].bias.data.fill_(1)
        fit(model, steps=1, optimizer=optimizer)
    assert_healthy(finished)


def test_an_input_is_optimized_through_a_model(finished):
    x = torch.randn(4, 6, requires_grad=True)
    fit(mlp(), lambda model: model(x).square().mean(), 22, torch.optim.Adam([x], lr=0.1))
    assert_healthy(finished)


def test_a_range_test_comes_before_the_training(finished):
    scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 100 if step == 2 else 0.01), steps=30)
    assert_healthy(finished)
