import json
from pathlib import Path

import pytest
from support import collector, plain, write_script

pytest.importorskip("torch")
CASES = Path(__file__).parents[1] / "cases" / "silent"
ENDLESS = """
import sys, torch, tracer
tracer.configure(dir="elsewhere", run="mine")
tracer.set_checked_mode(False)
print("given", sys.argv[1:])
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(torch.randn(8, 4)), torch.randint(3, (8,))).backward()
    optimizer.step()
"""


def test_a_healthy_program_is_stopped_and_passes(tmp_path):
    done = collector("check", "--steps", 7, "--json", "--dir", "kept", write_script(tmp_path, ENDLESS), "--steps", "9")
    result = json.loads(done.stdout)
    states = {check["kind"]: check["state"] for check in result["checks"]}
    assert (result["steps"], result["alarms"], result["notes"]) == (7, [], [])
    assert {kind for kind, state in states.items() if state != "passed"} == {
        "stalled",
        "mode",
        "scaled_gradient",
        "future_leak",
        "replica_drift",
    }
    assert "given ['--steps', '9']" in done.stderr
    assert plain("runs", "kept").sort_values("time_ns").state.iloc[-1] == "finished"


def test_an_alarm_gives_status_1(tmp_path):
    done = collector("check", "--ignore", "mode", CASES / "double_softmax.py", status=1)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {"alarm (loss_input)", "mode ignored", "1 alarm in 40 training steps"} <= set(lines)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "code, words",
    [
        ("raise KeyError", "exited with status 1"),
        ("import torch; torch.nn.Linear(2, 2)(torch.ones(3))", "exited with status 1"),
        ("pass", "no training step"),
    ],
)
def test_a_program_that_fails_or_does_not_train_gives_status_2(tmp_path, code, words):
    assert words in collector("check", write_script(tmp_path, code), status=2).stderr


def test_a_loop_without_an_update_gets_a_note(tmp_path):
    script = write_script(tmp_path, ENDLESS.replace("optimizer.step()", ""))
    assert "note: no optimizer's step() was called" in collector("check", "--steps", 3, script).stdout


def test_one_traced_rank_of_two_cannot_pass_the_comparison_of_replicas(tmp_path):
    start = """
    import os, torch, tracer
    rank = int(os.fork() == 0)
    torch.distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/group", rank=rank, world_size=2)
    torch.distributed.barrier()
    if rank:
        os._exit(0)
    """
    result = json.loads(collector("check", "--steps", 3, "--json", write_script(tmp_path, start, ENDLESS)).stdout)
    assert {check["kind"]: check["state"] for check in result["checks"]}["replica_drift"] == "not checked"


def test_the_ranks_that_lightning_starts_are_checked(tmp_path):
    code = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(400, 4), batch_size=4))
    """
    done = collector("check", "--steps", 6, "--json", "--dir", "kept", write_script(tmp_path, code))
    assert {check["kind"]: check["state"] for check in json.loads(done.stdout)["checks"]}["replica_drift"] == "passed"
    assert plain("steps", "kept").groupby("rank").size().to_dict() == {0: 6, 1: 6} and "Traceback" not in done.stderr
