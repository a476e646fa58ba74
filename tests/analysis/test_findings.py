"""Each finding fires on a real run with its fault planted, and none on healthy runs."""

import copy
import json
import time

import pytest
import torch
import workloads
from place_support import launched
from support import ROOT, collector, python_with_torch, write_script
from torch import nn
from torch.nn import functional as F
from torch_support import Apply, run_case

import analysis
import tracer

COLUMNS = ["kind", "node", "step", "rank", "message", "evidence", "next_step"]


@pytest.fixture(autouse=True)
def traced(finished):
    torch.manual_seed(0)
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)


def mlp(activation=nn.ReLU, depth=2, gain=1.0):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(16, 16), activation())]
    with torch.no_grad():
        for layer in layers[::2]:
            layer.weight *= gain
    return tracer.watch(nn.Sequential(*layers, nn.Linear(16, 4)), "Net")


def batch(step=0, size=32):
    x = torch.randn(size, 16)
    return x, x[:, :4].argmax(1)


def fit(model, steps=30, optimizer=None, batch=batch, loss=F.cross_entropy, after=lambda step: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.003)
    for step in range(steps):
        x, y = batch(step)
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
        after(step)


def sgd(model, lr):
    return torch.optim.SGD(model.parameters(), lr)


def vanishing():
    fit(mlp(nn.Sigmoid, 10), 10)


def exploding_over_steps():
    model = mlp(nn.Identity)
    fit(model, 6, sgd(model, 10), loss=lambda out, y: F.mse_loss(out, F.one_hot(y, 4).float()))


def exploding_backward():
    model = mlp(nn.Tanh, 50, gain=6)
    fit(model, 3, sgd(model, 1e-9))


def exploding_forward():
    model = mlp(depth=10, gain=10)
    fit(model, 3, sgd(model, 1e-12))


def dead():
    model = mlp()
    fit(model, after=lambda step: step == 10 and model[2].bias.data.fill_(-20))


def dead_functional():
    model = mlp(lambda: Apply(F.relu))
    model[2].bias.data.fill_(-20)
    fit(model, 8)


def saturated(activation=nn.Tanh):
    model = mlp(activation)
    model[0].weight.data *= 500
    fit(model, 8)


def detached():
    model = mlp()
    model[1] = Apply(torch.Tensor.detach)
    fit(model, 8)


def rounded():
    model = mlp()
    model[1] = Apply(torch.round)
    fit(model, 8)


def left_out():
    model = mlp()
    fit(model, 10, torch.optim.Adam([p for p in model.parameters() if p is not model[2].weight]))


def never_updated():
    model = mlp()
    for _ in range(25):
        model(batch()[0]).square().mean().backward()


def in_float16(factor, loss_factor):
    model = mlp()
    model[0].weight.data *= factor
    with torch.autocast("cpu", torch.float16, cache_enabled=False):
        fit(model, 4, loss=lambda out, y: loss_factor * F.cross_entropy(out.float(), y))


def spike_in_a_layer():
    model, factor = mlp(), [1]
    model[1] = Apply(lambda x: factor[0] * x.relu())
    fit(model, 40, after=lambda step: factor.__setitem__(0, 100 if step == 24 else 1))


def spike_in_the_targets():
    def wrong(step):
        x = torch.randn(32, 16)
        return x, x[:, :4] + 5 * (step == 25)

    fit(mlp(), 40, batch=wrong, loss=F.mse_loss)


def nan():
    model, shift = mlp(), [0]
    model[1] = Apply(lambda x: (x.abs() + 1 - shift[0]).log())
    fit(model, 12, after=lambda step: shift.__setitem__(0, 2 * (step == 6)))


def slow_node():
    model, pause = mlp(), [0]
    model[3] = Apply(lambda x: time.sleep(pause[0]) or x.relu())
    fit(model, 20, after=lambda step: pause.__setitem__(0, step == 11))


def slow_loader():
    fit(mlp(), 14, batch=lambda step: time.sleep(0.08) or batch())


