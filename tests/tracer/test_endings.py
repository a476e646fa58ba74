"""However a program ends, its rows are kept and no process is left."""

import contextlib
import os
import signal

import psutil
import pytest
from pool_sweep import sweep
from support import NUMPY_PROGRAM, collector, plain, python, start_python, wait_until, write_script

import analysis

TRAINING = """
import signal, sys, time, torch, tracer
signal.signal(signal.SIGINT, signal.default_int_handler)  # tests started with `nohup ... &` inherit both as ignored
signal.signal(signal.SIGHUP, signal.SIG_DFL)
tracer.set_trace_level(1000)
tracer.set_node_timing(True)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)

    def forward(self, x, step):
        x = self.first(x)
        if step == 3:
            print("ready", flush=True)
            1 / 0 if sys.argv[1] == "exception" else time.sleep(60)
        return self.second(x)

model = Net()
for step in range(5):
    model(torch.ones(2), step).sum().backward()
"""


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] if any(str(folder) in word for word in process.cmdline()) else []
    return found


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [
        ("exception", 1, ("crashed", "ZeroDivisionError")),
        ("SIGINT", -signal.SIGINT, ("finished", "interrupted")),
        ("SIGTERM", -signal.SIGTERM, ("finished", "terminated")),
        ("SIGHUP", -signal.SIGHUP, ("finished", "terminated")),
    ],
)
def test_the_unfinished_step_is_kept(tmp_path, runtime_dir, ending, status, state):
    job = start_python(write_script(tmp_path, TRAINING), ending, start_new_session=True)
    assert job.stdout.readline() == "ready\n"
    if ending != "exception":
        os.killpg(job.pid, getattr(signal, ending))  # to the whole group, as a terminal does
    assert job.wait(60) == status
    assert processes_in(tmp_path) == []
    job.communicate()
    for table in ("values", "timings"):
        rows = plain(table).query("phase == 'forward'")
        assert list(rows[rows.node == "Net.first"].step) == [0, 1, 2, 3]
        assert list(rows[rows.node == "Net.second"].step) == [0, 1, 2]
    assert list(plain("steps").step) == [0, 1, 2, 3]
    info = analysis.open_run("traces").info
    assert (info.state, info.reason) == state
    assert os.listdir(f"{runtime_dir}/nodetrace-{os.getuid()}") == []


def test_a_killed_job_s_collector_seals_and_leaves(tmp_path):
    code = "tracer.set_trace_level(1000); layer(np.ones(2)); tracer.flush(); layer(np.ones(2)); time.sleep(2)"
    python(write_script(tmp_path, NUMPY_PROGRAM, code, "os.kill(os.getpid(), 9)"), status=-9)
    wait_until(lambda: not processes_in(tmp_path))
    assert list(plain("values").step) == [0, 1]
    assert analysis.open_run("traces").info.state == "crashed"


def test_a_later_sigterm_handler_that_calls_ours_stays_in_charge(tmp_path):
    code = """
    tracer.set_trace_level(1000)
    earlier = signal.signal(signal.SIGTERM, lambda *args: earlier(*args))
    layer(np.ones(2))
    os.kill(os.getpid(), signal.SIGTERM)
    layer(np.ones(2))
    """
    python(write_script(tmp_path, NUMPY_PROGRAM, code))
    assert list(plain("values").step) == [0, 1]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_that_traces_keeps_its_rows(tmp_path, method):
    code = f"""
    def work():
        tracer.configure(run="child")
        tracer.set_trace_level(1000)
        layer(np.ones(5))

    if __name__ == "__main__":
        import multiprocessing
        tracer.configure(run="parent")
        tracer.set_trace_level(1000)
        layer(np.ones(1))
        child = multiprocessing.get_context("{method}").Process(target=work)
        child.start(), child.join()
        layer(np.ones(2))
    """
    python(write_script(tmp_path, NUMPY_PROGRAM, code))
    assert list(analysis.open_run("traces", run="parent").values().numel) == [1, 2]
    assert list(analysis.open_run("traces", run="child").values().numel) == [5]


def test_a_spawned_data_worker_opens_no_run(tmp_path):
    code = """
    import torch, tracer
    tracer.set_trace_level(1000)

    class Data(list):
        def __getitem__(self, index):
            return torch.nn.Dropout()(torch.ones(2))

    if __name__ == "__main__":
        model = torch.nn.Linear(2, 2)
        for x in torch.utils.data.DataLoader(Data([0, 0]), num_workers=1, multiprocessing_context="spawn"):
            model(x).sum().backward()
    """
    python(write_script(tmp_path, code))
    assert list(analysis.list_runs("traces").steps) == [2]


