"""FLOPs against FlopCounterMode, and saved bytes against saved_tensors_hooks."""

import json

import pytest
import torch
from support import collector
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_support import Net, batch, sgd, train
from workloads import Block, Residual

import tracer
from tracer.adapters.torch import internals
from tracer.adapters.torch.metrics.costs import Costs
from tracer.protocol.tables import OUTSIDE


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.first, self.net, self.is_reentrant = nn.Linear(4, 4), Net(), is_reentrant

    def forward(self, x):
        return checkpoint(self.net, self.first(x), use_reentrant=self.is_reentrant)


MODELS = {
    "transformer": (lambda: nn.Sequential(nn.Linear(4, 16), Block(16, 2), Block(16, 2)), (2, 6, 4)),
    "resnet": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), Residual(4)), (2, 3, 8, 8)),
    "checkpoint": (lambda: Checkpointed(False), (5, 4)),
    "reentrant": (lambda: Checkpointed(True), (5, 4)),
}


def saved_bytes(model, x):
    own, found = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def pack(tensor):
        found[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x).square().mean()
    return sum(storage.nbytes() for address, storage in found.items() if address not in own)


@pytest.mark.parametrize("mode", ["alone", "checked", "op nodes", "autocast"])
@pytest.mark.parametrize("name", MODELS)
def test_the_totals_are_pytorch_s(finished, name, mode):
    make, shape = MODELS[name]
    model, x = make(), torch.randn(shape)

    def precision():
        return torch.autocast("cpu", enabled=mode == "autocast")

    with FlopCounterMode(display=False) as counter:
        with precision():
            loss = model(x).square().mean()
        forward = counter.get_total_flops()
        loss.backward()
    with precision():
        expected_bytes = saved_bytes(model, x)
    tracer.configure(nodes="op" if mode == "op nodes" else None)
    tracer.set_trace_level(1000 if mode == "op nodes" else 0)
    tracer.set_checked_mode(mode == "checked", ignore="stale_gradient")
    tracer.set_node_costs(True)
    for _ in range(3):
        with precision():
            loss = model(x).square().mean()
        loss.backward()
    run = finished()
    costs = run.costs()
    assert costs.groupby("phase").flops.sum().to_dict() == dict(
        forward=forward, backward=counter.get_total_flops() - forward
    )
    assert costs.saved_bytes.sum() == expected_bytes and set(costs.step) == {0}
    assert list(run.steps().flops) == [counter.get_total_flops()] * 3
    assert costs.query("node == @OUTSIDE").flops.sum() == 0


def test_each_node_s_share_by_hand(finished):
    tracer.set_node_costs(True)
    train(Net())
    rows = finished().costs().set_index(["node", "phase"])
    assert rows.flops[rows.flops > 0].to_dict() == {
        ("Net.fc", "forward"): 2 * 5 * 4 * 8,
        ("Net.fc", "backward"): 2 * 5 * 4 * 8,  # the input needs no gradient
        ("Net.head", "forward"): 2 * 5 * 8 * 2,
        ("Net.head", "backward"): 2 * 2 * 5 * 8 * 2,
    }
    # The head saves its input too, but the activation has saved that storage first.
    saved = rows.xs("forward", level="phase")
    assert saved.saved_bytes.to_dict() == {"Net.fc": 80, "Net.act": 160, "Net.head": 0, "Net": 0, OUTSIDE: 40}
    assert (saved.total_flops["Net"], saved.total_saved_bytes["Net"]) == (480, 240)


