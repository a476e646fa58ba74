"""A fault of our own never reaches the program through a public call, or through an exit, signal or fork callback."""

import inspect
import os
import signal

import numpy as np
import pytest
from support import NUMPY_PROGRAM, plain, python, write_script

import analysis
import tracer

layer = tracer.node(name="layer")(np.abs)
BATCH = np.ones((2, 3))


class Model:
    named_modules = ()


def fail(*args, **kwargs):
    raise TypeError("our own mistake")


def call_jitted():
    pytest.importorskip("jax")
    assert tracer.jax_jit(lambda x: x + 1)(1) == 2


def remove_hook():
    tracer.register_op_hook(lambda *_: None).remove()


# Each public call, with a function of ours that it runs.
CALLS = [
    ("step", lambda: tracer.step(), "core.steps.Steps.begin_by_hand"),
    ("set_trace_level", lambda: tracer.set_trace_level(1), "session.Session.apply"),
    ("set_node_timing", lambda: tracer.set_node_timing(True), "session.Session.apply"),
    ("set_checked_mode", lambda: tracer.set_checked_mode(False), "session.Session.apply"),
    ("set_graph_recording", lambda: tracer.set_graph_recording(True), "session.Session.apply"),
    ("set_node_costs", lambda: tracer.set_node_costs(True), "session.Session.apply"),
    ("log", lambda: tracer.log({"accuracy": 1}), "session.Session.log"),
    ("configure", lambda: tracer.configure(every=2), "session.Session.apply"),
    ("watch", lambda: tracer.watch(Model(), "Net"), "session.watch"),
    ("current_run", lambda: tracer.current_run(), "transport.sender.Sender.whereabouts"),
    ("flush", lambda: tracer.flush(), "transport.sender.Sender.flush"),
    ("flush", lambda: tracer.flush(), "core.assembly.Core.settle"),
    ("finish", lambda: tracer.finish(), "core.assembly.Core.settle"),
    ("finish", lambda: tracer.finish(), "transport.sender.Sender.stop_dropping"),
    ("finish", lambda: tracer.finish(), "transport.sender.Sender._add_totals"),
    ("expect_shape", lambda: tracer.expect_shape(BATCH, "a b"), "checks.Checks.expect_shape"),
    ("mark_gaps", lambda: tracer.mark_gaps(BATCH, [1, 2]), "core.gaps.Gaps.add"),
    ("node", lambda: layer(BATCH), "core.recorder.Recorder.enter"),
    ("node", lambda: layer(BATCH), "core.recorder.Recorder.exit"),
    ("jax_jit", call_jitted, "core.steps.Steps.at_call"),
    ("register_op_hook", remove_hook, "core.observers.Observers.add"),
    ("register_op_hook", remove_hook, "core.observers.Observers.remove"),
    ("debug_model", lambda: tracer.debug_model(layer)(BATCH), "core.observers.Observers.add"),
]
# A program calls these for their answer, which a fault must not replace with a made-up one.
TOOLS = {"gradcheck", "bisect_rewrites", "save_graph"}


def test_each_public_call_is_tried():
    calls = {name for name in tracer.__all__ if inspect.isfunction(getattr(tracer, name))}
    assert calls - TOOLS == {name for name, _, _ in CALLS}


@pytest.mark.parametrize(("name", "call", "broken"), CALLS, ids=[f"{name}-{broken}" for name, _, broken in CALLS])
def test_a_fault_is_said_and_stored(name, call, broken, finished, shared_daemon, monkeypatch, capsys):
    monkeypatch.delenv("TRACER_STRICT")
    tracer.set_trace_level(1000)
    tracer.set_checked_mode(True)
    layer(BATCH)
    run_id = tracer.current_run().id
    with monkeypatch.context() as patch:
        patch.setattr(f"tracer.{broken}", fail)
        call()
    assert layer(np.array(-2)) == 2 and tracer.finish()
    assert capsys.readouterr().err.count("TypeError: our own mistake") == 1
    run = analysis.open_run(shared_daemon.store, run_id)
    assert run.info.state == "finished" and len(run.values(steps=0)) >= 1
    assert sum("our own mistake" in note for note in run.notes().message) == 1


def test_strict_mode_lets_a_fault_through_and_still_ends_the_run(finished, shared_daemon, monkeypatch):
    tracer.set_trace_level(1000)
    layer(BATCH)
    run_id = tracer.current_run().id
    monkeypatch.setattr("tracer.core.steps.Steps.begin_by_hand", fail)
    monkeypatch.setattr("tracer.core.assembly.Core.settle", fail)
    for call in (tracer.step, tracer.finish):
        with pytest.raises(TypeError, match="our own mistake"):
            call()
    assert analysis.open_run(shared_daemon.store, run_id).info.state == "finished"


def test_a_fault_before_there_is_a_run_is_said(monkeypatch, capsys):
    monkeypatch.delenv("TRACER_STRICT")
    monkeypatch.setattr("tracer.session.Session.__init__", fail)
    tracer.set_trace_level(1000)
    assert "our own mistake" in capsys.readouterr().err and tracer.current_run() is None


def test_the_program_s_own_errors_still_raise(finished, monkeypatch):
    def time_out(number, frame):
        raise TimeoutError("the program's own")

    monkeypatch.delenv("TRACER_STRICT")
    tracer.set_checked_mode(True, on_alarm="raise")
    with pytest.raises(ValueError, match="takes 2 lengths"):
        tracer.mark_gaps(BATCH, [1, 2, 3])
    with pytest.raises(tracer.AlarmError):
        tracer.expect_shape(BATCH, "7 _")
    monkeypatch.setattr("tracer.core.steps.Steps.begin_by_hand", lambda *_: os.kill(os.getpid(), signal.SIGUSR1))
    earlier = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError, match="the program's own"):
            tracer.step()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert finished().notes().empty


def test_faults_in_the_callbacks_of_a_fork_a_signal_and_the_exit(tmp_path):
    code = """
    from tracer.core.assembly import Core

    def fail(*args, **kwargs):
        raise TypeError("our own mistake")

    tracer.set_trace_level(1000)
    earlier = signal.signal(signal.SIGTERM, lambda *args: earlier(*args))
    layer(np.ones(2))
    Core.apply = Core.settle = fail
    if os.fork() == 0:
        os._exit(signal.getsignal(signal.SIGHUP) not in (signal.SIG_DFL, signal.SIG_IGN))
    assert os.wait()[1] == 0
    os.kill(os.getpid(), signal.SIGTERM)
    """
    errors = python(write_script(tmp_path, NUMPY_PROGRAM, code), env={"TRACER_STRICT": "0"}).stderr
    assert "Traceback" not in errors and "our own mistake" in errors
    assert len(plain("values")) == 1 and analysis.open_run("traces").info.state == "finished"
