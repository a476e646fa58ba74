"""Each tracker's own reader gets back the numbers that the training had."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import tracker_support
from support import python
from torch import nn
from tracker_support import assert_series, exponents, export, flags, mlflow_run, read, read_mlflow, wandb_records

import analysis
import tracer
from analysis.trackers import choice

STEPS, NAN_STEP = 8, 6
ODD_NAMES = ["acc@1", "acc#1", "acc_1", "Acc_1", "val", "val/loss", "../up", "step", "loss", "é" * 200]


@pytest.fixture(autouse=True)
def offline(isolated, monkeypatch, tmp_path):
    tracker_support.isolate(monkeypatch, tmp_path)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def rms(tensor):
    return tensor.double().square().mean().sqrt().item()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A stored run, and what its program saw. A NaN comes in `NAN_STEP`."""
    seen = SimpleNamespace(store=tmp_path_factory.mktemp("store"), losses=[], outputs=[], gradients=[], ratios=[])
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tracer.configure(dir=seen.store, run="baseline", histograms=4)
    tracer.set_trace_level(1000)
    tracer.set_node_timing(True)
    tracer.set_checked_mode(True)
    for step in range(STEPS):
        optimizer.zero_grad()
        output = model(torch.randn(5, 4) * (math.nan if step == NAN_STEP else 1))
        loss = output.square().mean()
        loss.backward()
        before = model.head.weight.detach().clone()
        optimizer.step()
        tracer.log({name: 100.0 * at + step for at, name in enumerate(ODD_NAMES)})
        seen.losses.append(loss.item())
        seen.outputs.append(output.detach())
        seen.gradients.append(rms(model.head.weight.grad))
        seen.ratios.append(rms(model.head.weight.detach() - before) / rms(before))
    assert tracer.finish()
    return seen


@pytest.mark.parametrize("tracker", ["tensorboard", "wandb", "mlflow"])
def test_the_tracker_has_the_numbers_of_the_training(trained, tracker):
    result = export("--dir", trained.store, *flags(tracker), "--json")
    scalars, histograms, texts = read(tracker)
    steps, run = range(STEPS), analysis.open_run(trained.store)

    assert math.isnan(trained.losses[NAN_STEP])
    assert_series(scalars["loss"], steps, trained.losses)
    assert_series(scalars["lr"], steps, [0.1] * STEPS)
    assert_series(scalars["step_ms"], steps, run.steps().duration_ns / 1e6)
    assert_series(scalars["Net.head/rms"], steps, map(rms, trained.outputs))
    assert_series(scalars["Net.head.weight/grad_rms"], steps, trained.gradients)
    assert_series(scalars["Net.head/not_finite"], range(NAN_STEP, STEPS), [10, 10])
    ratios = [value for _, value in scalars["Net.head.weight/update_ratio"]]
    assert ratios[:NAN_STEP] == pytest.approx(trained.ratios[:NAN_STEP], rel=1e-3)
    for phase in ("forward", "backward"):
        times = run.timings(nodes="Net.head", phase=phase)
        assert_series(scalars[f"Net.head/{phase}_ms"], steps, times.total_ns / 1e6)
    assert histograms["Net.head/log2_abs"] == [(step, exponents(trained.outputs[step])) for step in (0, 4)]
    first = run.alarms().iloc[0]
    step, text = texts[f"alarms/{first.kind}_0"][0]
    assert step == NAN_STEP and text.split() == first.message.split()

    # Each odd name has a series of its own, and one that the tracker accepts keeps its name.
    logged = {own[0][1]: key for key, own in scalars.items() if own == [(n, own[0][1] + n) for n in steps]}
    assert sorted(logged) == [100 * at for at in range(len(ODD_NAMES))]
    assert logged[100 * ODD_NAMES.index("loss")] == "loss_2" and "is written as" in result.stderr
    assert logged[100 * ODD_NAMES.index("Acc_1")] == "Acc_1"

    counts = dict(zip(["points", "histograms", "alarms"], (scalars, histograms, texts), strict=True))
    counts = {kind: sum(map(len, own.values())) for kind, own in counts.items()}
    assert (counts | dict(outcome="completed")).items() <= json.loads(result.stdout).items()
    assert "wrote nothing new" in export("--dir", trained.store, *flags(tracker)).stdout


