"""A NaN or an Inf is named where it was born, once, and only if it does harm."""

import math

import pandas as pd
import pytest
import torch
from alarm_support import assert_quiet, causes, only_alarm
from checked_support import Around, from_step
from support import python_with_torch, write_script
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_support import Net, batch, sgd, train

import tracer

FORWARD = {
    "log": lambda x: (x - 100).log(),
    "log1p": lambda x: (x - 100).log1p(),
    "sqrt": lambda x: (x - 100).sqrt(),
    "rsqrt": lambda x: (x * 0).rsqrt(),
    "div": lambda x: x / (x * 0),
    "reciprocal": lambda x: 1 / (x * 0),
    "exp": lambda x: (x + 200).exp(),
    "expm1": lambda x: torch.where(x < 100, x, (x + 200).expm1()),  # discarded, but its derivative is not
    "pow": lambda x: (x - 100) ** 0.5,
    "acos": lambda x: (x + 100).acos(),
    "atanh": lambda x: (x + 100).atanh(),
    "logit": lambda x: (x + 100).logit(),
    "lgamma": lambda x: (x * 0).lgamma(),
    "mean": lambda x: x + x[x > 100].mean(),
    "mul": lambda x: (x + 1e30) * (x + 1e30),
    "to": lambda x: (x + 1e6).half().float(),
    "softmax": lambda x: x.masked_fill(x < 100, -math.inf).softmax(1),
    "cumprod": lambda x: (x + 1e20).cumprod(1),
    "matmul": lambda x: (x + 1e30) @ torch.full((4, 4), 1e30),
}
BACKWARD = {
    "sqrt": lambda x: (x * 0).sqrt(),
    "pow": lambda x: (x * 0) ** 0.5,
    "acos": lambda x: (x * 0 + 1).acos(),
    "asin": lambda x: (x * 0 + 1).asin(),
    "log": lambda x: torch.where(x > 100, (x * 0).log(), x),
    "div": lambda x: torch.where(x > 100, x / (x * 0), x),
    "linalg_eigh": lambda x: x @ torch.linalg.eigh(torch.eye(4) + x[:4] * 0)[1],
}


@pytest.mark.parametrize(("phase", "op"), [("forward", op) for op in FORWARD] + [("backward", op) for op in BACKWARD])
def test_any_op_whose_value_or_derivative_is_not_finite(finished, phase, op):
    train(Around(from_step(2, (FORWARD if phase == "forward" else BACKWARD)[op])), 3)
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.phase, alarm.module, alarm.op) == (2, phase, "middle", op)
    assert alarm.node.startswith(f"Around.middle/{op}") and alarm.code.startswith(f'"{op}": lambda')


def test_the_message(finished, capsys):
    def root(x):
        squared = x.detach() * 0 + x * 0 + torch.tensor([4.0, 1.0, 0.0, 9.0])
        return squared.sqrt()

    train(Around(root), inputs=lambda: batch(2))
    run = finished()
    alarm = only_alarm(run)
    assert alarm.message.split("\n")[0] == "Inf born in the backward pass of Around.middle/sqrt, step 0"
    assert f"test_origins.py:{alarm.line}" in alarm.message and "return squared.sqrt()" in alarm.message
    assert "float32[2, 4], 0 to 6, 0 at [0, 2]" in alarm.message and list(alarm["index"]) == [0, 2]
    assert alarm.reached == "the gradient of Around.first.weight, and 1 more"
    assert f"collector replay {run.id}" in alarm.message and alarm["rank"] == 0
    assert capsys.readouterr().err.count(alarm.message) == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_under_a_checkpoint(finished, phase, reentrant):
    faulty = (FORWARD if phase == "forward" else BACKWARD)["sqrt"]
    train(Around(lambda x: checkpoint(faulty, x, use_reentrant=reentrant)), 2)
    alarm = only_alarm(finished())
    assert (alarm.phase, alarm.module, alarm.op) == (phase, "middle", "sqrt") and alarm.code.startswith('"sqrt"')


