import gc
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch_support import Apply, Net, batch, steps_of, train

import tracer

NET = {"Net", "Net.fc", "Net.act", "Net.head", "Net.fc.weight", "Net.fc.bias", "Net.head.weight", "Net.head.bias"}


@pytest.fixture(autouse=True)
def traced(finished):
    tracer.set_trace_level(1000)


def names(run):
    assert run.nodes().node.is_unique
    return set(run.nodes().node)


def test_the_nodes_table(finished):
    train(Net(), 2)
    nodes = finished().nodes().set_index("node")
    assert set(nodes.index) == NET
    assert list(nodes.loc["Net.fc", ["kind", "module", "op", "parent"]]) == ["module", "fc", "Linear", "Net"]
    assert list(nodes.loc["Net.fc.bias", ["kind", "module", "parent"]]) == ["parameter", "fc", "Net.fc"]
    assert nodes.module["Net"] == ""
    assert list(nodes.inputs["Net.head"]) == ["Net.act", "Net.head.weight", "Net.head.bias"]
    assert (nodes.file["Net.act"], nodes.line["Net.act"]) == (
        Net.forward.__code__.co_filename,
        Net.forward.__code__.co_firstlineno + 1,
    )


def test_inputs_are_found_through_ops_and_keywords(finished):
    class Residual(Net):
        def forward(self, x):
            hidden = self.fc(x)
            return self.head(input=hidden + self.act(hidden))

    train(Residual())
    inputs = finished().nodes().set_index("node").inputs["Residual.head"]
    assert list(inputs[:2]) == ["Residual.fc", "Residual.act"]


def test_a_part_called_by_itself_is_named_from_its_owner(finished):
    model = nn.ModuleDict({"inner": Net()})
    model["inner"].fc(batch())
    assert steps_of(finished(), "ModuleDict.inner.fc") == [0]


def test_wrappers_are_left_out(finished):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Net()
    model.fc = checkpoint_wrapper(model.fc)
    train(model)
    train(nn.DataParallel(model))
    run = finished()
    assert names(run) == NET
    assert steps_of(run, "Net") == steps_of(run, "Net.fc", "backward") == [0, 1]


def test_what_a_checkpoint_wrapper_runs_again_is_known(finished):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    train(nn.Sequential(nn.Linear(4, 4), checkpoint_wrapper(Net())), 2)
    assert finished().notes().empty


def test_a_wrapper_in_eval_mode_around_a_model_that_trains(finished):
    model = nn.DataParallel(Net()).eval()
    model.module.train()
    for _ in range(2):
        (model(batch()) + model(batch())).sum().backward()
    assert list(finished().steps().kind) == ["training"] * 2


def test_watch_before_and_after_the_first_call(finished):
    first, second = tracer.watch(Net(), "student"), Net()
    train(first), train(second)
    tracer.watch(second, "teacher")
    train(second)
    run = finished()
    assert [steps_of(run, f"{name}.fc.weight", "backward") for name in ("student", "Net", "teacher")] == [[0], [1], [2]]


def test_modules_made_on_the_fly(finished):
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

        def forward(self, x):
            return nn.ReLU()(nn.ReLU()(self.layers[:1](x)))

    train(Lazy(), 2)
    run = finished()
    for name in ("Lazy/ReLU", "Lazy/ReLU#2", "Lazy/Sequential", "Lazy.layers.0"):
        assert steps_of(run, name) == [0, 1]


def test_a_model_that_another_calls_but_does_not_own(finished):
    teacher = Net()
    train(nn.Sequential(nn.Linear(4, 4), Apply(lambda x: teacher(x))), 2)
    run = finished()
    assert steps_of(run, "Net.fc.weight", "backward") == steps_of(run, "Sequential") == [0, 1]


def test_a_layer_replaced_or_wrapped_during_training(finished):
    model = train(Net())
    model.head = nn.Sequential(OrderedDict(base=model.head, extra=nn.Linear(2, 2)))
    train(model, 2)
    run = finished()
    assert steps_of(run, "Net.head.weight", "backward") == [0]
    assert steps_of(run, "Net.head.base.weight", "backward") == steps_of(run, "Net.head.extra") == [1, 2]


def test_a_model_that_becomes_part_of_a_larger_one(finished):
    body = train(Net())
    train(nn.Sequential(body))
    run = finished()
    assert steps_of(run, "Net.fc.weight", "backward") == [0]
    assert steps_of(run, "Sequential.0.fc.weight", "backward") == [1]


def test_a_trunk_that_two_models_share(finished):
    trunk = nn.Linear(4, 4)
    actor, critic = nn.Sequential(trunk, nn.Linear(4, 2)), nn.Sequential(trunk, nn.Linear(4, 1))
    for _ in range(2):
        (actor(batch()).sum() + critic(batch()).sum()).backward()
    run = finished()
    assert steps_of(run, "Sequential.0") == steps_of(run, "Sequential@2.0") == [0, 1]


def test_the_tracer_keeps_no_model_or_activation_alive(finished):
    tracer.set_node_timing(True)
    gc.disable()
    try:
        model = Net()
        output = nn.Sequential(model)(batch())
        output.sum().backward()
        references = [weakref.ref(thing) for thing in (model, model.fc.weight, output)]
        del model, output
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_an_interrupted_call_is_forgotten(finished):
    def interrupt(x):
        raise KeyboardInterrupt

    model = Net()
    act, model.act = model.act, Apply(interrupt)
    with pytest.raises(KeyboardInterrupt), torch.no_grad():
        model(batch())
    model.act = act
    train(model, 2)
    assert steps_of(finished(), "Net") == [1, 2]


def test_a_slice_of_a_sequential_is_part_of_its_model(finished):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    for _ in range(3):
        model[:2](batch()).sum().backward()
    run = finished()
    assert steps_of(run, "Sequential.1") == [0, 1, 2]
    assert "Sequential[0..1]" in names(run) and not any("@" in name for name in names(run))


def test_pruning_renames_a_parameter(finished):
    model = train(Net())
    prune.random_unstructured(model.fc, "weight", 0.5)
    train(model)
    run = finished()
    assert (steps_of(run, "Net.fc.weight", "backward"), steps_of(run, "Net.fc.weight_orig", "backward")) == ([0], [1])


def test_a_parameter_outside_any_model_is_noted(finished):
    model, scale = Net(), nn.Parameter(torch.ones(7))
    train(model, 2, torch.optim.SGD([*model.parameters(), scale]), loss=lambda output: output.sum() * scale.sum())
    assert "a parameter of shape [7]" in finished().notes().message.item()


def test_a_filter_that_leaves_nothing_is_noted(finished):
    tracer.configure(include="fc")
    train(Net(), 2)
    assert "An example of a node's name is Net.fc." in finished().notes().message.item()


def test_a_tied_parameter_is_an_input_under_its_one_name(finished):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    train(model)
    graph = finished().graph()
    assert graph.node("Sequential.1").inputs == ["Sequential.0", "Sequential.0.weight"]
    assert graph.children(graph.node("Sequential.0")) == [graph.node("0")]
