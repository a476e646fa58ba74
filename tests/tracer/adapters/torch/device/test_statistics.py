"""The statistics from torch ops, against the NumPy twin."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.device import totals
from tracer.core import twin
from tracer.core.gaps import measure_outside
from tracer.core.statistics import Statistics

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]


def assert_close(found, expected):
    found, expected = Statistics.unpack(found), Statistics.unpack(expected)
    scale = np.nan_to_num(expected.rms)
    slack = dict(mean=1e-9 * scale, fingerprint=1e-9 * scale * expected.numel)
    for name, value in expected._asdict().items():
        assert getattr(found, name) == pytest.approx(value, rel=1e-9, abs=slack.get(name, 0), nan_ok=True), name


def on_host(tensor):
    with internals.unseen():
        return tensors.to_numpy(tensor)


@pytest.mark.parametrize("place", PLACES)
@given(
    shape=st.lists(st.integers(0, 40), max_size=3),
    dtype=st.sampled_from(DTYPES),
    size=st.sampled_from([1e-30, 1.0, 1e30, 1e200]),
    special=st.lists(st.sampled_from([0.0, np.nan, np.inf, -np.inf]), max_size=4),
    is_transposed=st.booleans(),
)
def test_any_tensor(place, shape, dtype, size, special, is_transposed):
    tensor = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    if dtype.is_floating_point:
        tensor *= size
        tensor.view(-1)[: len(special)] = torch.tensor(special[: tensor.numel()])
    tensor = (tensor if dtype.is_floating_point else tensor.abs() * 3).to(place, dtype)
    tensor = tensor.permute(list(reversed(range(tensor.dim())))) if is_transposed else tensor
    expected = twin.measure(on_host(tensor), 2.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(totals, "PIECE", 4096)
        assert_close(totals.pack([piece.tolist() for piece in totals.totals_in_pieces(tensor)], 2.0), expected)
    if tensor.numel():
        assert_close(totals.pack([totals.totals_in_graph(tensor).tolist()], 2.0), expected)


@pytest.mark.parametrize("place", PLACES)
def test_gaps_are_left_out(place):
    tensor, gaps = (
        torch.randn(3, 50, 20, device=place),
        np.arange(50)[None, :, None] >= np.array([[[9]], [[50]], [[0]]]),
    )
    tensor[0, 20], tensor[1, 0, 0] = torch.nan, torch.inf
    pieces = totals.totals_in_pieces(tensor, torch.from_numpy(~gaps).to(place))
    found = Statistics.unpack(totals.pack([piece.tolist() for piece in pieces], 1.0))
    assert found == pytest.approx(Statistics.unpack(measure_outside(on_host(tensor), gaps)), rel=1e-4)
