"""Compares a Triton kernel with the torch path on a few small tensors, before it is trusted with a program's."""

import enum

import numpy as np
import torch
from torch import Tensor

from tracer.adapters.torch import accelerator
from tracer.adapters.torch.device import launches, pools, totals

_TOLERANCE = 1e-5
_EXACT_COLUMNS = [totals.FINITE, totals.NAN, totals.INF, totals.ZERO, totals.MIN, totals.MAX]


class Kind(enum.Enum):
    """Each kind of tensor has a kernel of its own."""

    CONTIGUOUS = "contiguous tensors"
    STRIDED = "strided tensors"
    MASKED = "padded tensors"
    TABLE = "tables of parameters"


class WrongResult(Exception):
    pass


def kind_of(tensor: Tensor, is_masked: bool) -> Kind:
    return Kind.MASKED if is_masked else Kind.CONTIGUOUS if launches.is_contiguous(tensor) else Kind.STRIDED


def check(launcher: launches.Launcher, place: torch.device, dtype: torch.dtype, kind: Kind) -> None:
    """Raises if the kernel cannot be built, or gives other numbers. It waits for the device. Call it under `unseen`."""
    samples = _samples(place, dtype, kind)
    keep = torch.arange(samples[0].shape[-1], device=place) % 3 > 0 if kind is Kind.MASKED else None
    page = pools.take_page(place, 2 * len(samples)).zero_()
    if kind is Kind.TABLE:
        launcher.measure_all(samples, page, 0)
    for row, sample in enumerate(samples):
        if kind is not Kind.TABLE:
            launcher.measure(sample, keep, page, row)
        kept = None if keep is None else keep.expand(sample.shape)
        accelerator.start_copy(page[len(samples) + row], totals.totals(sample, totals.signs_like(sample), kept))
    event = pools.record_event(place, accelerator.current_stream(place), is_timed=False)
    event.synchronize()
    found, expected = np.split(page.numpy()[: 2 * len(samples)].copy(), 2)
    pools.return_events(place, [event], is_timed=False)
    pools.return_page(place, page)
    slack = _TOLERANCE * expected[:, [totals.NORM]] + _TOLERANCE * abs(expected)
    slack[:, _EXACT_COLUMNS] = 0
    if not (abs(found - expected) <= slack).all():
        raise WrongResult(f"its numbers for {kind.value} of {dtype} differ from PyTorch's")


def _samples(place: torch.device, dtype: torch.dtype, kind: Kind) -> list[Tensor]:
    """Two need several programs, so that the second shows whether the first left the scratch memory in order."""
    if kind in (Kind.STRIDED, Kind.MASKED):
        heights = 3, launches.STRIDED_ELEMENTS_PER_PROGRAM // 16, launches.STRIDED_ELEMENTS_PER_PROGRAM // 8
        return [_values(place, dtype, 17 * height).view(17, height).t() for height in heights]
    one_program = launches.CHUNK * (launches.TABLE_CHUNKS_PER_PROGRAM if kind is Kind.TABLE else 1)
    return [_values(place, dtype, size) for size in (5, one_program + 77, 2 * one_program + 1)]


def _values(place: torch.device, dtype: torch.dtype, size: int) -> Tensor:
    values = np.random.default_rng(size).normal(0, 20, size)  # the program's own generators stay as they are
    values[::7] = 0
    if dtype.is_floating_point and size % 2:
        values[-3:] = np.nan, np.inf, -np.inf
    return accelerator.upload(torch.from_numpy(values if dtype.is_signed else abs(values)).to(dtype), place)
