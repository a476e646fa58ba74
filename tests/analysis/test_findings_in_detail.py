"""A finding gives the step in which its fault began, and every node that has it."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_support import Apply, run_case

import tracer

STEPS, ONSET = 40, 12


@pytest.fixture(autouse=True)
def traced(finished):
    torch.manual_seed(0)
    tracer.set_trace_level(1000)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def mlp(depth=2, activation=nn.Tanh):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), activation())]
    for layer in layers[::2]:
        nn.init.orthogonal_(layer.weight)
    return tracer.watch(nn.Sequential(*layers, nn.Linear(8, 2)), "Net")


def fit(model, fault=lambda: None, optimizer=None, loss=F.mse_loss, onset=ONSET, steps=STEPS):
    """Calls `fault` before step `onset`."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(steps):
        if step == onset:
            with torch.no_grad():
                fault()
        x = torch.randn(32, 8)
        model.zero_grad()
        loss(model(x), x[:, :2]).backward()
        optimizer.step()


def only(run, kind):
    (found,) = run.findings().query("kind == @kind").itertuples()
    return found


def named(text):
    return set(re.findall(r"Net\.\d+(?:\.[a-z]+)?", text))


def scaling_gradients(factor):
    """Passes its input on, and multiplies the gradient by `factor[0]`."""
    return Apply(lambda x: x.detach() + factor[0] * (x - x.detach()))


@pytest.mark.parametrize(("factor", "onset"), [(1e-12, ONSET), slow(0.02, ONSET), slow(0.02, 0)])
def test_a_gradient_that_vanishes_layer_by_layer(finished, factor, onset):
    model = mlp(8)
    fit(
        model,
        lambda: [layer.weight.mul_(factor) for layer in model[2:-1:2]],
        torch.optim.SGD(model[-1].parameters()),
        onset=onset,
    )
    run = finished()
    found = only(run, "vanishing_gradient")
    late = run.values(phase="backward", steps=range(30, 40), nodes=["*.weight", "*.bias"])
    sizes = late.groupby(late.node.astype(str).str.rpartition(".")[0]).rms.max()
    small, zero = set(sizes.index[sizes < sizes.max() / 1e4]), set(sizes.index[sizes == 0])
    assert len(small) >= 5 and bool(zero) == (factor < 0.01)
    assert (found.node, found.step) == ("Net.0", onset) and f"Net.0 and {len(small) - 1} more layers" in found.message
    listed, _, listed_zero = found.evidence.partition("layer's:")[2].partition("exactly 0")
    assert (named(listed), named(listed_zero)) == (small, zero)


@pytest.mark.parametrize("fallen", [0, slow(1e-7)])
def test_a_gradient_that_falls_in_one_place(finished, fallen):
    model, factor = mlp(3), [1]
    model[3] = scaling_gradients(factor)
    fit(model, lambda: factor.__setitem__(0, fallen))
    (found,) = finished().findings().itertuples()
    assert (found.kind, found.step) == ("vanishing_gradient", ONSET)
    assert named(found.evidence.partition("layer's:")[2]) == {"Net.0", "Net.2"}


@pytest.mark.slow
@pytest.mark.parametrize("loss_left", [0, 1])
def test_no_gradient_at_all_is_a_fault_only_if_a_loss_is_left(finished, loss_left):
    factor = [1]
    fit(mlp(), lambda: factor.__setitem__(0, 0), loss=lambda *pair: factor[0] * F.mse_loss(*pair) + loss_left)
    found = finished().findings()
    assert list(zip(found.kind, found.step, strict=True)) == [("vanishing_gradient", ONSET)] * loss_left


def test_a_gradient_that_explodes_through_the_layers(finished):
    factor = [1]
    model = mlp(6, lambda: scaling_gradients(factor))
    # The gradients start large, so that their growth over the steps is not what is found.
    loss = lambda *pair: F.mse_loss(*pair) * (1e4 if factor[0] == 1 else 1e-2)  # noqa: E731
    fit(model, lambda: factor.__setitem__(0, 20), torch.optim.SGD(model.parameters(), 0), loss)
    found = only(finished(), "exploding_gradient")
    assert (found.node, found.step) == ("Net.0", ONSET)
    assert {"Net.0", "Net.2", "Net.4"} <= named(found.evidence.partition("layers:")[2]) < {f"Net.{n}" for n in range(9)}


def test_dead_activations_with_and_without_a_module(finished):
    model = mlp(3, nn.ReLU)
    model[3] = Apply(F.relu)
    fit(model, lambda: [model[at].bias.fill_(-20) for at in (0, 2)])
    found = only(finished(), "dead_activation")
    assert (found.node, found.step, named(found.evidence)) == ("Net.1", ONSET, {"Net.2"})


@pytest.mark.parametrize("activation", [nn.Tanh, slow(nn.Sigmoid)])
def test_a_saturated_activation(finished, activation):
    model = mlp(2, activation)
    fit(model, lambda: model[0].weight.mul_(500))
    found = only(finished(), "saturated_activation")
    assert (found.node, found.step) == ("Net.1", ONSET)


