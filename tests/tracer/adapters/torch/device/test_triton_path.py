"""Training through the Triton kernel, and the way back to the torch path when the kernel cannot be trusted."""

import json
import os
import subprocess
import sys

import pytest
import torch
from compiled_support import assert_same_values
from device_support import run_on_cpu, training
from support import COLLECTOR, ROOT
from torch import nn
from torch.profiler import profile
from torch_support import Apply, Net, batch, train

import analysis
import tracer
from tracer.adapters.torch.device import choice, totals

launches = pytest.importorskip("tracer.adapters.torch.device.launches")


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(choice, "_passed", set())
    monkeypatch.setattr(launches, "CHUNK", 1024)  # the comparison's tensors follow it, and the interpreter is slow


def small_model():
    return nn.Sequential(nn.Linear(4, 2))


@pytest.mark.slow
def test_a_transformer_under_the_interpreter_equals_the_c_kernels_run(shared_daemon):
    program = [sys.executable, "-m", "tracer", "--level", "1000", "--collector", shared_daemon.endpoint]
    script = ROOT / "tests" / "cases" / "small_transformer.py"
    variables = dict(TRACER_KERNEL="triton", TRITON_INTERPRET="1")
    jobs = [
        subprocess.Popen([*program, "--run", name, script], env=os.environ | env)
        for name, env in (("by-c", {}), ("by-triton", variables))
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    diff = subprocess.run([COLLECTOR, "diff", "by-c", "by-triton", "--dir", shared_daemon.store], capture_output=True)
    assert diff.returncode == 0 and b"no difference" in diff.stdout and b"-> triton" in diff.stdout, diff.stdout
    by_c, by_triton = (analysis.open_run(shared_daemon.store, run=name) for name in ("by-c", "by-triton"))
    assert by_triton.info.kernel == "triton" and by_c.info.kernel not in ("triton", "torch")
    assert len(by_triton.steps()) == 3 and by_triton.notes().empty
    assert_same_values(by_triton, by_c)


@pytest.mark.parametrize(
    ("flags", "targets", "count"),
    [
        pytest.param("--capabilities 90 --dtypes bfloat16 int64", {"sm_90"}, 4 + 1, id="two dtypes"),
        pytest.param("", {"sm_80", "sm_90"}, 2 * (3 * 4 + 9), id="all", marks=pytest.mark.slow),
    ],
)
def test_each_variant_compiles_for_a100_and_h100(flags, targets, count):
    command = [sys.executable, ROOT / "benchmarks" / "kernel_variants.py", *flags.split()]
    variants = json.loads(subprocess.check_output(command))
    assert {variant["target"] for variant in variants} == targets and len(variants) == count
    for variant in variants:
        assert variant["compilations"] == 1, variant
        if variant["variant"] in ("contiguous", "table"):
            assert variant["has_128_bit_loads"] and variant["spilled_bytes"] == 0, variant


@pytest.mark.parametrize("timing", [False, True])
def test_one_launch_no_allocation_and_no_wait_for_each_tensor(finished, switch_on_device, monkeypatch, timing):
    expected, place = run_on_cpu(finished, 1000, 2, Net), switch_on_device("triton")
    go_on, launched, launch = training(place.name, make=Net), [], launches.launch
    tracer.set_trace_level(1000)
    tracer.set_node_timing(timing)
    go_on(1)
    monkeypatch.setattr(launches, "launch", lambda *args: launched.append(args[0].fn.__name__) or launch(*args))
    with place.never_waiting():
        go_on(1)
    run = finished()
    assert_same_values(run, expected, rtol=1e-4)
    # Three outputs, since the model returns its head's; their gradients; the parameters' gradients; the parameters.
    assert sorted(launched) == ["measure_contiguous"] * (3 + 3 + 4) + ["measure_table"]
    assert run.info.kernel == "triton"


def test_measuring_the_passes_allocates_no_tensor(finished, switch_on_device, monkeypatch):
    """The profiler sees each op, even those that pass by dispatch modes. The interpreter has ops of its own."""
    place = switch_on_device("triton")
    if place.name == "cpu":
        monkeypatch.setattr(launches, "launch", lambda *args: None)
        monkeypatch.setattr("tracer.adapters.torch.accelerator.start_copy", lambda target, source: None)
        monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", torch._C._ImperativeEngine())
    model, x = nn.Sequential(*(Net() for _ in range(1)), Apply(torch.t)).to(place.name), batch().to(place.name)

    def allocations(level):
        tracer.set_trace_level(level)
        train(model, 3, inputs=lambda: x)
        with profile(profile_memory=True) as profiler:
            model(x).square().mean().backward()
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        return sum(event.nbytes() > 0 for event in events)

    assert allocations(1000) == allocations(0) > 0


def test_padding_and_flags_go_through_the_kernel(finished, stand_in):
    place = stand_in("triton")
    tracer.set_trace_level(1000)
    nn.Sequential(nn.Identity(), nn.Linear(4, 1))(tracer.mark_gaps(torch.ones(2, 3, 4), [3, 1]))
    assert finished().values(nodes="Sequential.0").abs_sum.item() == 16 and "measure_strided" in place.launches
    place.launches.clear()
    tracer.set_checked_mode(True)
    nn.Sequential(nn.PReLU(), Apply(torch.log)).eval()(-torch.ones(2))
    assert list(finished().alarms().op) == ["log"] and set(place.launches) == {"measure_contiguous"}


def test_the_kernel_is_compared_once_and_then_used(finished, switch_on_device, first_use):
    expected, place = run_on_cpu(finished, 1000, 2, small_model), switch_on_device("auto")
    go_on, random_state = training(place.name, make=small_model), torch.get_rng_state()
    tracer.set_trace_level(1000)
    go_on(1)
    with place.never_waiting():
        go_on(1)
    run = finished()
    assert_same_values(run, expected)
    assert run.info.kernel == "triton" and run.notes().empty and torch.equal(random_state, torch.get_rng_state())
    assert {kind.name for _, _, kind in choice._passed} == {"CONTIGUOUS", "TABLE"}


@pytest.mark.parametrize("kind", ["STRIDED", "MASKED"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool])
def test_the_comparison_passes_for_other_kinds(triton_place, monkeypatch, kind, dtype):
    from tracer.adapters.torch.device import selftest

    monkeypatch.setattr(launches, "STRIDED_ELEMENTS_PER_PROGRAM", 512)
    switch = torch.ones(1, dtype=torch.int32, device=triton_place)
    for is_on in (True, False):
        launcher = launches.Launcher(switch.device, totals.sign_table(switch.device), switch.fill_(is_on))
        try:
            selftest.check(launcher, switch.device, dtype, selftest.Kind[kind])
        except selftest.WrongResult:
            assert not is_on
        else:
            assert is_on


def give_wrong_signs(monkeypatch):
    monkeypatch.setattr(totals, "sign_table", lambda place, real=totals.sign_table: real(place).roll(1))


def lose_the_c_compiler(monkeypatch):
    def launch(*args):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(launches, "launch", launch)


def lose_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "tracer.adapters.torch.device.selftest", None)