def test_a_backward_written_by_hand(finished):
    class Wrong(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 0

    train(Around(Wrong.apply), 2)
    alarm = only_alarm(finished())
    assert (alarm.phase, alarm.module, alarm.op, alarm.code) == ("backward", "middle", "div", "return gradient / 0")


def test_a_loss_outside_the_model(finished):
    def loss(output):
        return (output * 0).log().mean()

    train(Net(), 3, loss=loss)
    alarm = only_alarm(finished())
    assert (alarm.node, alarm.phase, alarm.kind, alarm.reached) == ("/log", "forward", "inf", "the loss")
    assert pd.isna(alarm.module) and alarm.code == "return (output * 0).log().mean()"


def test_a_line_inside_torch_is_passed_over_for_the_user_s(finished):
    def loss(output):
        return F.cross_entropy(output, torch.full((5,), -100))

    train(Net(), loss=loss)
    alarm = only_alarm(finished())
    assert alarm.op == "nll_loss" and alarm.code.startswith("return F.cross_entropy")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_batch(finished, value):
    clean, bad = batch(), batch()
    bad.numpy()[3, 1] = value
    train(Around(lambda x: x), 4, inputs=iter([clean, clean, bad, clean]).__next__)
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.phase, alarm.node, list(alarm["index"])) == (2, "input", "Around", [3, 1])
    assert alarm.code == "loss(model(inputs())).backward()"


def test_a_bad_label(finished):
    labels = torch.ones(5, 2)
    labels.numpy()[1, 0] = math.nan
    train(Net(), 2, loss=lambda output: F.mse_loss(output, labels))
    alarm = only_alarm(finished())
    assert (alarm.phase, alarm.op) == ("input", "mse_loss") and list(alarm["index"]) == [1, 0]


def test_a_batch_that_the_program_s_own_op_ruined(finished):
    def inputs():
        x = torch.ones(5, 4)
        return (x - x.mean()) / x.std()

    model = Net()
    train(model)
    train(model, inputs=inputs)
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.op, alarm.code) == (1, "div", "return (x - x.mean()) / x.std()")


@pytest.mark.parametrize("options", [dict(foreach=False), dict(foreach=True), dict(fused=True)])
def test_the_update(finished, options):
    model = nn.Embedding(5, 2)
    train(model, 3, torch.optim.Adam(model.parameters(), eps=0.0, **options), lambda: torch.tensor([0]))
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.phase, alarm.code) == (0, "update", "optimizer.step()")
    assert "Embedding.weight" in alarm.reached


def test_an_update_written_by_hand(finished):
    model = Net()
    for _ in range(3):
        model(batch()).sum().backward()
        with torch.no_grad():
            model.fc.weight -= model.fc.weight.grad / 0
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.phase, alarm.op) == (0, "update", "div") and alarm.code.startswith("model.fc.weight -=")


def test_a_buffer(finished):
    class Meter(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("peak", torch.ones(()))

        def forward(self, x):
            self.peak.mul_(1e15)
            return super().forward(x)

    train(Meter(), 5)
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.op, alarm.reached) == (2, "mul", "the buffer Meter.peak")


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_prediction(finished, context):
    model = Around(from_step(1, FORWARD["log"])).eval()
    with context():
        for _ in range(3):
            model(batch())
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.op, alarm.reached) == (1, "log", "the output of Around")


def test_a_long_ruin_is_a_few_rows(finished):
    train(Around(FORWARD["log"]), 300)
    alarms = finished().alarms()
    assert list(alarms["count"]) == [1, 2, 4, 8, 16, 32, 64, 128, 256] and set(alarms.alarm_id) == {0}


def test_two_causes_are_two_alarms(finished):
    for op in ("log", "sqrt"):
        train(Around(FORWARD[op]), 2)
    assert list(causes(finished()).op) == ["log", "sqrt"]


@pytest.mark.parametrize("ignore", ["nan", "Around.middle", "*/log", ["shape", "*.middle*"]])
def test_ignore(finished, ignore):
    tracer.set_checked_mode(True, ignore=ignore)
    train(Around(FORWARD["log"]), 3)
    assert_quiet(finished())


