"""`collector set` changes a running job."""

import os
import re
import time

import pytest
from support import COLLECTOR, NUMPY_PROGRAM, collector, start_python, wait_until, write_script

import analysis
from tracer.protocol import control

LOOP = """
import os, time, tracer

def loop(train):
    while not os.path.exists("stop"):
        train()
        time.sleep(0.02)
    for _ in range(6):
        train()
"""

NUMPY_LOOP = """
other = tracer.node(lambda x: x, name="other")

def train():
    tracer.set_trace_level(1000)
    tracer.step()
    other(layer(np.ones(2)))

loop(train)
"""

TORCH_LOOP = """
import torch
tracer.set_trace_level(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def train():
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    open("count", "a").write(".")

loop(train)
assert not torch.nn.modules.module._global_forward_hooks
"""


@pytest.fixture
def looping(tmp_path):
    """Starts jobs, and returns what stops them and opens their run."""
    jobs = []

    def start(program, *environments, store=tmp_path / "traces"):
        script = write_script(tmp_path, NUMPY_PROGRAM, LOOP, program)
        jobs.extend(start_python(script, env=env) for env in environments or [{}])
        wait_until(lambda: len(control.heard_ranks(store)) == len(jobs), 90)

        def stop():
            (tmp_path / "stop").touch()
            for job in jobs:
                errors = job.communicate(timeout=60)[1]
                assert job.returncode == 0, errors
            return analysis.open_run(store)

        return stop

    yield start
    for job in jobs:
        job.kill()
        job.wait()


def change(*args, **options):
    """The step at which each rank applied the change."""
    output = collector("set", *args, **options).stdout
    return {int(rank): int(step) for rank, step in re.findall(r"rank (\d+) applied the change at step (\d+)", output)}


def test_a_job_at_level_0_on_a_private_collector_gives_three_whole_steps(looping, tmp_path):
    stop = looping(TORCH_LOOP)
    first = change("--level", 1000000, "--timing", "--steps", 3)[0]
    run = stop()
    steps = run.steps()
    assert list(steps.train_step) == list(range(len((tmp_path / "count").read_text())))
    assert list(steps[steps.level > 0].step) == [first, first + 1, first + 2]
    for rows, count in ((run.tensors(), 14), (run.values(), 14), (run.timings(), 6)):
        assert rows.groupby("step").size().to_dict() == dict.fromkeys(range(first, first + 3), count)
    assert f"collector set at step {first}: level=1000000, timing=True for 3 steps" in list(run.notes().message)


@pytest.mark.parametrize("has_daemon", [False, True])
def test_each_rank_reports_and_the_order_wins_over_code(looping, start_daemon, tmp_path, has_daemon):
    store = start_daemon().store if has_daemon else tmp_path / "traces"
    stop = looping(NUMPY_LOOP, *(dict(TRACER_RUN_ID="job", RANK=rank) for rank in "01"), store=store)
    began = change("job", "--level", 1000000, "--include", "oth*")
    ended = change("--reset")
    run = stop()
    for rank in (0, 1):
        ordered = list(range(began[rank], ended[rank]))
        tensors = run.tensors(rank=rank)
        assert list(tensors.step) == ordered and set(tensors.node) == {"other"}
        assert sorted(set(run.steps(rank=rank).step) - set(run.values(nodes="layer", rank=rank).step)) == ordered


def test_steps_counts_recorded_steps_and_goes_back_to_the_earlier_order(looping):
    stop = looping(NUMPY_LOOP)
    change("--every", 2, "--timing")
    first = change("--level", 1000000, "--steps", 2)[0]
    run = stop()
    first += first % 2
    assert list(run.tensors(nodes="layer").step) == [first, first + 2]
    later = run.timings(steps=slice(first + 3, None)).step
    assert len(later) and not any(later % 2)


def test_a_budget_comes_and_goes(looping):
    stop = looping(TORCH_LOOP.replace("level(0)", "level(1000)").replace("assert not", "_ ="))
    began = change("--budget", 1e-12)[0]
    first = change("--level", 1000000, "--steps", 2)[0]
    wait_until(lambda: os.path.getsize("count") > first + 3)
    ended = change("--budget", 0)[0]
    steps = stop().steps().set_index("step")
    assert list(steps.train_step) == list(range(os.path.getsize("count")))
    assert steps.level.loc[began + 4 : ended - 1].loc[lambda level: level > 0].to_dict() == {first: 1e6, first + 1: 1e6}
    assert set(steps.level.loc[ended:]) == {1000}


