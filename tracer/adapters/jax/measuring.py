"""A tensor's statistics, computed inside the compiled program as a row of 32-bit words.

On one CPU, the program calls the C kernel. Elsewhere XLA computes them, where the tensor and its shards lie.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from tracer.core import statistics, twin
from tracer.protocol.tables import VALUE_STATISTICS

WORDS = VALUE_STATISTICS.size // 4
_TARGETS = "nodetrace_measure", "nodetrace_classify"


@functools.cache
def has_kernel() -> bool:
    """Registers it with XLA, which refuses an interface that it no longer knows."""
    try:
        from tracer.core import _kernel

        jax.devices("cpu")  # before this, a target is only queued, and a refusal would break the backend's start
        for target, handler in zip(_TARGETS, _kernel.xla_handlers(), strict=True):
            jax.ffi.register_ffi_target(target, handler, platform="cpu")
    except (ImportError, AttributeError, RuntimeError):
        return False
    return True


def suits_kernel(arguments: Any) -> bool:
    """XLA would gather a sharded tensor for the kernel."""
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    is_whole = jax.device_count() == 1 or (arrays and all(len(array.sharding.device_set) == 1 for array in arrays))
    return jax.default_backend() == "cpu" and bool(is_whole) and has_kernel()


def measure(x: Any, by_kernel: bool) -> Any:
    if by_kernel and x.dtype.name in statistics.DTYPE_CODES:
        return _call_kernel(_TARGETS[0], jax.ShapeDtypeStruct((WORDS,), np.uint32), x)
    return _measure(x)


def unpack(row: NDArray[np.uint32], aval: Any, by_kernel: bool) -> bytes:
    """The statistics as the `values` table takes them."""
    if by_kernel and aval.dtype.name in statistics.DTYPE_CODES:
        return row.tobytes()
    work, extreme = _types(aval.dtype)
    numel, (zeros, nans, infs), data = math.prod(aval.shape), row[:3].tolist(), row[3:].tobytes()
    if not (finite := numel - nans - infs):
        return VALUE_STATISTICS.pack(numel, 0, *[math.nan] * 4, 0, nans, infs, 0)
    unit, abs_sum, total, squares, fingerprint = np.frombuffer(data, work, 5).tolist()
    low, high = np.frombuffer(data, extreme, 2, 5 * work.itemsize).tolist()
    sizes = abs_sum * unit, total / finite * unit, math.sqrt(squares / finite) * unit, low, high
    return VALUE_STATISTICS.pack(numel, *sizes, zeros, nans, infs, fingerprint * unit)


def classify(x: Any, by_kernel: bool) -> Any:
    """The worst that it holds, as `twin.classify` gives it."""
    if by_kernel and x.dtype.name in statistics.DTYPE_CODES:
        return _call_kernel(_TARGETS[1], jax.ShapeDtypeStruct((), np.int32), x)
    return jnp.max(jnp.where(jnp.isnan(x), twin.NAN, jnp.isinf(x).astype(np.int32)), initial=twin.FINITE)


def number(x: Any) -> Any:
    """A row that holds one number: a loss, or the branch that was taken."""
    return _row(_words(jnp.real(x).astype(jax.dtypes.canonicalize_dtype(np.float64))))


def read_number(row: NDArray[np.uint32]) -> float:
    return float(np.frombuffer(row.tobytes(), np.float64 if row[-1] == 2 else np.float32, 1)[0])


def _call_kernel(target: str, result: Any, x: Any) -> Any:
    return jax.ffi.ffi_call(target, result)(x, np.int32(statistics.DTYPE_CODES[x.dtype.name]))


def _types(dtype: Any) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Of the sums, and of the extremes, which float32 would round for a large integer."""
    work = np.dtype(np.float64 if dtype.name in ("float64", "complex128", "int64", "uint64") else np.float32)
    return work, dtype if dtype.name in ("int32", "uint32") else work


@jax.jit
def _measure(given: Any) -> Any:
    work, extreme = _types(given.dtype)
    if not given.size:
        return jnp.zeros(WORDS, np.uint32)
    is_complex = jnp.iscomplexobj(given)
    wide = given if is_complex else given.astype(work)
    is_finite = jnp.isfinite(wide)
    kept = jnp.where(is_finite, wide, 0)
    x = jnp.abs(kept) if is_complex else kept
    if extreme == work:
        low, high = jnp.min(jnp.where(is_finite, x, np.inf)), jnp.max(jnp.where(is_finite, x, -np.inf))
    else:
        low, high = jnp.min(given), jnp.max(given)
    # A power of two near the peak, so that squares neither overflow nor vanish, and nothing is rounded.
    limit = np.finfo(work).maxexp - 3
    peak = jnp.maximum(jnp.abs(low.astype(work)), jnp.abs(high.astype(work)))
    exponent = jnp.clip(jnp.frexp(jnp.where(jnp.isfinite(peak), peak, 1))[1], -limit, limit)
    unit, scale = _power_of_two(exponent, work), _power_of_two(-exponent, work)
    x = x * scale
    signed = kept.real * scale + kept.imag * scale if is_complex else x
    sums = [_sum(term) for term in (jnp.abs(x), x, x * x, jnp.where(_is_negative(given.shape), -signed, signed))]
    is_nan = jnp.isnan(wide)
    counts = [jnp.sum(which, dtype=np.uint32) for which in (wide == 0, is_nan, ~is_finite & ~is_nan)]
    return _row(jnp.concatenate([jnp.stack(counts), _words(jnp.stack([unit, *sums])), _words(jnp.stack([low, high]))]))


def _power_of_two(exponent: Any, work: np.dtype[Any]) -> Any:
    kind = np.finfo(work)
    bits = (exponent + kind.maxexp - 1).astype(f"int{kind.bits}") << kind.nmant
    return jax.lax.bitcast_convert_type(bits, work)


def _sum(x: Any) -> Any:
    """In rounds of short sums, since a backend may add a long axis in order, and lose digits."""
    while x.ndim:
        if x.shape[-1] > 256:
            x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 64)]).reshape(*x.shape[:-1], -1, 64)
        x = jnp.sum(x, axis=-1)
    return x


def _is_negative(shape: tuple[int, ...]) -> Any:
    """`twin.signs`. The index is built axis by axis, since flattening would move a sharded tensor."""
    index = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(np.uint32, shape, axis)
    key = _mix(index // 1024 + 1)
    return (_mix(index % 1024 + 8 * (key % 256) + 1) ^ key) >> 31 == 1


def _mix(bits: Any) -> Any:
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _words(x: Any) -> Any:
    return jax.lax.bitcast_convert_type(x, np.uint32).reshape(-1)


def _row(words: Any) -> Any:
    """The last word says how many are in use."""
    return jnp.concatenate([words, np.array([0] * (WORDS - 1 - words.size) + [words.size], np.uint32)])
