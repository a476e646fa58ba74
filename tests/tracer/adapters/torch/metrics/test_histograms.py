"""Histograms of exponents against NumPy, and the shares out of range against a real cast."""

import math
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from hypothesis.extra.numpy import arrays
from torch_support import Apply, Net, train

import analysis
import tracer
from tracer.adapters.torch.device.histogram import count_exponents
from tracer.core import exponents


def by_exponent(row):
    return {row.lowest + at: count for at, count in enumerate(row.counts) if count}


def expected_of(array):
    sizes = np.abs(np.asarray(array, np.float64))
    return dict(Counter(np.floor(np.log2(sizes[(sizes > 0) & np.isfinite(sizes)])).astype(int).tolist()))


@given(arrays(strategies.sampled_from([np.float16, np.float32, np.float64]), (7, 3)))
def test_the_bins_on_the_host_and_on_a_device(array):
    expected = [0] * exponents.BINS
    for x in array.ravel().tolist():
        exponent = min(max(math.frexp(x)[1] - 1, exponents.LOWEST), exponents.HIGHEST)
        expected[
            exponents.ZERO if x == 0 else exponent - exponents.LOWEST if math.isfinite(x) else exponents.NOT_FINITE
        ] += 1
    assert exponents.count(array.T) == count_exponents(torch.from_numpy(array).T).tolist() == expected


@pytest.mark.parametrize("mode", ["level 0", "every", "bfloat16", "compiled", "tensors"])
def test_each_n_th_step_has_each_tensor(finished, mode):
    tracer.configure(histograms=3, every=5 if mode == "every" else 1)
    tracer.set_trace_level({"level 0": 0, "tensors": 1_000_000}.get(mode, 1000))
    model = Net().to(torch.bfloat16 if mode == "bfloat16" else torch.float32)
    call, x = torch.compile(model, backend="aot_eager") if mode == "compiled" else model, torch.randn(5, 4)
    train(call, 7, torch.optim.SGD(model.parameters(), 0), inputs=lambda: x.to(model.fc.weight.dtype))
    run = finished()
    rows = run.histograms()
    assert rows.groupby("step").size().to_dict() == {0: 16, 3: 16, 6: 16} and run.tensors().empty == (mode != "tensors")
    found = {(row.node, row.phase): by_exponent(row) for row in rows.query("step == 6").itertuples()}
    assert found["Net.fc", "forward"] == expected_of(model.fc(x.to(model.fc.weight.dtype)).detach().double())
    assert found["Net.head.weight", "backward"] == expected_of(model.head.weight.grad.double())


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", torch.float8_e5m2, ml_dtypes.bfloat16])
def test_the_shares_are_those_of_a_cast(finished, dtype):
    tracer.configure(histograms=1)
    tracer.set_trace_level(1)
    x = torch.randn(100_000, generator=torch.manual_seed(0)).mul(9).exp2()
    Apply(torch.clone)(torch.cat([x, torch.zeros(1000), torch.tensor([math.nan])]))
    run = finished()
    kind = getattr(ml_dtypes, str(dtype).removeprefix("torch."), dtype)
    for scale in (1, 1000):
        with np.errstate(over="ignore"):
            cast = (x.numpy() * scale).astype(kind).astype(np.float64)
        (row,) = run.out_of_range(dtype, scale=scale).itertuples()
        assert (row.underflow, row.overflow) == pytest.approx(
            [np.mean(cast == 0), np.mean(~np.isfinite(cast))], abs=0.004
        )
    assert run.histograms()[["zero_count", "not_finite_count"]].values.tolist() == [[1000, 1]]
    assert run.plot_exponents(dtype=dtype).collections[0].get_array().sum() == pytest.approx(1)


def test_clear_errors(finished):
    tracer.set_trace_level(1000)
    train(Net())
    run = finished()
    for call in (run.out_of_range, run.plot_exponents):
        with pytest.raises(analysis.NotFound, match=r"configure\(histograms=100\)"):
            call()
    with pytest.raises(ValueError, match=r"a float type such as float16.*not 'int8'"):
        run.out_of_range("int8")
