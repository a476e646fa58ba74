"""When one rank of several hangs or fails, each view names it first."""

import html
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from place_support import code_at, launched, wait_for_place
from support import ROOT, collector, free_port, run_command, write_script

import analysis
from tracer.protocol.places import first_rank, listed_ranks

slow = pytest.mark.slow
PROGRAM = """
import datetime, sys, time, torch, tracer
import torch.distributed as dist

fault = sys.argv[1]
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
is_due = lambda: (dist.get_rank(), step) == (1, 6)

class Stuck(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())

    @staticmethod
    def backward(context, gradient):
        if fault == "backward" and is_due():
            time.sleep(1000)
        return gradient

class Block(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.layer = index, torch.nn.Linear(4, 4)

    def forward(self, x):
        if self.index == 2:
            x = Stuck.apply(x * (float("nan") if fault == "nan" and is_due() else 1))
        return self.layer(x)

class Data(torch.utils.data.Dataset):
    __len__ = lambda self: 10

    def __getitem__(self, index):
        if fault == "data" and (rank, index) == (1, 6):
            time.sleep(1000)
        return torch.ones(4)

rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*map(Block, range(4))))
optimizer, other_group = torch.optim.SGD(model.parameters(), 0.01), dist.new_group()
tracer.set_trace_level(int(sys.argv[2]))
for step, x in enumerate(torch.utils.data.DataLoader(Data(), num_workers=fault == "data")):
    loss = model(x).square().mean()
    if not (fault == "skip" and is_due()):
        dist.all_reduce(loss.detach().clone(), group=other_group)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def assert_each_view_begins_with(*words):
    collector("report", "-o", "report.html")
    report = html.unescape(Path("report.html").read_text()).partition('<section id="places">')[2]
    for text in (collector("where").stdout, collector("show").stdout, report):
        line = next(line for line in text.splitlines() if re.search(r"ranks? \d", line))
        assert all(word in line for word in ("rank 1 (first)", "step 6", *words)), text


@pytest.mark.parametrize(
    ("wrapper", "fault"),
    [
        ("ddp", "raise"),
        ("fsdp", "kill"),
        pytest.param("ddp", "kill", marks=slow),
        pytest.param("fsdp", "raise", marks=slow),
    ],
)
def test_a_rank_that_raises_or_is_killed(wrapper, fault):
    with launched(ROOT / "tests/cases/one_rank_fails.py", wrapper, fault, ranks=2) as jobs:
        assert all(job.wait(120) for job in jobs)
    outcome = dict(kill="killed").get(fault, "failed")
    found = wait_for_place(ranks=2, rank=1, state=outcome, step=6, phase="forward", node="Sequential.2")
    assert (found["ranks"][1]["state"], found["ranks"][1]["phase"]) == ("failed", "collective")
    assert analysis.open_run("traces").info.outcome == outcome
    assert_each_view_begins_with("Sequential.2")
    if fault == "raise":
        assert json.loads(collector("show", "--json").stdout)["alarms"][0]["rank"] == 1
        assert "alarm 0 on rank 1 (error)" in collector("show").stdout


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=slow)])
def test_a_rank_that_hangs_and_is_then_killed(wrapper):
    with launched(ROOT / "tests/cases/one_rank_fails.py", wrapper, "hang", ranks=2, TRACER_STALL_AFTER=3) as jobs:
        found = wait_for_place(ranks=2, rank=1, state="live", step=6, node="Sequential.2", is_stalled=True)
        assert found["first"] == 1 and "time.sleep(1000)" in code_at(found["ranks"][0])
        assert found["ranks"][1]["phase"] == "collective" and found["ranks"][0]["seconds"] > 2
        assert "rank 1 (first): stalled at step 6" in collector("show").stdout
        jobs[1].kill()
        wait_for_place(ranks=2, rank=1, state="killed", step=6, node="Sequential.2")
        jobs[0].wait(60)
    reports = [re.findall(r"this step has taken .*", Path(f"rank{rank}.log").read_text()) for rank in (0, 1)]
    assert list(map(len, reports)) == [0, 1] and "step 6, in the forward pass of Sequential.2" in reports[1][0]
    assert_each_view_begins_with("Sequential.2", "killed")


@pytest.mark.parametrize(
    ("fault", "level", "expected", "code"),
    [
        ("data", 0, dict(phase="data", node=None), "for step, x in enumerate"),
        ("backward", 1000, dict(phase="backward", node="Sequential.2"), "time.sleep(1000)"),
        ("skip", 1, dict(phase="collective", during="backward"), "loss.backward()"),
    ],
)
def test_other_hangs(tmp_path, fault, level, expected, code):
    with launched(write_script(tmp_path, PROGRAM), fault, str(level), ranks=2) as jobs:
        found = wait_for_place(ranks=2, rank=1, state="live", step=6, **expected)
        assert found["first"] == 1 and code in code_at(found["ranks"][0]) and found["ranks"][1]["phase"] == "collective"
        assert_each_view_begins_with(expected.get("node") or "")
        if fault != "skip":
            jobs[1].kill()
            wait_for_place(ranks=2, rank=1, state="killed", step=6, **expected)


def test_a_nan_is_given_to_the_rank_that_had_it_first(tmp_path):
    with launched(write_script(tmp_path, PROGRAM), "nan", "1000", ranks=2, TRACER_CHECKED=1) as jobs:
        assert [job.wait(120) for job in jobs] == [0, 0]
    text = collector("show").stdout
    assert re.findall(r"alarm \d+ on rank (\d)", text)[0] == "1" and "finding (not_finite) on rank 1:" in text


ELASTIC = """
import os, sys, time, torch, numpy, tracer
tracer.set_trace_level(1000)
tracer.node(numpy.abs)(numpy.ones(2))
tracer.flush()
rank, is_first = os.environ["RANK"], not os.path.exists("failed")
open(f"opened{rank}", "w")
if is_first:
    while not (os.path.exists("opened0") and os.path.exists("opened1")):
        time.sleep(0.05)
    if rank == "1":
        open("failed", "w")
        raise ValueError
    time.sleep(1000)
