"""Programs end with the same parameters, traced or not."""

import copy
import io
import json
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.flop_counter import FlopCounterMode
from torch_support import CASES, Apply, Net, batch, run_case, sgd, train

import tracer


def trace_everything():
    tracer.set_trace_level(1_000_000)
    tracer.set_node_timing(True)


MODES = {
    "modules": trace_everything,
    "checked": lambda: trace_everything() or tracer.set_checked_mode(True),
    "ops": lambda: trace_everything() or tracer.configure(nodes="op"),
}


@pytest.fixture(params=MODES)
def switch_on(request):
    return MODES[request.param]


@pytest.mark.parametrize("name", json.loads((CASES / "cases.json").read_text()))
def test_sample_programs(finished, switch_on, name):
    expected = run_case(name)
    switch_on()
    assert run_case(name) == expected
    run = finished()
    values, timings = run.values(), run.timings()
    assert not values.empty and not timings.empty
    assert not values.duplicated(["step", "node", "phase", "output"]).any()
    assert not timings.duplicated(["step", "node", "phase"]).any()


def packed_sequences():
    model = nn.LSTM(4, 3, bidirectional=True)
    return train(
        model, 3, inputs=lambda: rnn.pack_sequence([batch(5), batch(2)]), loss=lambda y: y[0].data.sum() + y[1][0].sum()
    )


def sparse_gradients():
    model = nn.EmbeddingBag(50, 4, sparse=True)
    return train(model, 3, torch.optim.SparseAdam(model.parameters()), inputs=lambda: torch.randint(50, (3, 4)))


def double_backward():
    model = Net()

    def penalty(output):
        (slope,) = torch.autograd.grad(output.sum(), model.fc.weight, create_graph=True)
        return slope.square().sum() + output.mean()

    return train(model, 3, loss=penalty)


def lazy_modules():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    model(batch())
    return train(model, 2)


def meta_modules():
    with torch.device("meta"):
        model = Net()
        model(batch()).sum().backward()
    model.zero_grad()
    model.to_empty(device="cpu").load_state_dict(Net().state_dict())
    return train(model, 2)


def threads():
    model, x, results = Net(), batch(), {}

    def work(index):
        for _ in range(30):
            results[index] = torch.autograd.grad(model(x * index).sum(), model.fc.weight)[0]

    workers = [threading.Thread(target=work, args=[index]) for index in range(4)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    model.fc.weight.grad = sum(results[index] for index in range(4))
    sgd(model).step()
    return model


def a_module_that_raises():
    model = Net()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3, 7))
    return train(model, 2)


def a_backward_that_raises():
    model = Net()
    output = model(batch())
    output.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    return train(model, 2)


def retained_graph():
    model = Net()
    output = model(batch())
    torch.autograd.grad(output.sum(), model.fc.bias, retain_graph=True)
    output.sum().backward(inputs=[model.fc.weight])
    sgd(model).step()
    return model


def lbfgs():
    model, x = Net(), batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return model


def parametrized():
    model = Net()
    parametrizations.spectral_norm(model.fc)
    parametrizations.weight_norm(model.head)
    return train(model, 3)


def swapped_tensors():
    model = train(Net())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    return train(model)


def scripted_traced_and_exported():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this release of torch has no TorchScript")
    model = Net()
    with warnings.catch_warnings(action="ignore"):
        copies = [torch.jit.script(model), torch.jit.trace(model, batch()), torch.fx.symbolic_trace(model)]
        copies.append(torch.export.export(model, (batch(),)).module())
    for duplicate in copies:
        train(duplicate)
    return model


def jacobians():
    model, x = Net(), batch(1)
    slopes = torch.func.jacrev(model)(x) + torch.func.jacfwd(model)(x)
    slopes = slopes + torch.autograd.functional.jacobian(model, x, vectorize=True, create_graph=True)
    slopes.square().sum().backward()
    sgd(model).step()
    return model


def under_the_program_s_own_mode():
    model = nn.Sequential(Net(), Apply(lambda x: x.view(-1)))
    with FlopCounterMode(display=False) as counter:
        train(model, inputs=lambda: torch.randn(2, 3, 4))
    model[0].fc.bias.data += counter.get_total_flops()
    return model


def saved_outputs_warn_of_nothing():
    model = Net()
    with warnings.catch_warnings(action="error"):
        output = model(batch())
        torch.save([model, output, model.fc.weight.grad], io.BytesIO())
    return train(copy.deepcopy(model))


def descend(model, loss):
    loss.backward()
    sgd(model).step()
    return model


def complex_least_squares():
    model = nn.Linear(3, 3, dtype=torch.complex64)
    x = torch.randn(5, 3, dtype=torch.complex64)
    return descend(model, torch.linalg.lstsq(model(x), x, driver="gels").solution.abs().sum())


def negated_views():
    model = nn.Linear(4, 4)
    return descend(model, torch.linalg.solve(torch._neg_view(model(batch(4))), torch._neg_view(batch(4))).sum())


def zero_tensors():
    """The gradient of `sgn` is one, and so is the tangent of a constant in forward mode."""
    model, x = nn.Linear(4, 4), batch().requires_grad_()
    _, tangent = torch.func.jvp(lambda x: model(x) * x.detach(), (x,), (batch(),))
    descend(model, model(x.sgn()).sum() + tangent.sum())
    model.bias.data += x.grad.sum(0)
    return model


def autocast_inside_an_op():
    model = nn.Bilinear(4, 4, 3)
    with torch.autocast("cpu"):
        output = model(batch(), batch())
        with torch.inference_mode():
            chained = torch.linalg.multi_dot([batch(4), batch(4), batch(4)])
    return descend(model, output.float().square().sum() * chained.sum().item())


def views_made_in_inference_mode():
    model = Net()
    loss = model(batch()).sum()
    with torch.inference_mode():
        model.head.weight.T.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    return train(model)


@pytest.mark.parametrize(
    "program",
    [
        *(packed_sequences, sparse_gradients, double_backward, lazy_modules, meta_modules, threads),
        *(a_module_that_raises, a_backward_that_raises, retained_graph, lbfgs, parametrized, swapped_tensors),
        *(scripted_traced_and_exported, jacobians, under_the_program_s_own_mode, saved_outputs_warn_of_nothing),
        *(complex_least_squares, negated_views, zero_tensors, autocast_inside_an_op, views_made_in_inference_mode),
    ],
)
def test_their_relatives(finished, switch_on, program):
    def result():
        torch.manual_seed(0)
        return [parameter.tolist() for parameter in program().parameters()], torch.rand(1).item()

    expected = result()
    switch_on()
    assert result() == expected
    values = finished().values(phase="forward")
    assert not values.empty and not values.duplicated(["step", "node", "output"]).any()


def test_finish_leaves_torch_as_it_was(finished, switch_on):
    def state():
        hooks = nn.modules.module
        return [
            *(torch.autograd._engine_run_backward, torch.amp.GradScaler.scale, hooks._has_any_global_hook),
            *(hooks._has_any_global_hook(), torch._C._len_torch_dispatch_stack()),
            len(torch.optim.Optimizer.profile_hook_step.__globals__["_global_optimizer_post_hooks"]),
        ]

    before = state()
    switch_on()
    model = train(Net())
    finished()
    assert state() == before
    assert not model.fc.weight._backward_hooks