def by_closure(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model(batch()).sum()
        loss.backward()
        return loss

    optimizer.step(closure)


@pytest.mark.parametrize("loop", [lambda model, optimizer: train(model, 1, optimizer), by_closure])
@pytest.mark.parametrize("faulty", [FORWARD["sqrt"], BACKWARD["sqrt"]])
def test_raise_stops_before_a_bad_gradient_is_applied(finished, faulty, loop):
    tracer.set_checked_mode(True, on_alarm="raise")
    model = Around(lambda x: x)
    optimizer = sgd(model)
    before = [parameter.tolist() for parameter in model.parameters()]
    model.middle.function = faulty
    with pytest.raises(tracer.AlarmError, match=r"born in the \w+ pass of Around.middle/sqrt") as raised:
        loop(model, optimizer)
    assert [parameter.tolist() for parameter in model.parameters()] == before
    assert raised.value.node == "Around.middle/sqrt"
    model.middle.function = lambda x: x
    loop(model, optimizer)  # the program may skip the batch and go on
    assert [parameter.tolist() for parameter in model.parameters()] != before
    assert only_alarm(finished()).op == "sqrt"


def test_clipping_does_not_take_the_blame(finished):
    model = Around(BACKWARD["sqrt"])
    model(batch()).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    sgd(model).step()
    train(model, 2)
    assert only_alarm(finished()).op == "sqrt"


def scaled_steps(model, steps, scale, **options):
    optimizer, scaler = torch.optim.Adam(model.parameters(), **options), torch.amp.GradScaler("cpu", init_scale=scale)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(batch()).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return scaler


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_may_look_for_its_scale(finished, fused):
    assert scaled_steps(Net(), 30, 2.0**36, fused=fused).get_scale() < 2.0**24
    assert_quiet(finished())


@pytest.mark.parametrize("fused", [False, True])
def test_but_not_for_ever(finished, fused):
    scaled_steps(Around(BACKWARD["sqrt"]), 28, 2.0**10, fused=fused)
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.op) == (24, "sqrt") and "skipped 25 updates in a row" in alarm.reached


def test_a_scaler_does_not_excuse_a_bad_loss(finished):
    scaled_steps(Around(FORWARD["log"]), 2, 2.0**10)
    alarm = only_alarm(finished())
    assert (alarm.step, alarm.op) == (0, "log")


@pytest.mark.parametrize(
    "mix",
    [
        lambda idle, harmful: torch.where(torch.tensor(False), idle, harmful),
        lambda idle, harmful: torch.cat([idle, harmful])[5:],
        lambda idle, harmful: torch.stack([idle, harmful], 1)[:, 1],
    ],
)
def test_of_two_faults_in_one_tensor_the_discarded_one_is_not_blamed(finished, mix):
    train(Net(), 2, loss=lambda output: mix((output.detach() - 9).log(), (output - 9).sqrt()).sum())
    assert only_alarm(finished()).op == "sqrt"


@pytest.mark.parametrize(
    "stop",
    [
        lambda x: torch.distributions.Normal(x, 1.0, validate_args=True),  # torch.compile switches the default off
        lambda x: torch.multinomial(x, 1),
        lambda x: F.binary_cross_entropy(x, x),
    ],
)
def test_a_nan_that_ends_in_an_exception(finished, stop):
    tracer.set_checked_mode(True, on_alarm="raise")
    with pytest.raises((ValueError, RuntimeError)) as caught:
        train(Around(lambda x: stop((x - 9).log())))
    train(Net())
    alarm = finished().alarms().iloc[0]
    assert (alarm.kind, alarm.op, alarm.reached) == ("nan", "log", f"the code that raised {caught.type.__name__}")


def test_a_nan_that_the_program_s_own_check_stops(tmp_path):
    code = """
    import torch, tracer
    tracer.set_checked_mode(True)
    loss = (torch.nn.Linear(2, 2)(torch.ones(2)) - 9).log().sum()
    assert loss.isfinite()
    """
    assert (
        "NaN born in the forward pass of /log, step 0"
        in python_with_torch(write_script(tmp_path, code), status=1).stderr
    )


def test_a_parameter_that_came_in_bad_is_named(finished):
    model = Net()
    model.head.weight.detach().numpy()[0, 1] = math.nan
    train(model)
    assert "the parameter Net.head.weight, which was not finite already" in only_alarm(finished()).message