FAULTS = {
    vanishing: ("vanishing_gradient", "Net.0", ...),
    exploding_over_steps: ("exploding_gradient", ..., ...),
    exploding_backward: ("exploding_gradient", ..., ...),
    exploding_forward: ("exploding_gradient", ..., ...),
    dead: ("dead_activation", "Net.3", ...),
    dead_functional: ("dead_activation", "Net.2", ...),
    saturated: ("saturated_activation", "Net.1", ...),
    (lambda: saturated(nn.Sigmoid)): ("saturated_activation", "Net.1", ...),
    detached: ("no_gradient", "Net.0.weight", ...),
    rounded: ("no_gradient", "Net.0.weight", ...),
    left_out: ("unchanged_parameter", "Net.2.weight", ...),
    never_updated: ("unchanged_parameter", "Net.0.weight", ...),
    (lambda: in_float16(15_000, 1e-3)): ("float16_limit", "Net.0", 0),
    (lambda: in_float16(1, 1e-4)): ("float16_limit", ..., ...),
    spike_in_a_layer: ("loss_spike", "Net.1", 25),
    spike_in_the_targets: ("loss_spike", None, 25),
    nan: ("not_finite", "Net.1", 7),
    slow_node: ("slow_step", "Net.3", 12),
    slow_loader: ("waiting_for_data", None, ...),
}


@pytest.mark.parametrize("train", FAULTS, ids=lambda train: f"{FAULTS[train][0]}-{train.__name__}")
def test_a_planted_fault_is_found(finished, train):
    train()
    found = finished().findings()
    kind, node, step = FAULTS[train]
    assert kind in set(found.kind), found.to_dict("records")
    first = found[found.kind == kind].iloc[0]
    assert node in (..., first.node) and (step is ... or first.step == step)
    assert first.message.endswith(".") and first.evidence and first.next_step
    # A run that blows up has a spike and a NaN too.
    assert kind == "exploding_gradient" or set(found.kind) == {kind}


@pytest.mark.slow
def test_a_leak(tmp_path):
    """In a process of its own: this one may have freed memory for a leak to fill."""
    script = write_script(
        tmp_path,
        """
        import time, torch
        model, outputs = torch.nn.Linear(4, 2048), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(70):
            outputs.append(model(torch.randn(1024, 4)))
            outputs[-1].mean().backward()
            time.sleep(0.1)
            optimizer.step()
        outputs.clear()
        """,
    )
    python_with_torch("-m", "tracer", "--level", 1, script, env={"TRACER_COLLECTOR": ""})
    assert list(analysis.open_run("traces").findings().kind) == ["growing_memory"]


@pytest.mark.parametrize("place", ["node", pytest.param("loader", marks=pytest.mark.slow)])
def test_a_straggler_under_ddp(tmp_path, shared_daemon, place):
    script = write_script(
        tmp_path,
        """
        import sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def pause(place):
            time.sleep(0.15 * (dist.get_rank() == 1 and place == sys.argv[1]))
        class Net(torch.nn.Linear):
            def forward(self, x):
                return pause("node") or super().forward(x)
        model = torch.nn.parallel.DistributedDataParallel(Net(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(14):
            pause("loader")
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        dist.destroy_process_group()
        """,
    )
    with launched("-m", "tracer", "--timing", script, place, ranks=2, TRACER_RUN=f"lag in {place}") as jobs:
        assert [job.wait(120) for job in jobs] == [0, 0]
    found = analysis.open_run(shared_daemon.store, f"lag in {place}").findings()
    assert found[["kind", "node", "rank"]].iloc[0].tolist() == ["straggler", "Net" if place == "node" else None, 1]
    assert found.message.str.contains("of rank 1's time is between steps").any() == (place == "loader")


def frozen_backbone():
    model = mlp()
    model[:3].requires_grad_(False)
    fit(model)


def zero_initialised_with_warm_up():
    model = mlp(depth=3)
    model[1] = nn.LayerNorm(16)
    nn.init.zeros_(model[-1].weight)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100_000)
    fit(model, 20, optimizer, after=lambda step: schedule.step())


