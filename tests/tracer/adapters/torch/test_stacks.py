"""The examples of real training stacks, and their usual variations, get names and step numbers from the one line."""

import os
import runpy
from unittest import mock

import lightning
import pytest
import stacks
import torch
from support import ROOT
from torch import nn
from torch.utils.data import DataLoader
from torch_support import abs_sum, steps_of

import tracer

pytestmark = pytest.mark.filterwarnings("ignore")


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")


def counts(run):
    steps = run.steps()
    assert list(steps.step) == list(range(len(steps))) and run.notes().empty
    return list(steps.train_step.fillna(-1)), list(steps.updates)


@pytest.mark.parametrize("every", [1, 3])
def test_hugging_face_s_trainer(finished, every):
    tracer.configure(every=every)
    names = example("hf_trainer")
    run, model = finished(), names["model"]
    assert counts(run) == ([0, 1, 2, 3, -1, -1, 4, 5, 6, 7, -1, -1], [0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 4, 4])
    logged = [entry["loss"] for entry in names["trainer"].state.log_history if "loss" in entry]
    assert list(run.steps().loss.dropna().to_numpy().reshape(4, 2).sum(1)) == pytest.approx(logged, abs=1e-3)
    nodes = run.nodes().groupby("kind").node.agg(set)
    assert nodes["parameter"] == {name for name, _ in model.named_parameters("GPT2LMHeadModel")}
    assert nodes["module"] <= {name for name, _ in model.named_modules(prefix="GPT2LMHeadModel")}
    inner = "GPT2LMHeadModel.transformer.h.1.mlp.c_fc"
    assert steps_of(run, inner) == list(range(0, 12, every))
    assert steps_of(run, f"{inner}.weight", "backward") == [n for n in (0, 1, 2, 3, 6, 7, 8, 9) if n % every == 0]


@pytest.mark.parametrize(("every", "nodes"), [(1, "module"), (3, "module"), (3, "op")])
def test_lightning(finished, every, nodes):
    tracer.configure(every=every, nodes=nodes)
    example("lightning_module")
    run = finished()
    trains, updates = counts(run)
    assert trains == [-1, -1, 0, 1, 2, 3, -1, -1, -1, 4, 5, 6, 7, -1, -1, -1]
    assert updates == [0, 0, 0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 4, 4, 4]
    parts = ["encoder.0", "encoder.1", "encoder", "decoder", "error"]
    assert list(run.nodes().query("kind == 'module'").node) == [f"Autoencoder.{part}" for part in parts]
    assert steps_of(run, "Autoencoder.error") == list(range(0, 16, every))
    assert steps_of(run, "Autoencoder.decoder.weight", "backward") == [n for n in range(0, 16, every) if trains[n] >= 0]
    assert not {"addcdiv", "lerp"} & set(run.nodes().op)  # Adam's, which runs the batch as its closure


class Lit(lightning.LightningModule):
    def __init__(self, training, validation, has_metric):
        super().__init__()
        self.body, self.metric = nn.Sequential(nn.Linear(2, 2)), nn.Identity()
        self.calls, self.has_metric = (training, validation), has_metric

    def forward(self, x):
        return self.body(x)

    def training_step(self, batch):
        return self.get_submodule(self.calls[0])(batch).sum()

    def on_train_batch_end(self, outputs, batch, index):
        if self.has_metric:
            self.metric(batch)

    def validation_step(self, batch):
        self.get_submodule(self.calls[1])(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize("variation", [("body", "", False), ("", "body", False), ("body", "body", True)], ids=str)
def test_lightning_where_validation_and_training_call_different_modules(finished, variation, every):
    tracer.configure(every=every)
    tracer.set_trace_level(1000)
    data = DataLoader(torch.randn(3, 2))
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    lightning.Trainer(max_epochs=2, **quiet).fit(Lit(*variation), data, data)
    assert counts(finished())[0] == [-1, -1, 0, 1, 2, -1, -1, -1, 3, 4, 5, -1, -1, -1]


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 2), nn.Linear(2, 1)

    def forward(self, noise):
        return self.generator(noise)

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self(batch)).sum())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.generator, self.critic)]


@pytest.mark.parametrize("every", [1, 3])
def test_lightning_has_the_same_steps_and_nodes_under_ddp(finished, every):
    found = []
    for strategy in ("auto", "ddp"):
        tracer.configure(every=every)
        tracer.set_trace_level(1000)
        model = tracer.watch(Gan(), "Gan")
        trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, barebones=True)
        with mock.patch.dict(os.environ):
            trainer.fit(model, DataLoader(torch.randn(4, 2)))
        run = finished()
        found.append((list(run.steps().trains), run.values()[["step", "node", "phase"]].values.tolist()))
    torch.distributed.destroy_process_group()
    assert found[0] == found[1] and found[0][0] == ["Gan.generator", "Gan.critic"] * 4


def test_fabric_s_wrapper_is_left_out_of_names(finished):
    tracer.set_trace_level(1)
    lightning.Fabric(accelerator="cpu").setup(nn.Sequential(nn.Linear(2, 2)))(torch.ones(2))
    assert list(finished().nodes().query("kind == 'module'").node) == ["Sequential.0", "Sequential"]


def test_accumulation_by_hand(finished):
    names = example("accumulation")
    run = finished()
    assert counts(run) == (list(range(6)), [0, 0, 1, 1, 1, 2])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
    losses = [nn.functional.mse_loss(model(names["inputs"][at]), names["targets"][at]) / 3 for at in range(3)]
    own = [abs_sum(torch.autograd.grad(loss, model[0].weight)[0]) for loss in losses]
    assert list(run.steps().loss[:3]) == [loss.item() for loss in losses]
    assert list(run.values(nodes="Sequential.0.weight", phase="backward").abs_sum[:3]) == pytest.approx(own)


def test_the_recipe_s_checks_pass_on_a_plain_loop_and_see_a_leak(finished, shared_daemon):
    def leak(node, phase, value):
        kept.append(value.detach().repeat(*[2] * value.dim(), 100))

    trial, kept = stacks.Trial("plain", "none", "statistics", 16), []
    untraced, traced = stacks.train_each([trial._replace(mode=stacks.UNTRACED), trial])
    assert (traced.digest, traced.survivors) == (untraced.digest, untraced.survivors)
    assert list(stacks.faults_in_store(shared_daemon.store, trial, rank=0)) == []
    assert list(stacks.faults_in_store(shared_daemon.store, trial._replace(steps=18), rank=0)) != []
    tracer.register_op_hook(leak)
    faults = "; ".join(stacks.faults_in_process(stacks.train(trial._replace(mode="shapes")), untraced))
    assert "outlive their step" in faults and "bytes" in faults
