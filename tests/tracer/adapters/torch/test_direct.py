"""The kernel's own way to a tensor, with its threads and tiles, against the NumPy twin."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch_support import Apply, Net, batch, sgd

import tracer
from tracer.adapters.torch import direct, tensors
from tracer.adapters.torch.gradients import Gradients
from tracer.core import twin
from tracer.core.statistics import Statistics

LAYOUTS = {
    "several chunks": lambda x: x,
    "transposed": lambda x: x.t(),
    "rows that fill no tile": lambda x: x[:77, :21].t(),
    "channels last": lambda x: x[:600].view(3, 10, 20, 333).permute(0, 3, 1, 2),
    "every other": lambda x: x[1::2, ::2],
    "expanded": lambda x: x[5].expand(400, -1),
    "negated": lambda x: torch.complex(x.float(), x.float()).conj().imag.detach(),
    "one negated element": lambda x: torch.complex(x.float(), x.float()).conj().imag[0, :1].detach(),
    "negated and contiguous": torch._neg_view,
}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
    direct.use_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32])
def test_each_layout_has_the_twin_s_statistics_with_any_threads(finished, threads, monkeypatch, dtype):
    x = (100 * torch.randn(701, 333, generator=torch.Generator().manual_seed(0))).to(dtype)
    if dtype.is_floating_point:
        x[5, 2], x[599, 300] = np.inf, np.nan
    views, module = [layout(x) for layout in LAYOUTS.values()], Apply(lambda view: view)
    slow_reads, read_plain = [], tensors.read_plain
    monkeypatch.setattr(tensors, "read_plain", lambda x, *args: slow_reads.append(x) or read_plain(x, *args))
    tracer.set_trace_level(1000)
    for count in (1, 1, 2, 3):
        threads(count)
        tracer.step()
        slow_reads.clear()
        for view in views:
            module(view)
    assert slow_reads and all(view.is_neg() for view in slow_reads)
    first, *later = (rows[list(Statistics._fields)].to_numpy() for _, rows in finished().values().groupby("step"))
    assert len(later) == 3 and all((rows == first).all() for rows in later)
    for row, view in zip(first, views, strict=True):
        expected = Statistics.unpack(twin.measure(view.resolve_neg().double().numpy()))
        assert tuple(row) == pytest.approx(expected, rel=1e-5, abs=1e-3 if view.numel() < 5000 else 0.5)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("at", [0, 65_535, 65_536, 199_999])
def test_a_bad_element_is_found_in_any_chunk(count, at, threads):
    assert direct.has_threads
    direct.use_threads(count)
    x = torch.ones(200_000)
    assert direct.classify(x) == twin.FINITE
    x[at] = np.inf
    assert direct.classify(x) == direct.classify(x.view(400, 500).t()) == twin.INF
    x[199_999 - at] = np.nan
    assert direct.classify(x) == twin.NAN


def test_a_write_that_passes_by_the_dispatcher_is_seen(finished):
    memory = np.zeros((100, 100), np.float32)
    shared = torch.from_numpy(memory)

    def extension():
        flat = shared.view(-1)
        memory[40, 40] += 1
        return flat

    module = Apply(extension)
    tracer.configure(nodes="op")
    tracer.set_trace_level(1000)
    for _ in range(3):
        tracer.step()
        module()
    values = finished().values()
    assert list(values.query("node == 'Apply'").abs_sum) == [1, 2, 3]


def train_with_surprises():
    """Shared and split outputs, a loss scale, and in later steps a new size, an inner gradient and a second pass."""
    torch.manual_seed(0)
    net = Net()
    model = nn.Sequential(net, Apply(lambda x: torch.cat([x, x], 1)), net, Apply(lambda x: (x + 1, x * x)))
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=8)
    for number in range(10):
        x = batch(3 if number == 6 else 5).requires_grad_()
        loss = sum(model(x)).mean()
        if number == 7:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        if number == 8:
            scaler.scale(loss).backward(retain_graph=True)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("nodes", ["module", "op"])
def test_the_kernel_takes_gradients_as_python_does(finished, monkeypatch, nodes):
    def run():
        tracer.configure(nodes=nodes)
        tracer.set_trace_level(1000)
        calls.append(0)
        train_with_surprises()
        return finished()

    def counted(*args):
        calls[-1] += 1
        record(*args)

    calls, record = [], Gradients.record
    monkeypatch.setattr(Gradients, "record", counted)
    quick = run()
    monkeypatch.setattr(direct, "record_gradient", lambda direct_pass, otherwise, *args: otherwise(*args))
    slow = run()
    assert calls[0] < 0.8 * calls[1]
    for table in ("values", "shapes"):
        pd.testing.assert_frame_equal(getattr(quick, table)(), getattr(slow, table)())
