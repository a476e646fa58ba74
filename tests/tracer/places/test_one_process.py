"""The place and the outcome of one process, however it hangs or ends."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from place_support import code_at, launched, wait_for_place, where
from support import NUMPY_PROGRAM, collector, python, python_with_torch, wait_until, write_script
from torch_support import Apply, Net, batch, train

import analysis
import tracer
from tracer import session

JOB = """
import ctypes
signal.signal(signal.SIGINT, signal.default_int_handler)
tracer.set_trace_level(1000)

@tracer.node
def last(x):
    if step == 6:
        tracer.flush()
        open("ready", "w")
        while not os.path.exists("go"):
            time.sleep(0.02)
        exec(sys.argv[1])
    return x

@tracer.node
def net(x):
    return last(layer(x))

for step in range(8):
    net(np.ones(2))
"""
ENDINGS = {
    "pass": "completed",
    "sys.exit(0)": "completed",
    "os.kill(os.getpid(), signal.SIGTERM); time.sleep(9)": "stopped",
    "os.kill(os.getpid(), signal.SIGINT); time.sleep(9)": "stopped",
    "1 / 0": "failed",
    "raise SystemExit(3)": "failed",
    "os.kill(os.getpid(), signal.SIGKILL)": "killed",
    "ctypes.string_at(0)": "killed",
}


def outcome_in(store):
    return analysis.open_run(store).info.outcome


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_outcome(tmp_path, ending):
    Path("go").touch()
    with launched(write_script(tmp_path, NUMPY_PROGRAM, JOB), ending) as (job,):
        job.wait(60)
    (place,) = wait_for_place(state=ENDINGS[ending])["ranks"]
    assert outcome_in("traces") == ENDINGS[ending] == analysis.list_runs("traces").outcome[0]
    if "exit" not in ending.lower() and ending != "pass":
        assert (place["step"], place["node"], place["phase"]) == (6, "last", "forward")
    if "SystemExit" in ending:
        assert analysis.open_run("traces").info.reason == "exit status 3" == place["error"]


@pytest.mark.parametrize("ending", [ending for at, ending in enumerate(ENDINGS) if at in (0, 2, 4, 5, 6)])
def test_each_outcome_while_the_collector_is_away(tmp_path, start_daemon, ending):
    daemon = start_daemon()
    with launched(write_script(tmp_path, NUMPY_PROGRAM, JOB), ending) as (job,):
        wait_until(Path("ready").exists)
        assert outcome_in(daemon.store) == "live"
        daemon.kill()
        Path("go").touch()
        job.wait(60)
    wait_until(lambda: outcome_in(daemon.store) == ENDINGS[ending])
    wait_until(lambda: "collector deliver" in Path("rank0.log").read_text())
    daemon.start()
    collector("deliver", "traces")
    assert outcome_in(daemon.store) == ENDINGS[ending] and not list(Path("traces/_spool").iterdir())


@pytest.mark.parametrize("through", ["private", "tcp"])
def test_a_job_that_holds_the_gil(tmp_path, start_daemon, through):
    daemon = start_daemon("tcp://127.0.0.1:0") if through == "tcp" else None
    store, variables = (daemon.store, dict(TRACER_COLLECTOR=daemon.endpoint)) if daemon else ("traces", {})
    Path("go").touch()
    script = write_script(tmp_path, NUMPY_PROGRAM, JOB.replace("tracer.flush()", "tracer.current_run()"))
    with launched(script, "ctypes.PyDLL(None).sleep(1000)", TRACER_STALL_AFTER=2, **variables) as (job,):
        wait_until(lambda: "Rank 0 is at step 6, in the forward pass of last" in Path("rank0.log").read_text())
        (place,) = wait_for_place(store, state="live", step=6, node="last", is_stalled=True)["ranks"]
        assert code_at(place) == "return last(layer(x))"
        job.kill()
        assert wait_for_place(store, state="killed", step=6, node="last")["ranks"][0]["seconds"] > 2
    assert Path("rank0.log").read_text().count("this step has taken") == 1
    memory = re.compile(r"memory of rank 0: [\d.]+ MB [▁-█]+")  # the watcher sends it a moment after the kill
    wait_until(lambda: memory.search(collector("show", "--dir", store).stdout))


def test_work_that_may_take_long_is_no_stall(tmp_path):
    code = """
    import sys, time, torch, tracer
    sys.path.append(f"{sys.path[0]}/site-packages")
    tracer.configure(stall_after=1)
    tracer.set_trace_level(1)

    class Slow(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0 if self.training else 2.2)
            return super().forward(x)

        def __reduce__(self):
            time.sleep(2.2)
            return int, ()

    def backend(graph, inputs):
        time.sleep(2.2)
        return graph

    model = Slow(2, 2)
    pauses = {
        3: lambda: __import__("slow_library"),
        5: lambda: model.eval()(torch.ones(2)),
        7: lambda: torch.save(model, "checkpoint"),
        9: lambda: torch.compile(torch.sin, backend=backend)(torch.ones(2)),
        11: lambda: time.sleep(3.5),
    }
    for step in range(14):
        model.train()(torch.ones(2)).sum().backward()
        pauses.get(step, int)()
    """
    (library := tmp_path / "site-packages").mkdir()
    write_script(library, "import time; time.sleep(2.2)", name="slow_library.py")
    errors = python_with_torch(write_script(tmp_path, code)).stderr
    assert re.findall(r"this step has taken.* is at (.*:\d+)", errors) == ["step 12, outside any model, at train.py:26"]
    (note,) = analysis.open_run("traces").notes().query("topic.str.startswith('stall')").message
    assert "step 12" in note and where()["first"] is None


def test_a_wrapper_that_was_left_in_eval_mode_is_no_excuse(finished):
    def fail(x):
        raise KeyError

    tracer.set_trace_level(1)
    model = torch.nn.DataParallel(torch.nn.Sequential(Net(), Apply(fail))).eval()
    model.module.train()  # as Lightning does after a validation
    with contextlib.suppress(KeyError):
        try:
            model(batch())
        finally:
            run = finished()
    assert run.sql("SELECT node, excuse IS NULL FROM places").values.tolist() == [["Sequential.1", True]]


def place_now():
    core = session.current.core
    return core.threads.place.file.place() | core.stacks._read(core.stacks._running_stack())


@pytest.mark.parametrize("mode", ["level 0", "level 1", "level 1000", "timing", "checked", "every"])
def test_the_node_is_right_in_each_mode_and_step(finished, mode):
    seen = []

    def look(x):
        seen.append(place_now())
        x.register_hook(lambda gradient: seen.append(place_now()))
        return 2 * x

    tracer.configure(every=3 if mode == "every" else 1)
    tracer.set_trace_level(dict(every=1).get(mode, int(mode[6:]) if "level" in mode else 0))
    tracer.set_node_timing(mode == "timing")
    tracer.set_checked_mode(mode == "checked")
    train(torch.nn.Sequential(Net(), Apply(lambda x: look(x + 1) + 1), torch.nn.Linear(2, 2)), 4)
    forward, backward = ([(place["step"], place["phase"], place["node"]) for place in seen[at::2]] for at in (0, 1))
    assert forward == [(step, "forward", "Sequential.1") for step in range(4)]
    has_node = mode in ("level 1", "level 1000", "timing")
    assert [entry[: 2 + has_node] for entry in backward] == [
        (n, "backward", "Sequential.1")[: 2 + has_node] for n in range(4)
    ]
    assert place_now()["phase"] == "outside"


def test_a_real_lack_of_memory(tmp_path):
    code = """
    import torch, tracer
    tracer.set_node_costs(True)

    class Attention(torch.nn.Module):
        def forward(self, x):
            return x + torch.empty(len(x) ** 4).numel()

    model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), Attention())
    for size in (8, 8, 8, 10_000):
        model(torch.ones(size, 4)).sum().backward()
    """
    python_with_torch(write_script(tmp_path, code), status=1)
    (found,) = json.loads(collector("show", "--json").stdout)["out_of_memory"]
    assert found == {
        "out of memory": "rank 0 at step 3, in the forward pass of Sequential.2, at train.py:7",
        "asked for": "40.0 PB",
        "batch": "[10000, 4], where [8, 4] is usual",
        "held by": "Sequential.1 2.0 kB, Sequential.0 128 bytes, as saved for the backward pass in step 0",
    }
    assert "asked for 40.0 PB" in collector("show").stdout


def test_the_batch_after_a_lack_of_memory_is_a_new_step(finished):
    def allocate(x):
        if len(x) > 100:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB.")
        return x

    tracer.set_trace_level(1)
    tracer.set_node_costs(True)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), Apply(allocate))
    for size in (8, 16, 1000, 4):
        with contextlib.suppress(torch.OutOfMemoryError):
            model(torch.ones(size, 4)).sum().backward()
    run = finished()
    assert list(run.steps().train_step.fillna(-1)) == [0, 1, -1, 2] and not run.nodes().node.str.contains("#").any()
    assert list(run.losses().micro_batches) == [1, 1, 1]
    (found,) = json.loads(collector("show", run.id, "--dir", run.dir, "--json").stdout)["out_of_memory"]
    assert found["held by"].endswith("256 bytes, as saved for the backward pass in step 1")


def test_checked_mode_sees_a_lack_of_memory_in_the_loss(finished):
    tracer.set_checked_mode(True)
    model = Net()
    for size in (1, 1 << 50, 1):
        with contextlib.suppress(RuntimeError):
            model(batch()).sum().expand(size).exp().sum().backward()
    run = finished()
    assert list(run.steps().train_step.fillna(-1)) == [0, -1, 1]
    assert "out of memory: rank 0 at step 1, outside any model" in collector("show", run.id, "--dir", run.dir).stdout


def test_a_gpu_s_error_that_the_program_catches(finished):
    def allocate(x):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of")

    tracer.set_trace_level(1)
    with pytest.raises(torch.OutOfMemoryError):
        torch.nn.Sequential(Net(), Apply(allocate))(batch())
    run = finished()
    text = collector("show", run.id, "--dir", run.dir).stdout
    assert "asked for 2.50 GiB" in text and "set_node_costs(True)" in text and run.info.outcome == "completed"


def test_a_forked_child_leaves_the_place_alone(finished):
    tracer.set_trace_level(1)
    model = train(Net(), 2)
    if not (child := os.fork()):
        session._abandoned[-1].core.threads.place.begin_step(99)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert place_now()["step"] == 1 and train(model) and finished().info.outcome == "completed"


def test_finishing_while_an_exception_is_on_its_way_out(finished, shared_daemon):
    tracer.set_trace_level(1)
    train(Net())
    run_id = tracer.current_run().id
    with pytest.raises(ValueError, match="bad batch"):
        try:
            raise ValueError("bad batch")
        finally:
            tracer.finish()
    info = analysis.open_run(shared_daemon.store, run_id).info
    assert (info.state, info.outcome) == ("finished", "failed")


def test_where_imports_no_large_library(tmp_path):
    python(write_script(tmp_path, NUMPY_PROGRAM, "tracer.set_trace_level(1); layer(np.ones(2))"))
    done = python("-X", "importtime", "-m", "collector", "where")
    assert "rank 0: completed" in done.stdout and " pyarrow.parquet" in done.stderr
    assert not re.search(r" (pandas|duckdb|matplotlib)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("through", ["private", "tcp", "away"])
def test_the_sender_s_thread_imports_nothing(tmp_path, start_daemon, through):
    """A fork at that moment would leave the child with the module's lock held for ever."""
    code = """
        import threading
        def note_import(event, args):
            if event == "import" and threading.current_thread().name == "tracer-sender":
                print(args[0])
        sys.addaudithook(note_import)
        tracer.configure(memory_limit=1000, stall_after=1)
        tracer.set_trace_level(1000000)
        tracer.set_node_timing(True)
        for step in range(5):
            layer(np.ones(2))
            tracer.log({"é": step})
        time.sleep(1.5)
        tracer.finish(timeout=0.5)
    """
    variables = {}
    if through != "private":
        daemon = start_daemon("tcp://127.0.0.1:0")
        variables = dict(TRACER_COLLECTOR=daemon.endpoint)
    if through == "away":
        daemon.kill()
    assert python(write_script(tmp_path, NUMPY_PROGRAM, code), env=variables).stdout == ""