def fail_after_the_comparison(monkeypatch):
    monkeypatch.setattr("tracer.adapters.torch.device.selftest.check", lambda *args: None)
    lose_the_c_compiler(monkeypatch)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (give_wrong_signs, "differ from PyTorch's"),
        (lose_the_c_compiler, "Failed to find C compiler"),
        (lose_triton, "ModuleNotFoundError"),
        (fail_after_the_comparison, "Failed to find C compiler"),
    ],
)
def test_the_torch_path_takes_over_and_says_so_once(finished, stand_in, monkeypatch, first_use, spoil, words):
    expected = run_on_cpu(finished, 1000, 3)
    stand_in("auto")
    spoil(monkeypatch)
    tracer.set_trace_level(1000)
    training("cpu")(3)
    run = finished()
    assert_same_values(run, expected)
    (message,) = run.notes().message
    assert words in message and run.info.kernel == "torch"


def test_a_forced_kernel_that_fails_names_the_setting(finished, stand_in, monkeypatch):
    stand_in("triton")
    lose_the_c_compiler(monkeypatch)
    monkeypatch.setenv("TRACER_STRICT", "0")
    tracer.set_trace_level(1000)
    training("cpu")(2)
    run = finished()
    assert "kernel='auto' would use the torch path" in run.notes().message.item() and len(run.steps()) == 2


def test_a_forced_kernel_that_is_not_installed_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ValueError, match="Triton is not installed"):
        tracer.configure(kernel="triton")


def test_the_cpu_has_its_own_kernel_again_after_an_interpreted_run(finished, triton_place):
    kernels = []
    for kernel in ("triton", None):
        tracer.configure(kernel=kernel)
        tracer.set_trace_level(1000)
        nn.PReLU()(torch.ones(2))
        kernels.append(finished().info.kernel)
    assert [kernel == "triton" for kernel in kernels] == [triton_place == "cpu", False]


def test_checked_mode_looks_at_many_gradients_in_one_launch(finished, switch_on_device):
    place = switch_on_device("triton")
    model = nn.ParameterList(torch.ones(3) for _ in range(9)).to(place.name)
    for number, parameter in enumerate(model):
        parameter.grad = torch.full_like(parameter, torch.nan if number == 5 else 1.0)
    tracer.set_checked_mode(True)
    tracer.step()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert "measure_table" in place.launches
    assert finished().alarms().reached[0] == "the gradient of a parameter of shape [3]"
