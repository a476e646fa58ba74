"""The bins of `tracer.core.exponents`, counted by torch ops so that the tensor stays on its device."""

import torch
from torch import Tensor

from tracer.core.exponents import BINS, HIGHEST, LOWEST, NOT_FINITE, ZERO

_PIECE = 1 << 22
_COPIES = 256
"""Of each bin. Most values fall into a few bins, and a device's threads would queue up to add to one address."""


def count_exponents(tensor: Tensor) -> Tensor:
    """`bincount` would make the host wait, and `histc` raises on a GPU under deterministic algorithms."""
    counts = torch.zeros(BINS * _COPIES, dtype=torch.int64, device=tensor.device)
    flat = tensor.reshape(-1)
    copies = torch.arange(min(len(flat), _PIECE), device=tensor.device) % _COPIES
    for start in range(0, len(flat), _PIECE):
        piece = flat[start : start + _PIECE]
        piece = piece if piece.dtype == torch.float64 else piece.float()
        bins = (torch.frexp(piece).exponent - 1).clamp(LOWEST, HIGHEST) - LOWEST
        bins = bins.masked_fill(piece == 0, ZERO).masked_fill(~piece.isfinite(), NOT_FINITE)
        counts.index_add_(0, bins * _COPIES + copies[: len(bins)], counts.new_ones(1).expand(len(bins)))
    return counts.view(-1, _COPIES).sum(1)
