"""The Triton kernel, against the NumPy twin."""

import ctypes
import mmap

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.device import totals
from tracer.core import twin
from tracer.core.gaps import measure_outside
from tracer.core.statistics import Statistics

launches = pytest.importorskip("tracer.adapters.torch.device.launches")
triton, tl, sum_exactly = launches.triton, launches.tl, launches.kernel._sum_exactly

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
FEW_EXAMPLES = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
SPECIALS = st.lists(st.sampled_from([0.0, -0.0, np.nan, np.inf, -np.inf]), max_size=4)
SIZES = st.sampled_from([1e-30, 1e-14, 1.0, 1e11, 1e30])


SMALL_PARTS = dict(CHUNK=1024, MAX_PROGRAMS=2, STRIDED_ELEMENTS_PER_PROGRAM=512, TABLE_CHUNKS_PER_PROGRAM=2)


class Kernel:
    def __init__(self, place):
        self.place = torch.empty(0, device=place).device
        self.switch = torch.ones(1, dtype=torch.int32, device=place)
        self.launcher = launches.Launcher(self.place, totals.sign_table(self.place), self.switch)

    def rows(self, count):
        return torch.full((count + 2, totals.WIDTH), -7.0, dtype=torch.float64, device=self.place)

    def measure(self, tensor, keep=None):
        self.launcher.measure(tensor, keep, rows := self.rows(1), 1)
        return self.packed(rows)[0]

    def measure_all(self, members):
        self.launcher.measure_all(members, rows := self.rows(len(members)), 1)
        return self.packed(rows)

    def packed(self, rows):
        assert (rows[[0, -1]] == -7).all()
        return [totals.pack([row], 1.0) for row in rows[1:-1].tolist()]


@pytest.fixture
def kernel(triton_place, monkeypatch):
    """With small parts, so that small tensors span several chunks and programs, and a program takes several chunks."""
    for name, value in SMALL_PARTS.items():
        monkeypatch.setattr(launches, name, value)
    return Kernel(triton_place)


def on_host(tensor):
    with internals.unseen():
        return tensors.to_numpy(tensor)


def assert_close(found, expected):
    """Counts and extremes exactly; sums within 1e-6 of the size of their terms."""
    found, expected = Statistics.unpack(found), Statistics.unpack(expected)
    rms = np.nan_to_num(expected.rms)
    slack = dict(abs_sum=expected.abs_sum, mean=rms, rms=rms, fingerprint=rms * expected.numel**0.5)
    for name, value in expected._asdict().items():
        assert getattr(found, name) == pytest.approx(value, rel=0, abs=1e-6 * slack.get(name, 0), nan_ok=True), name


def values(numel, dtype, size=1.0, specials=(), seed=0):
    numbers = np.random.default_rng(seed).normal(0, 1, numel)
    if not dtype.is_floating_point:
        most = 2 if dtype == torch.bool else torch.iinfo(dtype).max / 8
        numbers = (numbers if dtype.is_signed else abs(numbers)) * most // 1
    else:
        numbers *= size
        places = np.random.default_rng(seed).permutation(numel)[: len(specials)]
        numbers[places] = specials[:numel]
    return torch.from_numpy(numbers).to(dtype)


@FEW_EXAMPLES
@given(
    numel=st.one_of(st.sampled_from([0, 1, 1023, 1024, 1025, 3072]), st.integers(0, 3500)),
    dtype=st.sampled_from(FLOATS),
    size=SIZES,
    specials=SPECIALS,
)
def test_contiguous_tensors(kernel, numel, dtype, size, specials):
    tensor = values(numel, dtype, size, specials).to(kernel.place)
    assert launches.is_contiguous(tensor)
    assert_close(kernel.measure(tensor), twin.measure(on_host(tensor)))


@st.composite
def views(draw):
    """A shape, with any strides and any offset: transposed, with gaps, overlapping or broadcast."""
    shape = draw(
        st.lists(st.integers(0, 9) | st.integers(2, 9), max_size=5).filter(lambda shape: np.prod(shape) < 2500)
    )
    return shape, [draw(st.integers(0, 40)) for _ in shape], draw(st.integers(0, 3))


