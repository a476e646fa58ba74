"""A tensor's statistics from torch ops alone, so that they stay on its device. tracer/core/twin.py defines them."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tracer.protocol.tables import VALUE_STATISTICS

WIDTH = 10
"""Totals are: the finite, NaN, Inf and zero counts, abs-sum, sum, norm, min, max and fingerprint, in float64."""
MISSING = -1.0
"""Each total of a gradient that was never computed."""
PIECE = 1 << 24  # elements at a time, so that the float64 copies stay small
_BLOCK, _OFFSETS = 1024, 256


def totals(tensor: Tensor, signs: Tensor, keep: Tensor | None = None) -> Tensor:
    """Of the elements where `keep` is true. `signs` and `keep` have the tensor's shape."""
    x = tensor.double()
    is_nan, is_finite, is_zero, count = x.isnan(), x.abs() < math.inf, x == 0, x.numel()
    if keep is not None:
        is_nan, is_finite, is_zero, count = is_nan & keep, is_finite & keep, is_zero & keep, keep.sum()  # type: ignore[assignment]
    finite, nans = is_finite.sum(dtype=x.dtype), is_nan.sum(dtype=x.dtype)
    low, high = x.where(is_finite, math.inf).amin(), x.where(is_finite, -math.inf).amax()
    x = x.where(is_finite, 0.0)
    if tensor.dtype == torch.float64:  # only its squares can overflow or vanish
        unit = torch.maximum(-low, high).clamp(min=1e-300)
        norm = torch.linalg.vector_norm(x / unit) * unit
    else:
        norm = torch.linalg.vector_norm(x)
    counts = finite, nans, count - finite - nans, is_zero.sum(dtype=x.dtype)
    return torch.stack([*counts, torch.linalg.vector_norm(x, 1), x.sum(), norm, low, high, (x * signs).sum()])


def totals_in_graph(tensor: Tensor) -> Tensor:
    """For a compiler to fuse into one pass. It would make a constant of anything cached."""
    index = torch.arange(tensor.numel(), device=tensor.device)
    key = _mix(index // _BLOCK + 1)
    return totals(tensor, _sign(_mix(index % _BLOCK + 8 * (key % _OFFSETS) + 1) ^ key).view(tensor.shape))


def totals_in_pieces(tensor: Tensor, keep: Tensor | None = None) -> list[Tensor]:
    if not tensor.numel():
        return []
    flat, kept = tensor.reshape(-1), None if keep is None else keep.expand(tensor.shape).reshape(-1)
    found = []
    for start in range(0, len(flat), PIECE):
        piece = slice(start, start + PIECE)
        signs = _signs(flat.device, start, PIECE) if start else _first_signs(flat.device, PIECE)
        found.append(totals(flat[piece], signs[: len(flat) - start], None if kept is None else kept[piece]))
    return found


def pack(pieces: Iterable[Sequence[float]], divisor: float) -> bytes:
    """On the host: the packed statistics of the tensor whose pieces have these totals."""
    columns = list(zip(*pieces, strict=True)) or [()] * WIDTH
    finite, nans, infs, zeros = (int(sum(column)) for column in columns[:4])
    abs_sums, sums, norms, lows, highs, fingerprints = columns[4:]
    sizes = [math.nan] * 4
    if finite:
        sizes = [sum(sums) / finite, math.hypot(*norms) / math.sqrt(finite), min(lows), max(highs)]
    scaled = (value / divisor for value in (sum(abs_sums), *sizes))
    return VALUE_STATISTICS.pack(finite + nans + infs, *scaled, zeros, nans, infs, sum(fingerprints) / divisor)


def _mix(x: Tensor) -> Tensor:
    """In int64, as torch has no arithmetic on uint32. The factors are taken modulo 2^32 so that nothing overflows."""
    x = (x ^ (x >> 16)) * (0x85EBCA6B - (1 << 32)) & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * (0xC2B2AE35 - (1 << 32)) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _sign(bits: Tensor) -> Tensor:
    return (1 - 2 * (bits >> 31)).to(torch.int8)


def _signs(device: torch.device, start: int, size: int) -> Tensor:
    return _block_signs(device)[_block_kinds(device, start, size)].view(-1)


@functools.cache
def _first_signs(device: torch.device, size: int) -> Tensor:
    return _signs(device, 0, size)


@functools.cache
def _block_signs(device: torch.device) -> Tensor:
    """All the rows of signs that a block can have."""
    offsets = 8 * torch.arange(_OFFSETS, device=device)[:, None]
    rows = _sign(_mix(torch.arange(_BLOCK, device=device) + offsets + 1))
    return torch.cat([rows, -rows])


@functools.lru_cache(256)
def _block_kinds(device: torch.device, start: int, size: int) -> Tensor:
    key = _mix(torch.arange(start // _BLOCK, (start + size) // _BLOCK, device=device) + 1)
    return key % _OFFSETS + _OFFSETS * (key >> 31)