def test_float16_gradients_that_become_small_or_0(finished):
    model, factor = mlp(), [1]
    model[3] = scaling_gradients(factor)
    model[2].weight.data *= 0.01
    with torch.autocast("cpu", torch.float16, cache_enabled=False):
        fit(model, lambda: factor.__setitem__(0, 1e-5), loss=lambda output, y: F.mse_loss(output.float(), y))
    run = finished()
    found = only(run, "float16_limit")
    assert run.values(nodes="Net.1", phase="backward", steps=STEPS - 1).rms.item() == 0
    assert (found.node, found.step, named(found.evidence)) == ("Net.2", ONSET, {"Net.0", "Net.1"})


@pytest.mark.parametrize("onset", [ONSET, slow(34)])
def test_a_parameter_that_stops_moving(finished, onset):
    model = mlp()
    optimizer = torch.optim.Adam([dict(params=layer.parameters()) for layer in model[::2]])
    fit(model, lambda: optimizer.param_groups[1].update(lr=0), optimizer, onset=onset)
    (found,) = finished().findings().itertuples()
    assert (found.kind, found.step) == ("unchanged_parameter", onset)
    assert named(found.message + found.evidence) == {"Net.2.weight", "Net.2.bias"}


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["learning rate", "no update"])
def test_a_model_that_stops_moving(finished, cause):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    faults = {
        "learning rate": lambda: optimizer.param_groups[0].update(lr=0),
        "no update": lambda: setattr(optimizer, "step", lambda: None),
    }
    fit(model, faults[cause], optimizer)
    (found,) = finished().findings().itertuples()
    assert (found.kind, found.step) == ("unchanged_parameter", ONSET) and "5 more parameters stop" in found.message


@pytest.mark.slow
def test_a_layer_that_is_frozen_in_mid_run_is_no_finding(finished):
    model = mlp()
    fit(model, lambda: model[0].requires_grad_(False))
    assert finished().findings().empty


@pytest.mark.slow
def test_optimizers_that_take_turns_are_no_finding(finished):
    model = mlp()
    optimizers = [torch.optim.Adam(part.parameters()) for part in (model[:2], model[2:])]
    for turn in range(4):
        fit(model, optimizer=optimizers[turn % 2], steps=10)
    assert finished().findings().empty


def test_lbfgs_on_one_batch_until_it_has_converged_is_no_finding(finished):
    model, x, y = nn.Linear(8, 2), torch.randn(32, 8), torch.randn(32, 2)
    optimizer = torch.optim.LBFGS(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    for _ in range(40):
        optimizer.step(closure)
    run = finished()
    assert run.values(nodes="Linear.weight", phase="forward").fingerprint.tail(20).nunique() == 1
    assert run.findings().empty


class WithLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.net, self.loss = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), loss

    def forward(self, x, y):
        output = self.net(x)
        return self.loss(output, y).mean(), output


def squares(output, y):
    return (output - y).square()


@pytest.mark.parametrize("nodes", ["module", slow("op")])
@pytest.mark.parametrize("place", ["inside", slow("outside")])
@pytest.mark.parametrize("wrong", ["targets", slow("inputs")])
def test_the_loss_is_not_the_cause_of_its_own_spike(finished, wrong, place, nodes):
    tracer.configure(nodes=nodes)
    model = WithLoss(nn.MSELoss(reduction="none"))
    loss = tracer.node(squares)
    for step in range(24):
        x, is_wrong = torch.randn(64, 8), step == 18
        y = x[:, :2] + 8 * is_wrong
        x = x * (50 if is_wrong and wrong == "inputs" else 1)
        (model(x, y)[0] if place == "inside" else loss(model.net(x), y).mean()).backward()
    found = only(finished(), "loss_spike")
    assert found.step == 18
    if wrong == "targets":
        assert pd.isna(found.node) and "targets" in found.next_step
    else:
        assert found.node.startswith("WithLoss.net.0") or found.node == "/mul"


def test_the_next_model_of_a_sweep_is_no_spike(finished):
    for width in (4, 8):
        model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, 2))
        fit(model, optimizer=torch.optim.SGD(model.parameters(), 0.3), steps=80)
    run = finished()
    assert run.steps().loss[80] > 100 * run.steps().loss[79] and run.findings().empty


@pytest.mark.slow
def test_two_models_under_one_name_are_no_finding(finished):
    run_case("two_models")
    assert finished().findings().empty


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_mask_in_the_first_step_is_not_where_a_nan_began(finished):
    mask = tracer.node(lambda: np.array([0, -np.inf]), name="mask")
    hide = tracer.node(lambda x: np.where(x > 0, x, -np.inf), name="hide")
    exp, root = tracer.node(np.exp, name="exp"), tracer.node(np.sqrt, name="root")
    tracer.node(lambda x: np.exp(mask()) * exp(hide(x)) * root(x), name="net")(np.array([1.0, -1.0]))
    assert only(finished(), "not_finite").node == "root"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_that_jit_has_traced_has_its_parameters_and_no_finding(finished):
    model = mlp()
    fit(traced := torch.jit.trace(model, torch.ones(2, 8)))
    run = finished()
    weights = run.values(nodes=f"{type(traced).__name__}.0.weight", phase="forward")
    assert len(weights) >= STEPS and weights.abs_sum.nunique() > STEPS / 2
    assert list(run.notes().topic) == ["scripted"] and run.findings().empty


def test_a_model_that_has_solved_its_task_has_no_vanishing_gradient(finished):
    model = mlp()

    def solve():
        for parameter in model[-1].parameters():
            parameter.mul_(1e-7)

    fit(model, solve, loss=lambda output, target: output.square().mean())
    assert "vanishing_gradient" not in set(finished().findings().kind)