def test_the_user_s_own_collector_and_analysis_modules_are_never_run(tmp_path):
    for name in ("collector.py", "analysis.py"):
        write_script(tmp_path, "open('was run', 'w'); raise SystemExit(3)", name=name)
    script = write_script(tmp_path, NUMPY_PROGRAM, "tracer.set_trace_level(1000); layer(np.ones(2))")
    python(script, env={"PYTHONPATH": "."})
    assert len(plain("values")) == 1
    assert not (tmp_path / "was run").exists()


def test_tensors_that_are_still_to_be_sent_at_exit_arrive(tmp_path):
    code = "tracer.set_trace_level(1000000); layer(np.ones(99999)); tracer.flush(); layer(np.ones(99999))"
    assert "fault" not in python(write_script(tmp_path, NUMPY_PROGRAM, code)).stderr
    assert list(plain("tensors").step) == [0, 1]


def test_a_run_that_opens_when_no_thread_can_start(tmp_path):
    code = """
    import atexit, threading

    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    if sys.version_info < (3, 12):
        threading.Thread.start = refuse
    tracer.set_trace_level(1000000)
    atexit.register(lambda: [layer(np.ones(99999)) for _ in range(3)])
    """
    assert "fault" not in python(write_script(tmp_path, NUMPY_PROGRAM, code)).stderr
    assert list(plain("tensors").step) == [0, 1, 2]
    assert analysis.open_run("traces").info.state == "finished"


@pytest.mark.parametrize("faults", [1, 99])
def test_a_fault_of_the_sender_loses_no_row_and_is_stored(tmp_path, faults):
    code = f"""
    from tracer.transport.outbox import Batch
    frames, faults = Batch.frames, [OSError("bad")] * {faults}

    def failing(batch):
        if batch.table == "tensors" and faults and sys._getframe(1).f_code.co_name == "_transmit":
            raise faults.pop()
        return frames(batch)

    Batch.frames = failing
    tracer.set_trace_level(1000000)
    layer(np.ones(2))
    """
    errors = python(write_script(tmp_path, NUMPY_PROGRAM, code), env={"TRACER_STRICT": "0"}).stderr
    assert ("collector deliver" in errors) == (faults > 1)
    if faults > 1:
        assert "finished" not in list(analysis.list_runs("traces").state)
        collector("deliver", "traces")
    run = analysis.open_run("traces")
    assert (run.info.state, len(run.tensors())) == ("finished", 1) and "fault in tracing" in list(run.notes().topic)


def test_a_program_that_waits_for_all_its_children_ends(tmp_path):
    code = """
    tracer.set_trace_level(1000)
    layer(np.ones(2))
    child = os.fork() or os._exit(0)
    signal.alarm(60)
    assert os.wait()[0] == child
    try:
        os.wait()
    except ChildProcessError:
        layer(np.ones(2))
    """
    python(write_script(tmp_path, NUMPY_PROGRAM, code))
    assert list(plain("values").step) == [0, 1]


@pytest.mark.parametrize(
    ("during", "then"),
    [
        ("flush", "pass"),  # at exit, as in a pool's worker
        ("flush", "tracer.finish()"),
        ("flush", "tracer.configure(run='next')"),
        ("flush", "os.kill(os.getpid(), signal.SIGTERM)"),
        ("apply", "pass"),  # as the run opens
    ],
)
def test_sigterm_waits_for_a_run_that_is_opening_or_ending(tmp_path, shared_daemon, during, then):
    code = f"""
    from tracer.transport.sender import Sender
    method = Sender.{during}
    Sender.{during} = lambda *args: os.kill(os.getpid(), signal.SIGTERM) or method(*args)
    tracer.configure(run={tmp_path.name!r}, collector={shared_daemon.endpoint!r})
    tracer.set_trace_level(1000)
    layer(np.ones(2))
    {then}
    """
    python(write_script(tmp_path, NUMPY_PROGRAM, code), status=-signal.SIGTERM)
    run = analysis.open_run(shared_daemon.store, tmp_path.name)
    assert (run.info.state, len(run.steps()), len(run.values())) == ("finished", 1, during == "flush")


def test_sigterm_cuts_short_the_wait_for_a_collector_that_is_away(tmp_path, runtime_dir):
    code = f"""
    import threading
    tracer.configure(collector="ipc://{runtime_dir}/nobody")
    tracer.set_trace_level(1000)
    layer(np.ones(2))
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
    tracer.finish(timeout=3600)
    """
    assert "collector deliver" in python(write_script(tmp_path, NUMPY_PROGRAM, code), status=-signal.SIGTERM).stderr


def test_a_sweep_in_a_pool_loses_no_run(tmp_path):
    assert sweep(tmp_path, runs=2, workers=2, method="fork") == []