@pytest.mark.slow
def test_wandb_draws_by_the_step_and_keeps_one_run(trained):
    export("--dir", trained.store, *flags("wandb"))
    assert [row["item"]["_step"] for row in wandb_records("history")] == list(range(STEPS))
    assert any(own.get("glob_name") == "*" and own["step_metric"] == "step" for own in wandb_records("metric"))
    export("--dir", trained.store, *flags("wandb"))
    assert len({path.name for path in Path("out").glob("wandb/offline-run-*/*.wandb")}) == 1
    assert {own["display_name"] for own in wandb_records("run")} == {"baseline"}


@pytest.mark.slow
def test_mlflow_gets_a_sqlite_store_in_the_directory(trained):
    export("--dir", trained.store, "--to", "mlflow", "-o", "out")
    uri = f"sqlite:///{Path('out/mlflow.db').absolute()}"
    found, (_, run) = read_mlflow(uri), mlflow_run(uri)
    assert_series(sorted(found.scalars["loss"]), range(STEPS), trained.losses)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "baseline") and found.texts and found.histograms
    assert not Path("mlruns").exists()


def test_a_deleted_export_is_made_again(trained):
    for tracker in ("tensorboard", "mlflow"):
        export("--dir", trained.store, *flags(tracker), "--nodes", "Net")
    next(Path("out").glob("events.*")).unlink()
    client, run = mlflow_run()
    client.delete_run(run.info.run_id)
    for tracker in ("tensorboard", "mlflow"):
        export("--dir", trained.store, *flags(tracker), "--nodes", "Net")
        assert_series(read(tracker).scalars["loss"], range(STEPS), trained.losses)


def test_steps_and_nodes_narrow_it(trained):
    export("--dir", trained.store, *flags("tensorboard"), "--steps", "2:5", "--nodes", "Net.head*")
    scalars, histograms, texts = read("tensorboard")
    assert {key.split("/")[0] for key in scalars if key.startswith("Net")} == {
        *("Net.head", "Net.head.weight", "Net.head.bias")
    }
    assert {step for own in (*scalars.values(), *histograms.values()) for step, _ in own} == {2, 3, 4} and not texts


def test_a_long_run_has_fewer_steps_of_its_nodes(trained, monkeypatch):
    monkeypatch.setattr(choice, "MAX_NODE_STEPS", 4)
    assert "one step in 3" in export("--dir", trained.store, *flags("tensorboard")).stderr
    scalars = read("tensorboard").scalars
    assert_series(scalars["Net.head/rms"], [0, 3, 6], map(rms, trained.outputs[::3]))
    assert len(scalars["loss"]) == STEPS and len(scalars["Net.head/not_finite"]) == 2
    for more in (["--steps", "0:"], ["--follow"]):
        shutil.rmtree("out")
        export("--dir", trained.store, *flags("tensorboard"), *more)
        assert len(read("tensorboard").scalars["Net.head/rms"]) == STEPS


def test_a_large_model_has_its_outer_modules_and_weights_from_end_to_end(finished):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(80)))
    tracer.set_trace_level(1000)
    model(torch.ones(2)).sum().backward()
    run = finished()
    assert "150 of the 401 nodes" in export(run.id, "--dir", run.dir, *flags("tensorboard")).stderr
    nodes = {key.split("/")[0] for key in read("tensorboard").scalars if "/" in key}
    assert {f"Sequential.{n}" for n in range(80)} | {"Sequential.0.0.weight", "Sequential.79.0.weight"} < nodes
    assert len(nodes) == 150 and not any(node.endswith("bias") for node in nodes)
    export(run.id, "--dir", run.dir, "--to", "tensorboard", "-o", "all", "--nodes", "*")
    assert sum(key.endswith("/rms") for key in tracker_support.read_tensorboard("all").scalars) == 401