@pytest.mark.parametrize("timing", [False, True])
def test_only_new_shapes_are_measured(finished, monkeypatch, timing):
    measured, add_op, modes = set(), Costs.add_op, []
    monkeypatch.setattr(Costs, "add_op", lambda self, *args: (measured.add(len(modes)), add_op(self, *args))[1])
    tracer.set_node_costs(True)
    tracer.set_node_timing(timing)
    model = Net()
    for size in (5, 5, 3, 3, 5, 5):
        train(model, inputs=lambda: batch(size))  # noqa: B023
        modes.append(len(internals.dispatch_modes()))
    run = finished()
    assert modes == [1, 0, 1, 0, 0, 0] and {0, 2} <= measured and not measured & {4, 5}
    assert run.costs(nodes="Net.fc", phase="forward")[["step", "flops"]].values.tolist() == [
        [0, 320],
        [2, 192],
        [4, 320],
    ]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inference(finished, context):
    model, x = MODELS["resnet"][0]().append(nn.Linear(6, 2)).eval(), torch.randn(2, 3, 8, 8)
    with FlopCounterMode(display=False) as counter:
        model(x)
    tracer.set_node_costs(True)
    with context():
        model(x), model(x)
    costs = finished().costs()
    assert (costs.flops.sum(), costs.saved_bytes.sum()) == (counter.get_total_flops(), 0)


def test_a_step_that_begins_inside_an_op_counts_each_op_once(finished):
    model = Net()
    tracer.set_checked_mode(True)
    tracer.set_node_costs(True)
    model.fc.weight.norm()  # as FSDP computes with the parameters before the first call
    train(model, 2)
    assert len(internals.dispatch_modes()) == 1 and list(finished().steps().flops) == [1120] * 2


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_compiled_model_keeps_its_results(finished, is_checked):
    weights = []
    for is_on in (False, True):
        torch.manual_seed(0)
        if is_on:
            tracer.set_node_costs(True)
            tracer.set_checked_mode(is_checked)  # which runs the region's ops a second time
        weights.append(train(torch.compile(Net(), backend="aot_eager"), 3).fc.weight)
    costs = finished().costs()
    assert torch.equal(*weights) and costs.flops.sum() == 1120 and costs.saved_bytes.sum() >= 280


def test_a_gan_s_generator_gets_its_backward_pass(finished):
    tracer.set_node_costs(True)
    generator, critic = tracer.watch(nn.Linear(3, 4), "G"), tracer.watch(Net(), "D")
    optimizers = sgd(generator), sgd(critic)
    for _ in range(2):
        fake = generator(torch.randn(5, 3))
        critic(fake.detach()).mean().backward()
        optimizers[1].step()
        critic(fake).mean().backward()
        optimizers[0].step()
    assert finished().costs(nodes="G", phase="backward", steps=1).flops.tolist() == [2 * 5 * 3 * 4]


def test_show_and_the_report(finished, tmp_path):
    tracer.set_node_costs(True)
    tracer.set_node_timing(True)
    model = Net()
    train(model, 5, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    run = finished()
    text = collector("show", run.id, "--dir", run.dir).stdout
    assert (
        "parameters 232 bytes, gradients 232 bytes, optimizer state 232 bytes, saved for the backward pass 280" in text
    )
    assert "a step has 1.12 kFLOP" in text and "GFLOP/s" in text
    shown = json.loads(collector("show", run.id, "--dir", run.dir, "--json").stdout)
    assert shown["costs"][0]["node"] == "Net.act"
    times = run.timings(nodes="Net.fc").groupby("step").self_ns.sum()
    rates = {row["node"]: row["flops_per_s"] for row in shown["timing_by_kind"]["training"]}
    assert rates["Net.fc"] == pytest.approx((640e9 / times).median()) and rates["Net.act"] is None
    collector("report", run.id, "--dir", run.dir, "-o", tmp_path / "report.html")
    assert "optimizer state 232 bytes" in (tmp_path / "report.html").read_text()


def test_an_op_without_a_formula_is_named(finished):
    tracer.set_node_costs(True)
    train(nn.Sequential(nn.Linear(4, 16), Block(16, 2)), inputs=lambda: torch.randn(2, 6, 4))
    with FlopCounterMode(display=False) as counter:
        nn.functional.scaled_dot_product_attention(*[torch.randn(1, 1, 4, 4)] * 3)
    notes = " ".join(finished().notes().message)
    assert ("no FLOP formula for scaled_dot_product" in notes) == (counter.get_total_flops() == 0)