class Attention(nn.Module):
    """With a key bias, whose true gradient is 0, and a branch that starts almost switched off."""

    def __init__(self, fill):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(4, 4) for _ in range(3))
        self.mask = Apply(lambda scores: scores.masked_fill(torch.ones(4, 4).triu(1).bool(), fill))
        self.scale = nn.Parameter(torch.full([4], 1e-6))

    def forward(self, x):
        tokens = x.unflatten(1, (4, 4))
        weights = self.mask(self.query(tokens) @ self.key(tokens).mT).softmax(-1)
        return x + (self.scale * (weights @ self.value(tokens))).flatten(1)


def causal_attention():
    model = nn.Sequential(nn.Linear(16, 16), *(Attention(-torch.inf) for _ in range(4)), nn.Linear(16, 4))
    fit(model, 20, sgd(model, 0.01))


def scaled_float16_with_a_mask():
    model = nn.Sequential(nn.Linear(16, 16), Attention(torch.finfo(torch.float16).min), nn.Linear(16, 4))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for _ in range(25):
        x, y = batch()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def validation_and_checkpoints():
    model = mlp()

    def validate(step):
        if step % 25 == 24:
            time.sleep(0.3)
            with torch.no_grad():
                model(batch(size=20_000)[0])

    fit(model, 75, after=validate)


def sampled():
    tracer.configure(every=7)
    fit(mlp(), 200)


def single_examples():
    fit(mlp(), 600, batch=lambda step: batch(size=1))


def sure_classifier():
    model = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
    x, y = batch()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    fit(model, 200, optimizer, lambda step: (x, (y[:, None] > 1).float()), F.binary_cross_entropy)


def target_network():
    model = mlp()
    teacher = copy.deepcopy(model)
    fit(model, batch=lambda step: (x := batch()[0], teacher(x).detach() + 1), loss=F.mse_loss)


def gan(is_detached=False):
    generator, critic = mlp(), nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(), nn.Linear(16, 1))
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    for step in range(120):
        optimizer, fake = optimizers[step % 2], generator(batch()[0])
        optimizer.zero_grad()
        if step % 2:
            F.softplus(-critic(fake.detach() if is_detached else fake)).mean().backward()
        else:
            (F.softplus(critic(fake.detach())) + F.softplus(-critic(torch.randn(32, 4)))).mean().backward()
        optimizer.step()