"""
TORCHRUN = "from torch.distributed.run import main; main()"


@pytest.mark.parametrize("hosts", [1, pytest.param(2, marks=slow)])
def test_each_attempt_of_an_elastic_job_is_one_run(tmp_path, hosts):

    flags = ["--nnodes", hosts, "--nproc-per-node", 2 // hosts, "--max-restarts", 2, "--local-addr", "127.0.0.1"]
    flags += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "job"]
    command = [sys.executable, "-c", TORCHRUN, *flags, write_script(tmp_path, ELASTIC)]
    with ThreadPoolExecutor() as pool:
        assert all(agent.result() for agent in [pool.submit(run_command, *command) for _ in range(hosts)])
    first, second = (analysis.open_run("traces", run) for run in analysis.list_runs("traces").id)
    assert [(run.info.ranks, run.info.outcome) for run in (first, second)] == [
        ([0, 1], "failed"),
        ([0, 1], "completed"),
    ]
    assert (first.info.previous_attempt, second.info.previous_attempt) == (None, first.id)
    assert f"restarted after run {first.id}" in collector("show").stdout


def test_agents_whose_counts_of_restarts_differ_agree_on_each_run(monkeypatch):
    import torch.distributed as dist

    from tracer.core import launch

    def join(rank, restarts, pid):
        facts = dict(RANK=rank, WORLD_SIZE=2, TORCHELASTIC_RUN_ID="job", TORCHELASTIC_RESTART_COUNT=restarts)
        for name, value in (facts | dict(TORCHELASTIC_ERROR_FILE=f"/agent{rank}/attempt/0/error.json")).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(launch, "this_process", lambda: str(pid))
        return launch._agree(store, 1)

    store = dist.HashStore()
    runs = [join(0, 0, 10), join(1, 0, 11), join(1, 1, 12), join(0, 0, 13), join(0, 0, 14), join(1, 1, 15)]
    assert [runs.index(run) for run in runs] == [0, 0, 2, 2, 4, 4]


def place(rank, state="live", step=6, phase="backward", in_collective=True, seconds=9, ended_ns=0):
    facts = dict(node=None, file=None, line=None, since_ns=0, phase_changes=int(phase == "backward"), is_stalled=False)
    return facts | dict(
        rank=rank, state=state, step=step, phase=phase, in_collective=in_collective, seconds=seconds, ended_ns=ended_ns
    )


@pytest.mark.parametrize(
    ("odd", "others", "expected"),
    [
        (dict(in_collective=False, seconds=0.1), dict(seconds=0.1), None),
        ({}, {}, None),
        (dict(state="completed", in_collective=False), dict(state="completed", in_collective=False), None),
        (dict(state="completed", in_collective=False), {}, 2),
        (dict(state="stopped", in_collective=False), dict(state="failed"), 2),
        (
            dict(state="failed", in_collective=False, ended_ns=1),
            dict(state="killed", in_collective=False, ended_ns=2),
            2,
        ),
        (dict(state="stopped", in_collective=False), dict(state="stopped"), 2),
        (dict(state="stopped", in_collective=False, seconds=0.1), dict(state="stopped", seconds=0.1), None),
        (dict(step=7), {}, 2),
        (dict(in_collective=False, phase="forward"), dict(in_collective=False), 2),
    ],
    ids=[
        "at work",
        "all alike",
        "done",
        "left early",
        "timeouts",
        "earliest",
        "stopped in a hang",
        "stopped at work",
        "skipped one",
        "hosts that wait for a GPU",
    ],
)
def test_which_rank_is_first(odd, others, expected):
    assert first_rank([place(rank, **(odd if rank == 2 else others)) for rank in range(4)]) == expected


def test_ranks_are_listed_in_ranges():
    assert [listed_ranks(ranks) for ranks in ([3], {*range(256)} - {1})] == ["rank 3", "ranks 0, 2-255"]
    assert listed_ranks(range(0, 256, 2)).endswith("22 and 116 more")