def test_each_loss_of_a_gan_has_a_series_though_the_export_began_before_that_showed(finished, shared_daemon):
    models = [type(name, (nn.Linear,), {})(2, 2) for name in ("Critic", "Generator")]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    tracer.set_trace_level(1000)
    losses = []
    for step in range(6):
        optimizers[step % 2].zero_grad()
        losses.append(models[step % 2](torch.randn(3, 2)).square().mean())
        losses[-1].backward()
        optimizers[step % 2].step()
        assert tracer.flush()
        if step in (1, 3):
            export(tracer.current_run().id, "--dir", shared_daemon.store, *flags("tensorboard"))
            assert ("losses/Critic" in read("tensorboard").scalars) == (step == 3)
    export(finished().id, "--dir", shared_daemon.store, *flags("tensorboard"))
    scalars, losses = read("tensorboard").scalars, [loss.item() for loss in losses]
    assert_series(scalars["loss"], range(6), losses)
    assert_series(scalars["losses/Critic"], [0, 2, 4], losses[0::2])
    assert_series(scalars["losses/Generator"], [1, 3, 5], losses[1::2])


def test_tensorboard_shows_an_alarm_as_it_is():
    from tensorboard.plugin_util import markdown_to_safe_html

    from analysis.trackers.to_tensorboard import _text
    from analysis.trackers.tracker import Text

    value = _text(Text("alarms/nan_0", 0, 0, "NaN in <b>__a__</b>\n\n![](x.png) ```"))
    page = markdown_to_safe_html(value.tensor.string_val[0])
    assert page.strip() == "<pre><code>NaN in &lt;b&gt;__a__&lt;/b&gt;\n\n![](x.png) ```\n</code></pre>"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--to tensorboard", "needs -o DIR"),
        ("--to tensorboard -o file", "file is not one"),
        ("--to mlflow -o s3://bucket/logs", "directory on this machine"),
        ("--to tensorboard -o new --nodes Net.haed", "no node 'Net.haed'. Did you mean 'Net.head'"),
        ("--to tensorboard -o new --rank 3", "no rank 3"),
        ("--to tensorboard -o new --steps 50:", "no step in --steps 50:"),
        ("--to tensorboard -o out --steps 1:", "exported with --steps 0, and the curves would be mixed"),
        ("--follow -o trace.json", "--follow needs --to"),
        ("", "Missing option '--output'"),
    ],
)
def test_bad_input(trained, arguments, words):
    Path("file").touch()
    if "-o out" in arguments:
        export("--dir", trained.store, *flags("tensorboard"), "--steps", 0)
    with pytest.raises(ValueError, match=words):
        export("--dir", trained.store, *arguments.split())
    assert not Path("new").exists()


def test_an_error_of_the_tracker_is_passed_on(trained, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "123")
    with pytest.raises(OSError, match=r"MLflow says: .*123"):
        export("--dir", trained.store, *flags("mlflow"))


def test_a_missing_extra_is_named(trained):
    """W&B's directory of runs could pass for its package."""
    Path("wandb").mkdir()
    program = """if True:
        import importlib.util, sys
        from collector.commands import main
        sys.modules["tensorboard"] = sys.modules["mlflow"] = None
        sys.modules["wandb"] = importlib.util.module_from_spec(importlib.machinery.PathFinder.find_spec("wandb", ["."]))
        for name in ("tensorboard", "wandb", "mlflow"):
            sys.argv[1:] = ["export", "--to", name, "-o", "out"]
            try:
                main()
            except SystemExit as exit:
                print(exit.code)
    """
    done = python("-c", program, env=dict(TRACER_DIR=str(trained.store)))
    assert done.stdout.split() == ["2"] * 3
    assert all(f"pip install 'nodetrace[{name}]'" in done.stderr for name in ("tensorboard", "wandb", "mlflow"))
