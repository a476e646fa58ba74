"""The public calls, and what they say to bad input."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import NUMPY_PROGRAM, plain, python, python_with_torch, write_script

import analysis
import tracer

layer = tracer.node(name="layer")(np.abs)


def test_the_public_surface():
    assert set(tracer.__all__) == {
        *("set_trace_level", "set_node_timing", "set_checked_mode", "configure", "watch", "step", "node"),
        *("current_run", "flush", "finish", "expect_shape", "mark_gaps", "AlarmError", "jax_jit"),
        *("gradcheck", "save_graph", "debug_model", "register_op_hook", "set_graph_recording", "bisect_rewrites"),
        *("log", "set_node_costs"),
    }
    assert sorted(analysis.__all__) == ["NotFound", "Run", "diff", "list_runs", "load_graph", "open_run"]


def test_import_starts_and_loads_nothing(tmp_path):
    code = "import sys, threading, tracer; print(threading.active_count(), {'numpy', 'zmq'} & set(sys.modules))"
    assert python("-c", code).stdout == "1 set()\n"
    heavy = "{'pandas', 'pyarrow', 'matplotlib', 'duckdb', 'torch', 'analysis', 'collector'}"
    code = f"tracer.set_trace_level(1000); layer(np.ones(2)); tracer.finish(); print({heavy} & set(sys.modules))"
    assert python(write_script(tmp_path, NUMPY_PROGRAM, code)).stdout == "set()\n"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tracer.set_trace_level(-1), ValueError, "level must be 0 or more, not -1"),
        (lambda: tracer.set_trace_level(1e3), TypeError, "level must be an integer, not 1000.0"),
        (lambda: tracer.set_trace_level("1000"), TypeError, "level must be an integer, not '1000'"),
        (lambda: tracer.set_trace_level(True), TypeError, "level must be an integer, not True"),
        (lambda: tracer.set_trace_level(1 << 70), ValueError, "level is too large"),
        (lambda: tracer.set_node_timing("no"), TypeError, "timing must be True or False, not 'no'"),
        (lambda: tracer.configure(collector="localhost:5555"), ValueError, "'localhost:5555' is not an endpoint"),
        (lambda: tracer.configure(collector="tcp://host:99999"), ValueError, "write tcp://HOST:PORT or ipc:///PATH"),
        (lambda: tracer.configure(collector="tcp://*:5555"), ValueError, "names no collector"),
        (lambda: tracer.configure(collector="ipc:///" + "x" * 200), ValueError, "longer than 103 bytes"),
        (lambda: tracer.configure(dir="/proc/traces"), OSError, "dir: cannot write traces to /proc/traces"),
        (lambda: tracer.configure(dir=__file__), OSError, "Not a directory"),
        (lambda: tracer.configure(every=0), ValueError, "every must be 1 or more, not 0"),
        (lambda: tracer.configure(nodes="layer"), ValueError, "nodes must be 'module'"),
        (lambda: tracer.configure(when_full="wait"), ValueError, "must be 'drop' or 'block', not 'wait'"),
        (lambda: tracer.configure(include=3), TypeError, "include must be a glob or a list of globs"),
        (lambda: tracer.configure(spool_limit="lots"), ValueError, "must be a size such as 500MB"),
        (lambda: tracer.step(-1), ValueError, "a step number must be 0 or more"),
        (lambda: tracer.step(2**70), ValueError, "a step number is too large"),
        (lambda: tracer.configure(dir="s3://bucket/traces"), ValueError, "'s3://bucket/traces' is a URL"),
        (lambda: tracer.configure(dir=Path("gs://bucket")), ValueError, "a store must be a directory on this machine"),
        (lambda: tracer.watch("Net", "name"), TypeError, "takes a model"),
        (lambda: tracer.node("name"), TypeError, "@node(name=...)"),
        (lambda: tracer.node(name="a#2"), ValueError, "no '#'"),
        (lambda: tracer.flush(-1), ValueError, "timeout must be a number of seconds"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
    layer(np.ones(2))
    assert tracer.current_run() is None


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TRACER_EVERY", "ten", "TRACER_EVERY must be an integer, not 'ten'"),
        ("TRACER_COLLECTOR", "http://x", "TRACER_COLLECTOR: 'http://x' is not an endpoint"),
        ("TRACER_DIR", "/proc/x", "TRACER_DIR: cannot write traces to /proc/x"),
        ("TRACER_DIR", "s3://bucket", "TRACER_DIR: 's3://bucket' is a URL"),
        ("TRACER_STRICT", "maybe", "TRACER_STRICT must be '1' or"),
    ],
)
def test_bad_variables(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises((ValueError, OSError), match=re.escape(message)):
        tracer.set_trace_level(1000)


def test_an_unwritable_default_directory_stops_no_training(monkeypatch, capsys):
    monkeypatch.delenv("TRACER_STRICT")
    monkeypatch.chdir("/proc")
    tracer.set_trace_level(1000)
    assert [layer(np.array(-2)) for _ in range(3)] == [2, 2, 2]
    assert capsys.readouterr().err.count("cannot write traces to /proc/traces") == 1
    assert tracer.finish() is False


def test_a_run_opens_at_the_first_node(tmp_path, capsys):
    tracer.set_trace_level(1000)
    tracer.configure(dir="elsewhere", run="first")
    assert tracer.current_run() is None and not list(tmp_path.iterdir())
    layer(np.ones(2))
    run = tracer.current_run()
    assert run.dir == tmp_path / "elsewhere"
    assert capsys.readouterr().err == f"tracer: run {run.id} (first) goes to {run.dir}\n"
    for steps in (1, 2):
        assert tracer.flush()
        assert len(plain("values", run.dir)) == len(plain("steps", run.dir)) == steps
        assert analysis.open_run(run.dir).info.state == "live"
        layer(np.ones(2))


def test_finish_resets_the_settings_and_a_new_run_may_follow(finished):
    tracer.configure(run="first", every=5)
    tracer.set_node_timing(True)
    layer(np.ones(2))
    first = finished()
    layer(np.ones(2))
    assert tracer.current_run() is None
    tracer.set_trace_level(1000)
    layer(np.ones(2)), layer(np.ones(2))
    second = finished()
    assert first.id < second.id and (first.name, second.name) == ("first", None)
    assert list(second.values().step) == [0, 1] and second.timings().empty


def test_a_new_name_begins_a_new_run(finished):
    tracer.set_trace_level(1000)
    for name in ("a", "a", "b"):
        tracer.configure(run=name)
        layer(np.ones(2))
    second = finished()
    assert (len(analysis.open_run(second.dir, run="a").values()), len(second.values())) == (2, 1)


def test_code_wins_over_flags_and_flags_over_variables(tmp_path):
    code = "tracer.configure(run='code'); print(sys.argv[1:], __name__, sys.path[0]); [*map(layer, np.ones(4))]"
    (tmp_path / "src").mkdir()
    script = write_script(tmp_path / "src", NUMPY_PROGRAM, code)
    variables = {"TRACER_RUN": "variable", "TRACER_EVERY": "3", "TRACER_DIR": "from variable"}
    done = python("-m", "tracer", "--run", "flag", "--every=2", "--timing", script, "--level", "x", env=variables)
    assert done.stdout == f"['--level', 'x'] __main__ {script.parent}\n"
    run = analysis.open_run("from variable")
    assert (run.name, list(run.timings().step), len(run.values())) == ("code", [0, 2], 0)


def test_the_launcher_with_torch_imported_later(tmp_path):
    write_script(tmp_path, "import torch; torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward(); raise SystemExit(7)")
    python("-m", "tracer", "--exclude", "*.bias", "-m", "train", status=7)
    assert list(plain("values").node) == ["Linear.weight", "Linear", "Linear", "Linear.weight"]
    info = analysis.open_run("traces").info
    assert {"python", "nodetrace", "numpy", "torch"} <= set(info.versions)
    assert info.command[-2:] == ["-m", "train"] and info.kernel in ("avx2", "portable")


@pytest.mark.parametrize("flags", [["--timing"], ["--level", "0"], ["--checked", "--level", "1000"]])
def test_a_run_that_is_stopped_has_only_the_steps_that_ran(tmp_path, flags):
    code = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        while True:
            model(torch.ones(2)).sum().backward()
    """
    python_with_torch("-m", "tracer", *flags, "--stop-after", 3, write_script(tmp_path, code))
    run = analysis.open_run("traces")
    assert list(run.steps().step) == [0, 1, 2] and {*run.values().step, *run.timings().step} <= {0, 1, 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--level", "-1", __file__], "--level must be 0 or more, not -1"),
        (["--level", "1.5", __file__], "--level must be an integer, not '1.5'"),
        (["missing.py"], "there is no script 'missing.py'"),
        ([], "name the script"),
    ],
)
def test_the_launcher_refuses(arguments, message):
    assert message in python("-m", "tracer", *arguments, status=2).stderr


def test_without_the_kernel_the_run_says_so(tmp_path):
    code = "sys.modules['tracer.core._kernel'] = None; tracer.set_trace_level(1000); layer(np.ones(2))"
    assert "without its C kernel" in python(write_script(tmp_path, NUMPY_PROGRAM, code)).stderr
    run = analysis.open_run("traces")
    assert (run.info.kernel, run.values().abs_sum.item(), run.notes().topic.item()) == ("numpy", 4, "no kernel")
