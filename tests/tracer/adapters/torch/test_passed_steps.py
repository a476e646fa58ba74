"""In the steps that `every` or a budget passes over, the hooks are off, and the counts stay right."""

import json
import pickle
import threading
import warnings

import pandas as pd
import pytest
import torch
from support import collector, wait_until
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils.checkpoint import checkpoint
from torch_support import Apply, Net, batch, sgd, steps_of, train

import analysis
import tracer
from tracer.core.budget import FIRST_STEPS

NEXT_TO_NOTHING = 1e-12
COUNTS = ["step", "train_step", "updates", "loss", "loss_scale"]


def usual():
    train(Net(), 30, loss=lambda output: nn.MSELoss()(output, output.detach() + 1))


def accumulation():
    model = Net()
    optimizer = sgd(model)
    for index in range(30):
        model(batch()).sum().backward()
        if index % 4 == 3:
            optimizer.step()


def validation():
    model = Net()
    optimizer = sgd(model)
    for _ in range(3):
        train(model.train(), 7, optimizer)
        with torch.no_grad():
            for _ in range(6):
                model.eval()(batch())


def inference():
    first, second = Net().eval(), nn.Linear(2, 2).eval()
    with torch.inference_mode():
        for _ in range(30):
            second(first(batch()))


def gan():
    generator, critic = nn.Sequential(nn.Linear(4, 4)), Net()
    for_generator, for_critic = sgd(generator), sgd(critic)
    for _ in range(10):
        critic(batch()).mean().backward()
        fake = generator(batch())
        critic(fake.detach()).mean().backward()
        for_critic.step()
        critic(fake).mean().backward()
        for_generator.step()


def twins_and_two_passes():
    model = Net()
    for _ in range(20):
        loss = (model(batch()) - checkpoint(model, batch(), use_reentrant=False)).sum()
        loss.backward(retain_graph=True)
        loss.backward()


def reentrant_checkpoint():
    model = Net()
    for _ in range(20):
        checkpoint(model.head, model.fc(batch()), use_reentrant=True).sum().backward()


def root_never_called():
    model = Net()
    optimizer = sgd(model)
    for _ in range(15):
        optimizer.step(lambda: model.head(model.act(model.fc(batch()))).sum().backward())
    with torch.no_grad():
        for _ in range(10):
            model.act(model.head(model.act(model.fc(batch()))))


def backward_inside_a_call():
    net = Net()
    model = Apply(lambda x: (net(x).sum().backward(), net(x)))
    model.net = net
    for _ in range(20):
        model(batch())


def scaled():
    model, scaler = Net(), torch.amp.GradScaler("cpu", growth_interval=7)
    optimizer = sgd(model)
    for _ in range(20):
        scaler.scale(model(batch()).mean()).backward()
        scaler.step(optimizer)
        scaler.update()


def by_hand():
    model = Net()
    optimizer = sgd(model)
    for number in [*range(12), *range(13, 40)]:
        tracer.step(number)
        train(model, 2, optimizer)


LOOPS = [usual, accumulation, validation, inference, gan, twins_and_two_passes, root_never_called]
LOOPS += [reentrant_checkpoint, backward_inside_a_call, scaled, by_hand]


def run_loop(loop, finished, **options):
    torch.manual_seed(0)
    tracer.configure(**options)
    tracer.set_trace_level(1000)
    loop()
    return finished()


@pytest.mark.parametrize("loop", LOOPS)
def test_counts_losses_and_values_are_those_of_a_run_that_records_all(finished, loop):
    whole = run_loop(loop, finished)
    for options in (dict(every=9), dict(budget=NEXT_TO_NOTHING)):
        run = run_loop(loop, finished, **options)
        steps = run.steps()
        pd.testing.assert_frame_equal(steps[COUNTS], whole.steps()[COUNTS])
        assert list(steps.wait_ns.isna()) == list(whole.steps().wait_ns.isna())
        recorded = list(steps.query("level > 0").step)
        assert recorded == [n for n in steps.step if n % 9 == 0] or "budget" in options
        assert 0 < len(recorded) <= 2 * FIRST_STEPS + 1
        rows, expected = (r.values(steps=recorded, phase="forward")[["step", "node", "abs_sum"]] for r in (run, whole))
        pd.testing.assert_frame_equal(rows, expected)


@pytest.mark.parametrize("nodes", ["module", "op"])
@pytest.mark.parametrize("is_training", [True, False])
def test_no_hook_is_on_inside_a_step_that_is_passed_over(finished, nodes, is_training):
    seen = []

    def look(x):
        hooks = _global_forward_pre_hooks, _global_forward_hooks, model[0].weight._backward_hooks
        seen.append(any(hooks) or bool(torch._C._len_torch_dispatch_stack()))
        pickle.dumps(model[0])
        return x

    model = nn.Sequential(nn.Linear(4, 4), Apply(look)).train(is_training)
    optimizer = sgd(model)
    tracer.configure(every=10, nodes=nodes)
    tracer.set_trace_level(1000)
    for _ in range(21):
        train(model, 1, optimizer) if is_training else model(batch())
    assert seen == [n % 10 == 0 for n in range(21)]
    assert steps_of(finished(), "Sequential.0") == [0, 10, 20]
    assert not (_global_forward_pre_hooks or _global_forward_hooks)


