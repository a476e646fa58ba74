import json
import time

import numpy as np
import pytest
import torch
from support import NUMPY_PROGRAM, collector, python, python_with_torch, write_script
from torch import nn
from torch_support import Apply, Net, batch, sgd

import analysis
import tracer


@pytest.fixture
def train(finished):
    def train(change=lambda model, step: None, level=1000, validate=False, name=None, **options):
        torch.manual_seed(0)
        tracer.configure(run=name, **options)
        tracer.set_trace_level(level)
        tracer.set_node_timing(level > 0)
        model = Net()
        optimizer = sgd(model)
        for step in range(8):
            with torch.no_grad():
                change(model, step)
                if validate:
                    model(torch.ones(9, 4))
            optimizer.zero_grad()
            model(batch()).square().mean().backward()
            optimizer.step()
        return finished()

    return train


def in_step_3(change):
    return lambda model, step: step == 3 and change(model)


def replace_activation(function):
    return in_step_3(lambda model: setattr(model.act, "forward", function))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


CHANGES = {
    "one weight": (in_step_3(lambda model: model.head.weight[1, 2].add_(1e-3)), "forward", "Net.head.weight"),
    "a weight's sign": (in_step_3(lambda model: model.fc.weight[2, 1].neg_()), "forward", "Net.fc.weight"),
    "permuted rows": (in_step_3(lambda m: m.fc.weight.copy_(m.fc.weight.flip(0))), "forward", "Net.fc.weight"),
    "an output's sign": (replace_activation(lambda x: -x.tanh()), "forward", "Net.act"),
    "a permuted output": (replace_activation(lambda x: x.tanh().roll(1, 1)), "forward", "Net.act"),
    "another function": (replace_activation(torch.relu), "forward", "Net.act"),
    "a NaN": (replace_activation(torch.sqrt), "forward", "Net.act"),
    "a gradient's sign": (replace_activation(lambda x: Reversed.apply(x.tanh())), "backward", "Net.fc"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_first_node_is_named(train, name):
    change, phase, node = CHANGES[name]
    found = analysis.diff(train(), train(change))
    assert (found.first.step, found.first.phase, found.first.node) == (3, phase, node)
    assert list(found.growth.differing > 0) == [False] * 3 + [True] * 5
    assert ("another order" in str(found)) == ("permuted" in name) and ("flipped" in str(found)) == ("sign" in name)


@pytest.mark.parametrize("options", [{}, dict(level=1_000_000), dict(nodes="op")], ids=str)
def test_seeded_runs_agree_exactly(train, options):
    found = analysis.diff(train(**options), train(**options), rtol=0)
    assert found.first is None and not found.differs and found.slower.empty and found.setup.empty
    assert found.growth.compared.min() >= 16 and "no difference" in str(found)


def test_validation_and_other_settings_do_not_matter(train):
    plain = train()
    assert not analysis.diff(plain, train(validate=True)).differs
    assert not analysis.diff(plain, train(every=3, exclude="*.bias", nodes="op")).differs
    first = analysis.diff(plain, train(CHANGES["one weight"][0], validate=True)).first
    assert (first.step, first.train_step, first.step_b, first.node) == (3, 3, 7, "Net.head.weight")


def test_long_runs_are_compared_in_stretches(train, monkeypatch):
    a, b = train(), train(CHANGES["one weight"][0], validate=True)
    whole = analysis.diff(a, b)
    monkeypatch.setattr("analysis.comparison.values._STRETCH_ROWS", 60)
    assert analysis.diff(a, b).growth.equals(whole.growth)


def test_tolerances(train):
    a, b = train(), train(CHANGES["one weight"][0])
    assert analysis.diff(a, b, rtol=0.1).first is None and analysis.diff(a, b, atol=0.01).first is None


def test_a_changed_layer(train):
    def other_layers(model, step):
        if step == 0:
            with torch.random.fork_rng():
                model.act, model.head = nn.Sequential(nn.Tanh()), nn.Linear(8, 3, bias=False)

    found = analysis.diff(train(), train(other_layers))
    assert (found.first.step, found.first.node) == (0, "Net.head.weight")
    assert (found.only_a, found.only_b) == (["Net.head.bias"], ["Net.act.0"])
    assert found.changed.to_numpy().tolist()[:2] == [
        ["Net.head.weight", "shape", "[2, 8]", "[3, 8]"],
        ["Net.act", "op", "Tanh", "Sequential"],
    ]


def test_full_tensors_see_a_swap_that_the_fingerprint_misses(finished):
    def record(x, level):
        tracer.set_trace_level(level)
        tracer.node(name="layer")(np.array)(x)
        return finished()

    x = np.arange(4.0)
    signs = [record(one, 1000).values().fingerprint.item() for one in np.eye(4)]
    swapped, pair = x.copy(), [at for at in range(4) if signs[at] == max(signs, key=signs.count)][:2]
    swapped[pair] = x[pair[::-1]]
    assert analysis.diff(record(x, 1000), record(swapped, 1_000_000)).first is None
    first = analysis.diff(record(x, 1_000_000), record(swapped, 1_000_000)).first
    assert first.node == "layer" and first.evidence.startswith(f"2 of 4 elements differ, most at [{pair[0]}]")


def test_level_0_has_the_loss(train):
    first = analysis.diff(train(level=0), train(CHANGES["a weight's sign"][0], level=0)).first
    assert (first.step, first.node) == (3, None)


def test_a_slower_node(train):
    def slow(model, step):
        model.act.forward = lambda x: time.sleep(0.05) or x.tanh()

    found = analysis.diff(train(), train(slow))
    assert not found.differs and found.slower.iloc[0].tolist()[:2] == ["Net.act", "forward"]


def test_two_ranks_and_two_command_lines(tmp_path):
    steps = "for step in range(4): layer(np.full(2, step + (step == 2 and os.environ['RANK'] == sys.argv[1])))"
    script = write_script(tmp_path, NUMPY_PROGRAM, "tracer.set_trace_level(1000)", steps)
    for name, odd_rank in (("odd", 1), ("even", "none")):
        for rank in "01":
            python(script, odd_rank, env=dict(TRACER_RUN_ID=name, RANK=rank))
    assert "first difference: step 2, forward, layer" in collector("diff", "odd", "--ranks", 0, 1, status=1).stdout
    assert "no difference" in collector("diff", "even", "--ranks", 0, 1).stdout
    found = json.loads(collector("diff", "even", "odd", "--json", status=1).stdout)
    assert (found["first"]["step"], found["first"]["rank"], found["setup"][0]["what"]) == (2, 1, "command")
    assert "has no rank 2" in collector("diff", "odd", "--ranks", 0, 2, status=2).stderr
    assert "name two runs" in collector("diff", "odd", "odd", status=2).stderr


def test_names_stay_text(train):
    def named(model, step):
        tracer.watch(model, "'; DROP [bold]\x1b") if step == 0 else None

    a, b = train(named, name="[red]"), train(lambda *at: named(*at) or CHANGES["one weight"][0](*at))
    shown = collector("diff", "[red]", b.id, "--dir", a.dir, status=1).stdout
    assert "([red])" in shown and "forward, '; DROP [bold]\\x1b.head.weight" in shown


def test_a_crashed_run_is_compared_as_far_as_it_got(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, torch, tracer
        tracer.set_trace_level(1000)
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        for step in range(5):
            model(torch.ones(2)).sum().backward()
            assert str(step) != os.environ["TRACER_RUN"]
        """,
    )
    python_with_torch(script, env=dict(TRACER_RUN="whole"))
    python_with_torch(script, env=dict(TRACER_RUN="2"), status=1)
    shown = collector("diff", "whole", "2").stdout
    assert all(part in shown for part in ("no difference", "state: finished -> crashed", "training steps: 5 -> 3"))
    assert "crashed (AssertionError" in collector("show", "2").stdout


def test_nothing_to_compare(train, finished):
    tracer.set_trace_level(1)
    Apply(torch.relu)(torch.ones(1))
    empty, full = finished(), train(level=0)
    assert analysis.diff(empty, full).first is None
    assert "nothing to compare" in collector("diff", empty.id, full.id, "--dir", full.dir, status=2).stderr
    for arguments, message in [((full, "traces"), "takes two runs"), ((full, full, -1), "rtol must be 0 or more")]:
        with pytest.raises((TypeError, ValueError), match=message):
            analysis.diff(*arguments)


def test_the_evidence_explains_a_difference_that_the_rms_hides(finished):
    def record(x):
        tracer.set_trace_level(1000)
        tracer.node(name="layer")(np.array)(x)
        return finished()

    x, noise = np.random.default_rng(0).normal(size=(2, 10_000))
    plain, peaked = record(x), x.copy()
    peaked[x.argmax()] += 0.01
    inner = x + 1e-3 * noise * (abs(x) < 2)
    assert "but its elements are about" in analysis.diff(plain, record(inner)).first.evidence
    assert "but its extremes are 0.01 apart" in analysis.diff(plain, record(peaked)).first.evidence
    assert "but" not in analysis.diff(plain, record(x * 1.001)).first.evidence


def test_it_says_whether_the_parameters_agree(train):
    plain = train()
    assert "parameters first differ in step 4." in str(analysis.diff(plain, train(CHANGES["another function"][0])))
    assert "parameters" not in str(analysis.diff(plain, train(CHANGES["one weight"][0])))
    in_the_last_step = train(lambda model, step: step == 7 and setattr(model.act, "forward", torch.relu))
    assert "parameters' statistics agree in all 8 steps" in str(analysis.diff(plain, in_the_last_step))


def test_it_counts_only_the_steps_that_it_compared_and_names_the_training_step(train):
    plain = train(validate=True)
    assert "of 3 steps; the other 5 have no tensors" in str(analysis.diff(plain, train(every=3)))
    assert "step 7 (B's step 3, training step 3)" in str(analysis.diff(plain, train(CHANGES["one weight"][0])))


def test_a_renamed_model_is_not_blamed_on_the_level(train):
    found = analysis.diff(train(), train(lambda model, step: step == 0 and tracer.watch(model, "Other")))
    assert found.shared == 0 and "no node name in common" in str(found) and "level 1000" not in str(found)
    with pytest.raises(analysis.NotFound, match="no node name in common"):
        found.plot()


def test_two_backward_passes_in_a_step_are_one_tensor(finished):
    def record(factor):
        torch.manual_seed(0)
        tracer.set_trace_level(1000)
        output = Net()(batch())
        output.sum().backward(retain_graph=True)
        (factor * output).square().sum().backward()
        return finished()

    run = record(1)
    assert run.values().duplicated(["step", "node", "phase", "output"]).any()
    same = analysis.diff(run, record(1), rtol=0)
    assert not same.differs and same.growth.compared.sum() == len(run.values().drop_duplicates(["node", "phase"]))
    assert analysis.diff(run, record(2)).first.phase == "backward"
