"""The tracer's part of one CUDA graph: kernels that are captured with it, and write to the same rows in each replay."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tracer.adapters.torch import accelerator, internals
from tracer.adapters.torch.device import totals
from tracer.adapters.torch.device.choice import KernelChoice
from tracer.adapters.torch.device.measuring import Scale, write_number, write_rows
from tracer.core.later import Later

_T = TypeVar("_T")
MAX_ROWS = 8192


class FixedRow(Later[_T], Generic[_T]):
    """Stands for a value during the capture. It never arrives itself: each replay has one of its own, from `row`."""

    __slots__ = ("row", "scale")

    def __init__(self, row: int, scale: Scale = 1.0) -> None:
        super().__init__()
        self.row = row
        self.scale = scale


class FixedRows:
    """Make it before the capture begins, and keep it for as long as the graph lives."""

    def __init__(self, place: torch.device, choice: KernelChoice) -> None:
        self.place = place
        self._choice = choice
        with internals.unseen(), torch.inference_mode(False):
            self.rows = torch.empty(MAX_ROWS, totals.WIDTH, dtype=torch.float64, device=place)
            self.switch = torch.zeros(1, dtype=torch.int32, device=place)
            """The captured kernels return at once while this is 0, which it is except during a recorded replay."""
            self._signs = totals.sign_table(place)
        accelerator.current_stream(place).synchronize()  # a replay may come on another stream
        self.used = 0
        self.left_out = 0
        """How many tensors on the device have no statistics, for their dtype or for want of rows."""
        self.losses: list[tuple[Scale | None, Scale | None]] = []
        self.kernels: set[tuple[torch.dtype, Any]] = set()
        """Those that were captured. Comparing one with the torch path must wait until the capture has ended."""
        self._launchers: dict[Any, Any] = {}

    def statistics(self, tensor: Tensor | None, scale: Scale) -> FixedRow[bytes] | None:
        choice = self._choice
        if tensor is None or tensor.dtype not in choice.launches.DTYPES or tensor.is_neg() or not self._fits(tensor, 1):
            self.left_out += 1
            return None
        stream = accelerator.current_stream(self.place)
        with internals.unseen():
            if stream not in self._launchers:
                self._launchers[stream] = choice.launches.Launcher(self.place, self._signs, self.switch)
            self.kernels.add((tensor.dtype, choice.selftest.kind_of(tensor, is_masked=False)))
            self._launchers[stream].measure(tensor, None, self.rows, self.used)
        return self._claim(scale)

    def of_totals(self, rows: Tensor, scale: Scale) -> list[Later[bytes]]:
        if not self._fits(rows, len(rows)):
            self.left_out += len(rows)
            return [Later() for _ in range(len(rows))]
        with internals.unseen():
            write_rows(rows, self.rows, self.used)
        return [self._claim(scale) for _ in range(len(rows))]

    def number(self, tensor: Tensor) -> FixedRow[float | None] | None:
        if not self._fits(tensor, 1):
            return None
        with internals.unseen():
            write_number(tensor, self.rows, self.used)
        return self._claim(1.0)

    def turn(self, is_on: bool) -> None:
        with internals.unseen():
            self.switch.fill_(is_on)

    def _fits(self, tensor: Tensor, count: int) -> bool:
        return tensor.device == self.place and self.used + count <= MAX_ROWS

    def _claim(self, scale: Scale) -> FixedRow[Any]:
        self.used += 1
        return FixedRow(self.used - 1, scale)