@FEW_EXAMPLES
@given(view=views(), dtype=st.sampled_from(FLOATS), size=SIZES, specials=SPECIALS, is_masked=st.booleans())
def test_any_strides_and_padding(kernel, view, dtype, size, specials, is_masked):
    shape, strides, offset = view
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    tensor = values(extent, dtype, size, specials * 5).to(kernel.place).as_strided(shape, strides, offset)
    gaps = np.random.default_rng(0).random([size if axis % 2 == 0 else 1 for axis, size in enumerate(shape)]) < 0.4
    if is_masked and shape:
        found = kernel.measure(tensor, torch.from_numpy(~gaps).to(kernel.place))
        assert_close(found, measure_outside(on_host(tensor), gaps))
    else:
        assert_close(kernel.measure(tensor), twin.measure(on_host(tensor)))


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.view(2, 6, 10, 11).contiguous(memory_format=torch.channels_last),
        lambda x: x.view(2, 6, 10, 11).transpose(1, 2),
        lambda x: x[1:],
        lambda x: x[0].expand(3, 500),
    ],
)
def test_usual_layouts_of_several_blocks(kernel, layout):
    tensor = layout(values(1320, torch.bfloat16).to(kernel.place))
    assert_close(kernel.measure(tensor), twin.measure(on_host(tensor)))


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.bool])
def test_integers(kernel, dtype):
    tensor = values(300, dtype).to(kernel.place)
    assert_close(kernel.measure(tensor), twin.measure(on_host(tensor)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_table_of_tensors(kernel, dtype):
    members = [values(numel, dtype, 1.0, [np.nan] * (numel == 7), numel).to(kernel.place) for numel in (7, 2100, 0, 64)]
    for found, tensor in zip(kernel.measure_all(members), members, strict=True):
        assert_close(found, twin.measure(on_host(tensor)))


@pytest.mark.parametrize("value", [0.1, 1.7, 3e-5])
def test_the_real_sizes_lose_no_digits(triton_place, value):
    """Equal terms are the worst for a sum, since all its roundings go the same way."""
    tensor = torch.full([launches.CHUNK + 1500], value, device=triton_place)
    assert_close(Kernel(triton_place).measure(tensor), twin.measure(on_host(tensor)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_subnormal_values(dtype):
    """The interpreter misreads those of bfloat16."""
    tensor = values(3000, dtype, torch.finfo(dtype).tiny / 4).cuda()
    assert_close(Kernel("cuda").measure(tensor), twin.measure(on_host(tensor)))


def test_nothing_happens_while_the_switch_is_off(triton_place):
    kernel, tensor = Kernel(triton_place), torch.ones(2, 8, device=triton_place)
    kernel.switch.zero_()
    for view in (tensor, tensor.t()):
        kernel.launcher.measure(view, None, rows := kernel.rows(1), 1)
        assert (rows == -7).all()


@triton.jit
def sum_tail(x, start, end, row, axes):
    tl.store(row + tl.arange(0, 16), sum_exactly(x, start, end, 512, None, axes))


def test_more_than_two_to_the_31_elements(triton_place):
    """The interpreter would take days for all of them, so here one program sums the last few of a broadcast tensor."""
    tensor = values(7, torch.float32).to(triton_place).expand(1 << 31, 7)
    row = torch.zeros(16, dtype=torch.float64, device=triton_place)
    axes = launches._axes(tensor.shape, tensor.stride(), (0, 0))
    sum_tail[(1,)](tensor, tensor.numel() - 400, tensor.numel(), row, axes)
    index = (np.arange(-400, 0) + (1 << 31)) * 7 + 6  # the broadcast axis is the innermost in memory
    expected = twin.measure(on_host(tensor[-400:, 6]), index=index)
    row[totals.NORM] **= 0.5
    assert_close(totals.pack([row[: totals.WIDTH].tolist()], 1.0), expected)


@pytest.mark.parametrize("at_the_end", [False, True])
@pytest.mark.parametrize("triton_place", ["cpu"], indirect=True)
def test_nothing_outside_the_tensor_is_read(triton_place, at_the_end):
    """Reading the page before or after the tensor would kill this process."""
    size, kernel = mmap.PAGESIZE, Kernel("cpu")
    memory = mmap.mmap(-1, 3 * size)
    floats = torch.frombuffer(memory, dtype=torch.float32, count=size // 4, offset=size)
    floats.copy_(values(len(floats), torch.float32))
    protect = ctypes.CDLL(None).mprotect
    for address in (floats.data_ptr() - size, floats.data_ptr() + size):
        assert protect(ctypes.c_void_p(address), ctypes.c_size_t(size), 0) == 0
    tensor = floats[-300:] if at_the_end else floats[:300]
    rows = torch.zeros(1, totals.WIDTH, dtype=torch.float64)

    def measured(launch, *args):
        launch(*args, rows, 0)
        return totals.pack(rows.numpy().tolist(), 1.0)

    for special in (1.0, np.nan):  # a NaN has the chunk read a second time
        tensor[5] = special
        for view in (tensor, tensor.view(20, 15).t(), tensor[1:]):
            assert_close(measured(kernel.launcher.measure, view, None), twin.measure(on_host(view)))
        assert_close(measured(kernel.launcher.measure_all, [tensor]), twin.measure(on_host(tensor)))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.view(-1, 4096).t()])
def test_the_same_bits_on_every_run(layout):
    kernel, tensor = Kernel("cuda"), layout(values(1 << 25, torch.float32).cuda())
    (found,) = {kernel.measure(tensor) for _ in range(200)}
    assert_close(found, twin.measure(on_host(tensor)))


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1])
def test_all_of_a_tensor_of_more_than_two_to_the_31_elements(offset):
    tensor = torch.zeros((1 << 32) + 5000, dtype=torch.bfloat16, device="cuda")[offset:]
    tensor[-3000:] = values(3000, torch.bfloat16)
    index = np.arange(len(tensor) - 3000, len(tensor))
    expected = twin.measure(on_host(tensor[-3000:]), index=index, implicit_zeros=len(tensor) - 3000)
    assert_close(Kernel("cuda").measure(tensor), expected)
