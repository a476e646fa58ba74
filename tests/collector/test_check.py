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
    assert plain("runs", "kept").state.iloc[-1] == "finished"


def test_an_alarm_gives_status_1(tmp_path):
    done = collector("check", "--ignore", "mode", CASES / "double_softmax.py", status=1)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {"alarm (loss_input)", "mode ignored", "1 alarm in 40 training steps"} <= set(lines)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("code, words", [("raise KeyError", "exited with status 1"), ("pass", "no training step")])
def test_a_program_that_fails_or_does_not_train_gives_status_2(tmp_path, code, words):
    assert words in collector("check", write_script(tmp_path, code), status=2).stderr