def wasserstein_gan():
    """The critic's last bias cancels in its own loss, and has a gradient only from the generator's."""
    generator, critic = mlp(), nn.Sequential(nn.Linear(4, 16), nn.LeakyReLU(), nn.Linear(16, 1))
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    for step in range(30):
        optimizer, fake = optimizers[step % 2], generator(batch()[0])
        loss = -critic(fake).mean() if step % 2 else critic(fake.detach()).mean() - critic(torch.randn(32, 4)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def late_critic():
    """Its loss has a weight of 0 at first, as in a VQGAN."""
    tracer.configure(keep_batches=True)
    model = mlp()
    optimizer = sgd(model, 0.01)
    for step in range(60):
        optimizer.zero_grad()
        (F.cross_entropy(model((pair := batch())[0]), pair[1]) * (step >= 30)).backward()
        optimizer.step()


def accumulation():
    model = mlp()
    optimizer = sgd(model, 0.01)
    for step in range(30):
        F.cross_entropy(model((pair := batch())[0]), pair[1]).backward()
        if step % 16 == 15:
            optimizer.step()


def op_nodes():
    tracer.configure(nodes="op")
    causal_attention()


def workload(name, prepare=lambda model: None):
    model, step = workloads.WORKLOADS[name]()
    prepare(model)
    for _ in range(12):
        step()
    return model


def transformer():
    workload("transformer")


def resnet():
    workload("resnet")


def tiny_with_orthogonal_weights():
    workload("tiny", lambda model: [nn.init.orthogonal_(layer.weight) for layer in model[::2]])


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    text = (ROOT / "tests/analysis/prose.txt").read_text()
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    for part in tokens.split(16, dim=1)[:8]:
        optimizer.zero_grad()
        model(part, labels=part).loss.backward()
        optimizer.step()


HEALTHY = [
    *(frozen_backbone, zero_initialised_with_warm_up, causal_attention, scaled_float16_with_a_mask, sampled, gan),
    *(validation_and_checkpoints, single_examples, sure_classifier, target_network, accumulation, op_nodes),
    *(wasserstein_gan, late_critic),
    *(transformer, resnet, tiny_with_orthogonal_weights, pytest.param(distilgpt2, marks=pytest.mark.slow)),
]


@pytest.mark.parametrize("train", HEALTHY)
def test_a_healthy_run_has_none(finished, train):
    train()
    run = finished()
    assert len(run.values(phase="backward")) and run.findings().to_dict("records") == []


@pytest.mark.parametrize("name", ["activation_checkpoint", "autocast_accumulate", "func_vmap_grad", "shared_modules"])
def test_a_healthy_sample_has_none(finished, name):
    run_case(name)
    assert finished().findings().to_dict("records") == []


def test_a_model_without_gradients_is_no_teacher_if_it_has_an_optimizer(finished):
    gan(is_detached=True)
    assert finished().findings().query("kind == 'no_gradient'").node.item() == "Net.0.weight"


def test_the_tiny_workload_does_lose_its_gradient(finished):
    """Fifty tanh layers with PyTorch's default weights: it is a measure of overhead, and cannot learn."""
    model = workload("tiny")
    assert model[0].weight.grad.norm() < 1e-10 * model[-2].weight.grad.norm()
    assert list(finished().findings().kind) == ["vanishing_gradient"]


@pytest.mark.parametrize("level", [0, 1])
def test_low_levels_still_see_the_loss(finished, level):
    tracer.set_node_timing(False)
    tracer.set_trace_level(level)
    spike_in_a_layer()
    (found,) = finished().findings().to_dict("records")
    assert (found["kind"], found["step"], found["node"]) == ("loss_spike", 25, None) and "1000" in found["next_step"]


def test_runs_with_almost_nothing(tmp_path, finished):
    tracer.step()
    crash = "import os, tracer; tracer.configure(dir='crashed'); tracer.set_trace_level(1); tracer.step()"
    python_with_torch("-c", crash + "; tracer.flush(); os._exit(1)", status=1, env={"TRACER_COLLECTOR": ""})
    for run in (finished(), analysis.open_run("crashed"), analysis.open_run(ROOT / "tests/stored/format-1")):
        assert list(run.findings().columns) == COLUMNS and run.findings().empty


def test_show_prints_them_with_names_as_text(finished):
    model = tracer.watch(mlp(), "[bold]'; DROP $x$\x1b")
    model[1] = Apply(torch.Tensor.detach)
    fit(model, 8)
    run = finished()
    shown = collector("show", run.id, "--dir", run.dir).stdout
    assert "finding (no_gradient): [bold]'; DROP $x$\\x1b.0.weight and 1 more parameter get no gradient." in shown
    (found,) = json.loads(collector("show", run.id, "--dir", run.dir, "--json").stdout)["findings"]
    assert list(found) == COLUMNS and found["step"] is None


def validate(model, x):
    with torch.no_grad():
        model(x)


@pytest.mark.parametrize("training_steps", [0, 6])
def test_a_nan_outside_training(finished, training_steps):
    model = mlp()
    fit(model, training_steps)
    for step in range(4):
        validate(model, batch()[0] / (step != 2))
    (found,) = finished().findings().itertuples()
    assert (found.kind, found.node, found.step) == ("not_finite", "Net.0", training_steps + 2)
    assert "The output of Net has a NaN" in found.message


def test_an_output_padded_with_nan_is_no_finding(finished):
    model = nn.Sequential(mlp(), Apply(lambda x: F.pad(x, (0, 1), value=torch.nan)))
    fit(model, 6, loss=lambda x, y: F.cross_entropy(x[:, :4], y), after=lambda step: validate(model, batch()[0]))
    assert finished().findings().empty


def test_a_finding_gives_the_training_step_if_validation_has_shifted_it(finished):
    model = mlp()
    fit(
        model,
        6,
        batch=lambda step: (batch()[0] / (step != 4), batch()[1]),
        after=lambda step: validate(model, batch()[0]),
    )
    (found,) = finished().findings().itertuples()
    assert found.step == 8 and found.evidence.endswith("Step 8 is training step 4.")
