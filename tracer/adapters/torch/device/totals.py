"""A tensor's statistics from torch ops alone, so that they stay on its device. tracer/core/twin.py defines them."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tracer.protocol.tables import VALUE_STATISTICS

WIDTH = 10
FINITE, NAN, INF, ZERO, ABS_SUM, SUM, NORM, MIN, MAX, FINGERPRINT = range(WIDTH)
"""The columns of a row of totals, in float64. The first four are counts; the others are of the finite elements."""
MISSING = -1.0
"""Each total of a gradient that was never computed."""
PIECE = 1 << 24  # elements at a time, so that the float64 copies stay small
BLOCK, OFFSETS = 1024, 256
"""The signs of a block of the fingerprint begin at one of so many offsets, 8 apart, in one sequence of signs."""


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
    return totals(tensor, signs_like(tensor))


def signs_like(tensor: Tensor) -> Tensor:
    index = torch.arange(tensor.numel(), device=tensor.device)
    key = _mix(index // BLOCK + 1)
    return _sign(_mix(index % BLOCK + 8 * (key % OFFSETS) + 1) ^ key).view(tensor.shape)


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


def pack(pieces: Sequence[Sequence[float]], divisor: float) -> bytes:
    """On the host: the packed statistics of the tensor whose pieces have these totals."""
    whole = pieces[0] if len(pieces) == 1 else _join(pieces)
    finite, nans, infs, zeros, abs_sum, total, norm, low, high, fingerprint = whole
    sizes = (total / finite, norm / math.sqrt(finite), low, high) if finite else (math.nan,) * 4
    scaled = [value / divisor for value in (abs_sum, *sizes)]
    counts = int(zeros), int(nans), int(infs)
    return VALUE_STATISTICS.pack(int(finite + nans + infs), *scaled, *counts, fingerprint / divisor)


def _join(pieces: Sequence[Sequence[float]]) -> list[float]:
    columns = list(zip(*pieces, strict=True)) or [()] * WIDTH
    joined = [sum(column) for column in columns]
    joined[NORM] = math.hypot(*columns[NORM])
    joined[MIN], joined[MAX] = min(columns[MIN], default=math.inf), max(columns[MAX], default=-math.inf)
    return joined


def sign_table(device: torch.device) -> Tensor:
    """For the Triton kernel: the sequence from which each block takes its signs, and then its negative."""
    signs = _sign(_mix(torch.arange(1, BLOCK + 8 * OFFSETS + 1, device=device))).float()
    return torch.cat([signs, -signs])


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
    offsets = 8 * torch.arange(OFFSETS, device=device)[:, None]
    rows = _sign(_mix(torch.arange(BLOCK, device=device) + offsets + 1))
    return torch.cat([rows, -rows])


@functools.lru_cache(256)
def _block_kinds(device: torch.device, start: int, size: int) -> Tensor:
    key = _mix(torch.arange(start // BLOCK, (start + size) // BLOCK, device=device) + 1)
    return key % OFFSETS + OFFSETS * (key >> 31)
