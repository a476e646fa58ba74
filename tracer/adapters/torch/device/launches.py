"""Starts the Triton kernels: which one takes a tensor, with how many programs, and on what memory.

Importing this imports Triton. Call everything here under `unseen`.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tracer.adapters.torch import accelerator
from tracer.adapters.torch.device import kernel, totals

IS_INTERPRETED = not isinstance(kernel.measure_contiguous, triton.JITFunction)
FLOATS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
DTYPES = {*FLOATS, *accelerator.INTEGERS}

CHUNK = 32 * totals.BLOCK
"""The elements that a program sums in float32 before it adds them to its totals in float64."""
MAX_PROGRAMS = 512
"""About as many as an H100 runs at once. It is the same on every GPU, so that the bits of the result are too."""
STRIDED_ELEMENTS_PER_PROGRAM = 2048
TABLE_CHUNKS_PER_PROGRAM = 4
_MAX_TABLES = 16


def is_contiguous(tensor: Tensor) -> bool:
    """Whether the quick kernels can take it."""
    return tensor.dtype in FLOATS and tensor.is_contiguous() and not tensor.data_ptr() % 16


class Launcher:
    """For one stream. Its launches run one after another, so they can share their scratch memory."""

    def __init__(self, place: torch.device, signs: Tensor, switch: Tensor) -> None:
        """The kernels do nothing while `switch`, an int32 on the device, is 0."""
        self._place = place
        self._signs = signs
        self._switch = switch
        self._scratch = _new_scratch(place, MAX_PROGRAMS)
        self._tables: dict[tuple[tuple[int, int], ...], tuple[Tensor, Tensor]] = {}

    def measure(self, tensor: Tensor, keep: Tensor | None, rows: Tensor, row: int) -> None:
        """Writes the totals to `rows[row]`. `keep` is a bool tensor that broadcasts to the tensor's shape."""
        numel = tensor.numel()
        shared = tensor, numel, rows, row, self._scratch
        if keep is None and is_contiguous(tensor):
            programs = _count_programs(numel, CHUNK)
            launch(kernel.measure_contiguous, self._place, programs, *shared, self._signs, self._switch, CHUNK)
        else:
            keep_strides = (0,) * tensor.dim() if keep is None else keep.expand(tensor.shape).stride()
            axes = _axes(tensor.shape, tensor.stride(), keep_strides)
            programs = _count_programs(numel, STRIDED_ELEMENTS_PER_PROGRAM)
            launch(kernel.measure_strided, self._place, programs, *shared, keep, self._switch, axes)

    def measure_all(self, tensors: Sequence[Tensor], rows: Tensor, first_row: int) -> None:
        """One launch for contiguous tensors of one dtype. Its table is uploaded only when their addresses change."""
        key = tuple((tensor.data_ptr(), tensor.numel()) for tensor in tensors)
        if key not in self._tables:
            if len(self._tables) >= _MAX_TABLES:
                del self._tables[next(iter(self._tables))]
            table = _table(key)
            self._tables[key] = accelerator.upload(table, self._place), _new_scratch(self._place, len(table))
        table, scratch = self._tables[key]
        dtype = FLOATS[tensors[0].dtype]
        launch(
            kernel.measure_table, self._place, len(table), table, rows, first_row, scratch, self._signs, dtype, CHUNK
        )


def launch(function: Any, place: torch.device, programs: int, *args: Any) -> None:
    if IS_INTERPRETED:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # NumPy would warn of each NaN
            function[(programs,)](*args)
    else:
        with accelerator.runtime(place).device(place):  # Triton launches on the current device
            function[(programs,)](*args, **compiler_options(function))


def compiler_options(function: Any) -> dict[str, int]:
    """Left to itself, the assembler holds the table's kernel to 128 registers, and spills."""
    return dict(maxnreg=168) if function is kernel.measure_table else {}


def _count_programs(numel: int, elements_each: int) -> int:
    """So that each has about as much to do as the others."""
    pieces = max(-(-numel // elements_each), 1)
    rounds = -(-pieces // MAX_PROGRAMS)
    return -(-pieces // rounds)


def _new_scratch(place: torch.device, programs: int) -> Tensor:
    return torch.zeros(programs, kernel.SCRATCH_WIDTH.value, dtype=torch.float64, device=place)


def _table(tensors: Sequence[tuple[int, int]]) -> Tensor:
    entries = []
    for row, (address, numel) in enumerate(tensors):
        parts = max(-(-numel // (CHUNK * TABLE_CHUNKS_PER_PROGRAM)), 1)
        entries += [(address, numel, row, part, parts) for part in range(parts)]
    return torch.from_numpy(np.array(entries, np.int64))


@functools.lru_cache(1024)
def _axes(shape: Sequence[int], strides: Sequence[int], keep_strides: Sequence[int]) -> tuple[int, ...]:
    """The argument of `measure_strided`. Axes that continue one another become one, since each costs a division."""
    axes, index_stride = [], 1
    for size, stride, keep_stride in zip(shape[::-1], strides[::-1], keep_strides[::-1], strict=True):
        if size > 1:
            axes.append([size, stride, index_stride, keep_stride])
        index_stride *= size
    merged: list[list[int]] = []
    for axis in sorted(axes, key=lambda axis: axis[1]):
        if merged and axis[1:] == [stride * merged[-1][0] for stride in merged[-1][1:]]:
            merged[-1][0] *= axis[0]
        else:
            merged.append(axis)
    return tuple(kernel.TAG.value + 2 * number for axis in merged or [[1, 0, 0, 0]] for number in axis)
