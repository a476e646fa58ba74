"""The statistics of a compiled program, through the kernel and through XLA, against their definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tracer.adapters.jax import measuring
from tracer.core import twin
from tracer.core.statistics import Statistics

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.standard_normal((3, 700))
HOLES = np.where(RANDOM.random(NORMAL.shape) < 0.1, RANDOM.choice([np.nan, np.inf, -np.inf, 0], NORMAL.shape), NORMAL)
ARRAYS = {
    "holes": HOLES.astype(np.float32),
    "huge": (NORMAL * 5e37).astype(np.float32),
    "tiny": (NORMAL * 1e-30).astype(np.float32),
    "no number": np.full(NORMAL.shape, np.nan, np.float32),
    "long": np.full(3_000_001, 0.1, np.float32),
    "empty": np.zeros((0, 2), np.float32),
    "scalar": np.array(-2, np.float32),
    "float64": HOLES * 1e200,
    "bfloat16": HOLES.astype(jnp.bfloat16),
    "float8": NORMAL.astype(jnp.float8_e4m3fn),
    "int32": np.array([2**31 - 1, -(2**31) + 1, 0], np.int32),
    "bool": NORMAL > 0,
    "complex": (NORMAL + 1j * NORMAL[::-1]).astype(np.complex64),
}


@pytest.mark.parametrize("by_kernel", [True, False])
@pytest.mark.parametrize("name", ARRAYS)
def test_every_column(name, by_kernel):
    array = ARRAYS[name]
    assert measuring.has_kernel()
    with jax.enable_x64(name == "float64"):
        row, worst = jax.jit(lambda x: (measuring.measure(x, by_kernel), measuring.classify(x, by_kernel)))(array)
    found = Statistics.unpack(measuring.unpack(np.asarray(row), array, by_kernel))
    expected = Statistics.unpack(twin.measure(array))
    scale = np.nan_to_num(expected.rms)
    for column, value in expected._asdict().items():
        margin = dict(mean=scale, fingerprint=scale * array.size**0.5).get(column, 0) * 1e-5
        share = 1e-6 if column in ("abs_sum", "rms") or name == "complex" else 0
        assert getattr(found, column) == pytest.approx(value, share, margin, nan_ok=True), column
    assert worst == twin.classify(array)
