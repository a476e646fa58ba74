"""A device that runs out of memory, fails or hangs costs no more rows than it must, and never hurts the program."""

import gc
import subprocess
import sys
import types

import pytest
import torch
from compiled_support import assert_same_values
from device_support import ASSERTION, no_garbage_collection, run_on_cpu, training
from torch import nn
from torch_support import Apply, Net, train

import analysis
import tracer
from tracer.adapters.torch import accelerator
from tracer.adapters.torch.device import totals
from tracer.core.system import SystemSampler


def fail_once(monkeypatch, owner, name, at_call):
    real, calls = getattr(owner, name), iter(range(10**9))

    def failing(*args):
        if next(calls) == at_call:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*args)

    monkeypatch.setattr(owner, name, failing)


def test_too_little_memory_for_statistics_costs_one_row(finished, stand_in, monkeypatch):
    expected = run_on_cpu(finished, 1000, 5)
    stand_in()
    fail_once(monkeypatch, totals, "totals", at_call=40)
    tracer.set_trace_level(1000)
    training("cpu")(5)
    run = finished()
    assert len(run.values()) == len(expected.values()) - 1 and list(run.steps().skipped_tensors) == [0, 1, 0, 0, 0]
    assert list(run.steps().loss) == pytest.approx(list(expected.steps().loss))
    assert "no memory left" in run.notes().message.item()


@pytest.mark.parametrize("level", [0, 1_000_000])
def test_too_little_memory_for_a_loss_or_a_copy_costs_only_that(finished, stand_in, monkeypatch, level):
    stand_in()
    fail_once(monkeypatch, accelerator, "start_copy", at_call=1)
    tracer.set_trace_level(level)
    training("cpu")(4)
    run = finished()
    assert list(run.steps().loss.isna()) == [False, not level, False, False]
    assert len(run.tensors()) == len(run.values()) - bool(level)


def test_any_other_fault_in_the_statistics_leaves_the_steps(finished, stand_in, monkeypatch):
    stand_in()
    monkeypatch.setenv("TRACER_STRICT", "0")
    tracer.set_trace_level(1000)
    go_on = training("cpu")
    go_on(2)
    monkeypatch.setattr(totals, "totals", None)
    go_on(3)
    run = finished()
    assert run.steps().loss.notna().sum() == 5 and set(run.values().step) == {0, 1}


def stopping_model(stop):
    """In its third step, its second module calls `stop`."""
    calls = iter(range(100))
    return nn.Sequential(Net(), Apply(lambda x: (next(calls) == 2 and stop()) or x * 2), nn.Linear(2, 2))


def assert_stored_until_the_stop(run, topic):
    assert list(run.steps().step) == [0, 1, 2] and list(run.steps().loss.notna()) == [True, True, False]
    last = set(run.values(steps=2).node)
    assert {"Sequential.0", "Sequential.0.head", "Sequential.2.weight"} <= last and "Sequential.2" not in last
    assert list(run.notes().topic) == [topic]


@pytest.mark.parametrize("mode", ["values", "timing", "checked"])
def test_the_step_of_a_failed_assertion_is_stored(finished, stand_in, mode):
    """The host learns of the failure late, so our own calls to the device may be the first to raise."""
    place = stand_in()
    model = stopping_model(place.fail)
    tracer.set_trace_level(1000)
    tracer.set_node_timing(mode == "timing")
    tracer.set_checked_mode(mode == "checked")
    train(model, 3)
    run = finished()
    assert_stored_until_the_stop(run, "device failed")
    assert ASSERTION in run.notes().message.item()


@pytest.mark.gpu
def test_the_step_of_a_real_failed_assertion_is_stored(tmp_path):
    script = """
import torch, tracer
tracer.set_trace_level(1000)
model = torch.nn.ModuleDict(dict(first=torch.nn.Linear(4, 4), table=torch.nn.Embedding(2, 4))).cuda()
model.forward = lambda x, index: model.first(x) + model.table(index)
optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(1, 4, device="cuda")
for index in torch.tensor([[0], [1], [2]], device="cuda"):
    model(x, index).sum().backward()
    optimizer.step()
torch.cuda.synchronize()
"""
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    run = analysis.open_run(tmp_path / "traces")
    assert job.returncode == 1 and "device-side assert" in job.stderr and run.info.state == "crashed"
    assert list(run.steps().step) == [0, 1, 2] and "ModuleDict.first" in set(run.values(steps=2).node)


@pytest.mark.parametrize("mode", ["values", "timing"])
def test_finish_keeps_its_timeout_when_the_device_hangs(finished, shared_daemon, stand_in, mode):
    """The stand-in refuses any wait that would never end."""
    place = stand_in()
    tracer.set_trace_level(1000)
    tracer.set_node_timing(mode == "timing")
    train(stopping_model(place.hang), 3)
    run = tracer.current_run()
    assert not tracer.flush(timeout=0.05)
    assert not tracer.finish(timeout=1)
    assert_stored_until_the_stop(analysis.open_run(shared_daemon.store, run=run.id), "device hangs")


def test_rows_that_miss_a_flush_come_later(finished, stand_in):
    expected, place = run_on_cpu(finished, 1000, 2), stand_in()
    tracer.set_trace_level(1000)
    place.hang()
    training("cpu")(2)
    assert not tracer.flush(timeout=0.05)
    place.hangs_after = None
    assert_same_values(finished(), expected)


@pytest.mark.gpu
def test_finish_returns_before_a_long_kernel_ends():
    tracer.set_trace_level(1000)
    go_on = training("cuda")
    go_on(2)
    torch.cuda._sleep(8_000_000_000)  # cycles: several seconds
    go_on(1)
    assert not tracer.finish(timeout=0.2) and not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_no_event_is_left_to_the_garbage_collector(stand_in):
    """A forked DataLoader worker would free it when it collects garbage, and that aborts the worker."""
    place = stand_in()
    place.lag = 5
    with no_garbage_collection():
        tracer.set_node_timing(True)
        training("cpu")(4)
        tracer.finish()
        gc.collect()
        assert len(place.live_events) == place.events_made > 0


@pytest.mark.gpu
def test_a_forked_worker_collects_garbage():
    tracer.set_node_timing(True)
    tracer.set_trace_level(1_000_000)
    with no_garbage_collection():
        training("cuda")(3)
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, worker_init_fn=lambda _: gc.collect())
        assert len(list(loader)) == 2


def test_a_pluggable_allocator_has_no_statistics_to_ask_for(finished, monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    cuda = dict(
        is_initialized=lambda: True, device_count=lambda: 1, memory_reserved=refuse, utilization=lambda index: 40
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch.cuda", types.SimpleNamespace(**cuda))
        row = SystemSampler().sample(0)
    assert row["device_percent"] == 40 and "device_memory_bytes" not in row and row["rss_bytes"] > 0