def test_ops_come_back_after_checked_mode_ends_in_a_step_that_is_passed_over(finished):
    tracer.configure(every=2, nodes="op")
    tracer.set_trace_level(1000)
    tracer.set_checked_mode(True)
    model = train(Net(), 2)
    tracer.set_checked_mode(False)
    train(model)
    assert steps_of(finished(), "Net.act/tanh") == [0, 2]


def test_inference_goes_on_after_an_error_whose_traceback_is_kept(finished):
    model = Net().eval()
    tracer.configure(every=3)
    tracer.set_trace_level(1000)
    model(batch())
    with pytest.raises(RuntimeError) as kept:
        model(torch.ones(3))
    wait_until(lambda: _global_forward_pre_hooks)
    for _ in range(5):
        model(batch())
    assert kept and steps_of(finished(), "Net") == [0, 3, 6]


def test_calls_on_two_threads_are_all_counted(finished):
    inside, may_end = threading.Event(), threading.Event()
    model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: len(x) == 1 and (inside.set(), may_end.wait(30)))).eval()
    tracer.configure(every=100)
    tracer.set_trace_level(1000)
    model(batch())
    thread = threading.Thread(target=model, args=[batch(1)])
    thread.start()
    assert inside.wait(30)
    for _ in range(3):
        model(batch())
    may_end.set()
    thread.join()
    assert len(finished().steps()) == 5


def test_a_compiled_model_is_compiled_once_more_at_most(finished):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(Net(), backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    tracer.configure(every=3)
    tracer.set_trace_level(1000)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        train(model, 4)
        compiled = len(graphs)
        train(model, 12)
    assert compiled == len(graphs) <= 2
    assert list(finished().steps().updates) == list(range(1, 17))


def test_a_budget_gives_a_gan_s_generator_its_gradients(finished, monkeypatch):
    monkeypatch.setattr("tracer.core.budget.Budget._review", lambda *args: None)  # so that it records one step in two
    run = run_loop(gan, finished, budget=0.5)
    assert len(set(run.values().step)) < 20
    assert [step for step in steps_of(run, "Sequential.0.weight", "backward") if step > FIRST_STEPS]


def test_checked_mode_sees_a_step_that_the_budget_passes_over(finished):
    tracer.configure(budget=NEXT_TO_NOTHING)
    tracer.set_trace_level(1000)
    tracer.set_checked_mode(True)
    model = train(Net(), 20)
    train(model, loss=lambda output: output.abs().neg().sqrt().sum())
    run = finished()
    assert run.alarms()[["step", "op"]].to_numpy().tolist() == [[20, "sqrt"]]
    assert steps_of(run, "Net") == list(range(FIRST_STEPS))
    assert "checks and budget" in list(run.notes().topic)


def test_diff_compares_the_training_steps_that_both_budgets_chose(finished, monkeypatch):
    def run(rate, validates):
        monkeypatch.setattr("tracer.core.budget.Budget._review", lambda _, kind, *args: setattr(kind, "rate", rate))
        torch.manual_seed(0)
        tracer.configure(budget=0.01)
        tracer.set_trace_level(1000)
        model = Net()
        optimizer = sgd(model)
        for _ in range(6):
            train(model.train(), 10, optimizer, inputs=lambda: batch(int(torch.randint(1, 99, ()))))
            for _ in range(validates):
                model.eval()(torch.ones(1, 4))
        return finished()

    sparse, dense = run(0.1, 0), run(0.3, 3)
    chosen = [set(run.steps().query("level > 0").train_step.dropna()) for run in (sparse, dense)]
    assert len(chosen[0]) > 2 * FIRST_STEPS and chosen[0] < chosen[1]
    difference = analysis.diff(sparse, dense)
    assert not difference.differs and (difference.growth.compared > 0).sum() == len(chosen[0])


@pytest.mark.parametrize("options", [{}, dict(every=2)])
def test_each_step_stores_its_overhead_and_show_prints_it(finished, options):
    tracer.configure(**options)
    tracer.set_trace_level(1000)
    train(nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))), 20)
    run = finished()
    steps = run.steps()[1:]
    assert ((steps.overhead_ns > 0) & (steps.overhead_ns <= steps.duration_ns)).all()
    shown = json.loads(collector("show", run.id, "--dir", run.dir, "--json").stdout)["overhead"]
    assert shown["share"] == pytest.approx((steps.overhead_ns + steps.sender_ns).sum() / steps.duration_ns.sum())
    assert f"overhead {shown['share']:.2%} of step time" in collector("show", run.id, "--dir", run.dir).stdout


def test_each_window_of_full_tensors_is_recorded_under_a_budget(finished):
    model, windows = Net(), [30, 31, 32, 60, 61, 62]
    optimizer = sgd(model)
    tracer.configure(budget=0.001)
    for number in range(70):
        tracer.set_trace_level(1_000_000 if number in windows else 1000)
        model(batch()).sum().backward()
        optimizer.step()
    run = finished()
    assert all(run.tensor("Net.fc", step).shape == (5, 8) for step in windows)
    assert (run.steps().level > 0).sum() < 20
