"""The C kernel, with and without vector instructions, and its NumPy twin, against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.core import _kernel, statistics, twin
from tracer.core.statistics import DTYPES, Statistics
from tracer.protocol.dtypes import numpy_dtype


def with_portable_kernel(array):
    assert _kernel.choose(0) == "portable"
    try:
        return statistics.measure_array(array)
    finally:
        _kernel.choose(512)


def without_avx512(array):
    _kernel.choose(256)
    try:
        return statistics.measure_array(array)
    finally:
        _kernel.choose(512)


def with_twin_by_address(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return statistics.measure_with_twin(array.ctypes.data, DTYPES.index(array.dtype.name), array.shape, strides, 1.0)


methods = pytest.mark.parametrize(
    "method", [statistics.measure_array, without_avx512, with_portable_kernel, with_twin_by_address]
)


@st.composite
def arrays(draw):
    """Any dtype, layout and range, of up to several blocks, with zeros, NaN and Inf here and there."""
    random = np.random.default_rng(draw(st.integers(0, 1 << 32)))
    dtype = numpy_dtype(draw(st.sampled_from(DTYPES[:4] * 3 + DTYPES)))
    shape = draw(st.lists(st.integers(0, 17), max_size=3) | st.tuples(st.integers(1000, 3200)))
    with np.errstate(all="ignore"):
        if dtype.kind in "iub":
            array = np.array(random.integers(-(1 << 62), 1 << 62, shape) >> draw(st.sampled_from([0, 60]))).astype(
                dtype
            )
        else:
            exponents = [0, 0, 3, -6, 25, -25, 37, -42] + [200, -200] * (dtype == np.float64)
            array = np.array(random.standard_normal(shape) * 10.0 ** draw(st.sampled_from(exponents)))
            for special in draw(st.lists(st.sampled_from([0.0, -0.0, np.nan, np.inf, -np.inf]), max_size=3)):
                array[random.random(shape) < draw(st.sampled_from([0.001, 0.3, 1.0]))] = special
            array = array.astype(dtype)
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    array = array[(*(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in array.shape), ...)]
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


@methods
@given(array=arrays())
def test_statistics_match_exact_arithmetic(method, array):
    found = Statistics.unpack(method(array))
    flat = array.astype(np.float64).reshape(-1)
    finite = np.isfinite(flat)
    x = flat[finite]
    assert (found.numel, found.zero_count) == (flat.size, (flat == 0).sum())
    assert (found.nan_count, found.inf_count) == (np.isnan(flat).sum(), np.isinf(flat).sum())
    assert found.abs_sum == pytest.approx(math.fsum(abs(x)), rel=1e-6, abs=0)
    if not x.size:
        assert np.isnan([found.mean, found.rms, found.min, found.max]).all()
        return
    unit = abs(x).max() or 1.0
    rms = math.sqrt(math.fsum((x / unit) ** 2) / x.size) * unit
    assert (found.min, found.max) == (x.min(), x.max())
    assert found.rms == pytest.approx(rms, rel=2e-6, abs=0)
    assert found.mean == pytest.approx(math.fsum(x) / x.size, abs=2e-6 * rms)
    fingerprint = math.fsum(x * twin.signs(np.flatnonzero(finite)))
    assert found.fingerprint == pytest.approx(fingerprint, abs=1e-5 * rms * math.sqrt(x.size))


@methods
@pytest.mark.parametrize("value", [0.1, 1 / 3, 1.9999999, 16777217e-3])
def test_rounding_does_not_pile_up_over_equal_elements(method, value):
    array = np.full(1 << 21, value, np.float32)
    exact = Fraction(float(array[0])) * array.size
    assert Statistics.unpack(method(array)).abs_sum == pytest.approx(float(exact), rel=1e-6)


def test_fingerprint_sees_a_sign_flip_and_a_swap_of_rows():
    array = np.random.default_rng(0).standard_normal((40, 1024)).astype(np.float32)

    def fingerprint(of):
        return Statistics.unpack(statistics.measure_array(of)).fingerprint

    assert fingerprint(np.asfortranarray(array)) == fingerprint(array)
    assert fingerprint(-array) == -fingerprint(array) != 0
    for row in range(1, 40):
        swapped = array.copy()
        swapped[[0, row]] = array[[row, 0]]
        assert abs(fingerprint(swapped) - fingerprint(array)) > 0.01


def test_fingerprint_signs_never_change():
    """Stored runs are compared by them."""
    index = np.array([0, 1, 2, 3, 1023, 1024, 1025, 1 << 20, 1 << 33, (1 << 40) + 7])
    assert twin.signs(index).tolist() == [-1, -1, -1, 1, -1, -1, -1, -1, 1, -1]
    assert abs(twin.signs(np.arange(1 << 20)).mean()) < 0.005


def test_divisor_scales_sizes_and_not_counts():
    array = np.array([0.0, -8.0, 4.0, np.inf], np.float32)
    for packed in (statistics.measure_array(array, 4.0), twin.measure(array, 4.0)):
        assert Statistics.unpack(packed)[:9] == pytest.approx((4, 3, -1 / 3, math.sqrt(5 / 3), -2, 1, 1, 0, 1))


def test_arrays_that_the_kernel_cannot_walk():
    array = np.arange(6.0)
    assert statistics.measure_array(array[::-1]) == twin.measure(array[::-1].copy())
    assert Statistics.unpack(statistics.measure_array(array.astype(">f4"))).abs_sum == 15
    complex_numbers = Statistics.unpack(statistics.measure_array(np.array([3 + 4j, 0, complex("nan")])))
    assert complex_numbers[:9] == pytest.approx((3, 5, 2.5, math.sqrt(12.5), 0, 5, 1, 1, 0))


@pytest.mark.parametrize("vector_bits", [256, 0])
@given(array=arrays().filter(lambda array: array.dtype.name in DTYPES[:4]))
def test_the_kernel_finds_the_worst_element(vector_bits, array):
    flat, strides = array.astype(np.float64), tuple(stride // array.itemsize for stride in array.strides)
    expected = twin.NAN if np.isnan(flat).any() else twin.INF if np.isinf(flat).any() else twin.FINITE
    _kernel.choose(vector_bits)
    try:
        for classify in (_kernel.classify, statistics.classify_with_twin):
            assert classify(array.ctypes.data, DTYPES.index(array.dtype.name), array.shape, strides) == expected
    finally:
        _kernel.choose(512)
