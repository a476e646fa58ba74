"""Checked mode inside a compiled region."""

import json

import pytest
import torch
from compiled_support import WAYS, compile_function, compile_module, run_compiled_case
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import CASES, Apply, Net, batch, sgd, train

import tracer

AOT = dict(backend="aot_eager", fullgraph=True)
TRUTH = json.loads((CASES / "cases.json").read_text())
WITH_ONE_MODEL = [name for name in TRUTH if TRUTH[name]["kind"] != "transparent"]


@pytest.mark.parametrize("name", WITH_ONE_MODEL)
def test_a_sample_gets_the_alarm_that_it_gets_in_eager_mode(finished, name):
    run_compiled_case(name, finished, TRUTH[name], compile_module, **AOT)


@pytest.mark.parametrize(
    "name", ["sqrt_zero_distance", "masked_attention_row", "view_folds_batch", "batchnorm_buffer_inf"]
)
@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_inside_a_compiled_function(finished, name, backend):
    run_compiled_case(name, finished, TRUTH[name], compile_function, backend=backend)


class Rooted(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop = nn.Linear(4, 4), nn.Dropout(0.1)
        self.root = Apply(lambda x: (x * 0).sqrt())

    def forward(self, x):
        return checkpoint(lambda x: self.root(self.fc(self.drop(x))), x, use_reentrant=False).t()


@pytest.mark.parametrize("how", WAYS)
def test_under_a_checkpoint_and_behind_a_view(finished, how):
    model = Rooted()
    tracer.set_checked_mode(True)
    train(how(model, **AOT), 1, sgd(model), loss=torch.sum)
    (alarm,) = finished().alarms().itertuples()
    assert (alarm.node, alarm.phase, alarm.file) == ("Rooted.root/sqrt", "backward", __file__)


def test_running_again_leaves_the_training_as_it_was():
    def outcome(checked):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        seen = []
        model[0].weight.register_hook(seen.append)
        tracer.set_checked_mode(checked)
        train(torch.compile(model, **AOT), 3)
        return [*model.state_dict().values(), *seen, torch.rand(1)]

    assert all(torch.equal(*pair) for pair in zip(outcome(True), outcome(False), strict=True))


def test_a_mask_in_the_result_is_looked_into_once(finished, monkeypatch):
    from tracer.adapters.torch.compiled.replay import Replay

    runs, forward = [], Replay._forward
    monkeypatch.setattr(Replay, "_forward", lambda self: runs.append(1) or forward(self))
    model = nn.Sequential(Net(), Apply(lambda x: x.masked_fill(torch.tensor([False, True]), -torch.inf)))
    tracer.set_checked_mode(True)
    train(torch.compile(model, **AOT), 5, loss=lambda logits: logits.logsumexp(1).sum())
    assert finished().alarms().empty and len(runs) == 2


def test_a_nan_that_only_the_compiled_code_makes(finished):
    def broken(graph, inputs):
        return lambda *args: [result * torch.nan for result in graph(*args)]

    tracer.set_checked_mode(True)
    train(torch.compile(Net(), backend=broken))
    (alarm,) = finished().alarms().itertuples()
    assert alarm.node == "Net/compiled" and "suspect the compiler" in alarm.message and "Net.act" in alarm.message


def test_raising_and_a_prediction():
    model = torch.compile(nn.Sequential(Net(), Apply(lambda x: (-x.abs()).log())).eval(), **AOT)
    tracer.set_checked_mode(True, on_alarm="raise")
    with torch.no_grad(), pytest.raises(tracer.AlarmError, match=r"NaN born in the forward pass of Sequential.1/log"):
        model(batch())


def test_a_compiled_update(finished):
    model = Net().half()
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    tracer.set_checked_mode(True)
    train(model, 1, optimizer, lambda: batch().half(), loss=lambda output: output.sum() * 0)
    alarm = finished().alarms().iloc[0]
    assert (alarm.phase, alarm.step) == ("update", 0) and "compiled" not in alarm.node


def test_a_nan_in_the_input_of_a_model_inside_a_compiled_function(finished):
    model = Net()
    tracer.set_checked_mode(True)
    train(compile_function(model, **AOT), 1, sgd(model), lambda: torch.from_numpy(batch().numpy() * torch.nan))
    (alarm,) = finished().alarms().itertuples()
    assert (alarm.node, alarm.phase) == ("Net", "input")


def test_steps_go_on_after_an_alarm_in_the_backward_pass_of_a_compiled_block(finished):
    model = nn.Sequential(nn.Linear(4, 4), torch.compile(Rooted(), **AOT))
    tracer.set_checked_mode(True)
    train(model, 3, torch.optim.SGD(model[0].parameters(), 0.0), loss=torch.sum)
    run = finished()
    assert run.alarms().phase[0] == "backward" and list(run.steps().train_step) == [0, 1, 2]