def test_an_exception_at_the_top_of_the_script_has_a_place(tmp_path):
    script = write_script(tmp_path, NUMPY_PROGRAM, "tracer.set_trace_level(1); layer(np.ones(2))\n1 / 0")
    assert "Exception ignored" not in python(script, status=1).stderr
    (place,) = where()["ranks"]
    assert (place["state"], code_at(place)) == ("failed", "1 / 0")


@pytest.mark.parametrize(("library", "outcome"), [("CDLL", "stopped"), ("PyDLL", "killed")])
def test_sigterm_ends_a_job_that_is_blocked_in_c(tmp_path, library, outcome):
    """PyDLL holds the GIL. Like a collective, and unlike `sleep`, a mutex goes on waiting after a signal."""
    Path("go").touch()
    lock = f"ctypes.{library}(None).pthread_mutex_lock(mutex)"
    code = f"mutex = ctypes.create_string_buffer(64); {lock}; open('locked', 'w'); {lock}"
    with launched(write_script(tmp_path, NUMPY_PROGRAM, JOB), code) as (job,):
        wait_until(lambda: Path("locked").exists() and "futex" in Path(f"/proc/{job.pid}/wchan").read_text())
        job.terminate()
        assert job.wait(30) == -signal.SIGTERM
        wait_for_place(state=outcome, step=6, node="last")
    assert "Exception" not in Path("rank0.log").read_text()