def test_a_program_that_never_trains_comes_back_from_level_0(looping):
    stop = looping("tracer.set_trace_level(1000)\nloop(lambda: layer(np.ones(2)))")
    off = change("--level", 0)[0]
    on = change("--level", 1000000, "--steps", 2)[0]
    run = stop()
    assert list(run.tensors().step) == [on, on + 1] and on == off + 1


def test_a_program_that_never_trains_counts_the_steps_of_a_pause(looping):
    stop = looping("tracer.set_trace_level(1000)\nloop(lambda: layer(np.ones(2)))")
    off = change("--level", 0, "--steps", 3)[0]
    run = stop()
    assert sorted(set(run.steps().step) - set(run.values().step)) == [off, off + 1, off + 2]
    assert run.values().step.max() > off + 2


def test_each_glob_that_matches_nothing_is_named(looping):
    stop = looping(NUMPY_LOOP)
    for globs, example in (("typo*", "other"), ("layer,tpyo*", "other"), ("again*", "layer")):
        errors = collector("set", "--include", globs, status=1).stderr
        assert f"no node so far matches {globs.split(',')[-1]!r}, so that pattern has no effect yet." in errors
        assert f"An example of a node's name is {example}." in errors
    assert sum("leave no node to record" in note for note in stop().notes().message) == 2


def test_over_tcp_and_through_a_restart(looping, start_daemon, tmp_path):
    daemon = start_daemon("tcp://127.0.0.1:0")
    stop = looping(NUMPY_LOOP, dict(TRACER_COLLECTOR=daemon.endpoint), store=daemon.store)
    first = change("--collector", daemon.endpoint, "--level", 1000000, "--steps", 2)[0]
    daemon.kill()
    start_daemon(daemon.endpoint)
    second = change("--collector", daemon.endpoint, "--level", 1000000, "--steps", 1)[0]
    assert list(stop().tensors(nodes="layer").step) == [first, first + 1, second]


def test_a_rank_that_begins_no_step_is_named_and_takes_it_later(start_job):
    job = start_job()
    assert job("train() or tracer.flush()")
    assert "rank 0 began no step in 1 s" in collector("set", "--timing", "--timeout", 1, status=2).stderr
    wait_until(lambda: job("train() or sys.modules['tracer.session'].current.core.settings.timing"))


def test_a_job_that_ends_first_is_named(start_job):
    job = start_job()
    assert job("train() or tracer.flush()")
    command = start_python(COLLECTOR, "set", "--checked")
    assert "waiting for 1 rank" in command.stdout.readline()
    job.end()
    assert "rank 0 ended before another step began" in command.communicate(timeout=60)[1]
    assert "there is no live run" in collector("set", "--checked", status=2).stderr


def test_an_order_cannot_move_the_rows_or_break_the_job(looping, tmp_path):
    stop = looping(NUMPY_LOOP)
    run = control.heard_ranks(tmp_path / "traces")[0]["run"]
    for changes in (dict(strict=False), dict(level=-1)):
        number = control.post_order(tmp_path / "traces", run, changes, 0, False)
    wait_until(lambda: control.heard_ranks(tmp_path / "traces")[0]["taken"][0] == number)
    time.sleep(0.1)
    run = stop()
    assert [message.partition("ignored: ")[2] for message in run.notes().message] == [
        "'strict' cannot be changed with `collector set`",
        "level must be 0 or more, not -1",
    ]
    assert set(run.steps().level) == {1000}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "say what to change"),
        (["--steps", 3], "say what to change"),
        (["--level", -5], "--level must be 0 or more"),
        (["--budget", 5], "--budget must be a share between 0 and 1"),
        (["--tensor-limit", "much"], "--tensor-limit must be a size"),
    ],
)
def test_bad_flags(args, message):
    assert message in collector("set", *args, status=2).stderr
