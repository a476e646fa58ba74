"""Turns tensors into rows: at once on the CPU, and from a device when its results are ready."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracer.adapters.torch import device, direct, internals, tensors
from tracer.adapters.torch.device import totals
from tracer.adapters.torch.device.inbox import Inbox
from tracer.core.adapter import Reading
from tracer.core.calls import Call
from tracer.core.gaps import Mask, measure_outside
from tracer.core.later import Later
from tracer.core.recorder import Recorder
from tracer.core.settings import STATISTICS, TENSORS
from tracer.core.steps import Step
from tracer.protocol.tables import FORWARD

Scale = float | Tensor
"""A GradScaler's scale. On a device it stays there, as a float64 vector of one element."""


class Values:
    def __init__(self, recorder: Recorder, inbox: Inbox) -> None:
        self._recorder = recorder
        self._inbox = inbox
        self.record_directly = partial(direct.record, recorder.rows.packed["values"])
        """Given (step, node, position, phase, index, tensor, scale), records nearly any tensor, and says if it did."""

    def record_output(self, call: Call, position: int, index: int, tensor: Tensor) -> None:
        step = call.step
        if not self.record_directly(step, call.node, position, FORWARD, index, tensor, 1.0):
            self._recorder.value(step, call.node, position, FORWARD, index, self.read(tensor, step.level, 1.0, True))

    def read(self, tensor: Tensor, level: int, scale: Scale, may_have_gaps: bool) -> Reading:
        """An array in the reading is valid only until the program goes on."""
        recorder, gaps = self._recorder, None
        if may_have_gaps and recorder.gaps.marks and level >= STATISTICS and not tensor.is_nested:
            gaps = recorder.gaps.mask_for(tensor.shape)
        if gaps is None and type(scale) is float and (reading := tensors.read_plain(tensor, level, scale)):
            return reading
        if level >= STATISTICS and (local := tensors.on_device(tensor)) is not None:
            return self._read_later(local, level, scale, gaps if local.shape == tensor.shape else None)
        scale = 1.0 if level < STATISTICS else float(scale)
        if gaps is None or (array := tensors.array_of(tensor)) is None or array.shape != tensor.shape:
            return tensors.read(tensor, level, scale, recorder.skip)
        return tensors.form_of(tensor), measure_outside(array, gaps, scale), array if level >= TENSORS else None

    def of_totals(self, rows: Tensor, scale: Scale) -> list[Later[bytes]]:
        """The statistics for each row of totals that a compiled graph made. Those of a missing row never come."""
        found = [Later[bytes]() for _ in range(len(rows))]

        def take(numbers: list[float], divisor: float) -> None:
            for later, start in zip(found, range(0, len(numbers), totals.WIDTH), strict=True):
                if numbers[start] != totals.MISSING:
                    later.set(totals.pack([numbers[start : start + totals.WIDTH]], divisor))

        with internals.unseen():  # a copy, since a CUDA graph overwrites its outputs
            self._expect(rows.device, [rows.flatten().clone()], scale, lambda parts, divisor: take(parts[0], divisor))
        return found

    def scale_of(self, scale: Tensor) -> Scale:
        if tensors.on_device(scale) is None:
            return tensors.scalar(scale) or 1.0
        with internals.unseen():
            return scale.to(torch.float64, copy=True).view(1)

    def add_loss(self, step: Step, loss: Any, scale: Scale | None) -> None:
        def take(loss: float | None, divisor: float) -> None:
            step.loss_scale = None if scale is None else divisor
            if loss is not None:
                step.loss = (step.loss or 0.0) + loss / divisor

        local = tensors.on_device(loss) if isinstance(loss, Tensor) else None
        if local is None:
            take(tensors.scalar(loss), 1.0 if scale is None else float(scale))
            return
        arrival = step.arrival = Later[None]()

        def take_later(parts: list[list[float]], divisor: float) -> None:
            take(parts[0][0] if parts else None, divisor)
            arrival.set(None)

        with internals.unseen():
            parts = [local.to(torch.float64, copy=True).view(1)] if local.numel() == 1 else []
        self._expect(local.device, parts, 1.0 if scale is None else scale, take_later)

    def _read_later(self, tensor: Tensor, level: int, scale: Scale, gaps: Mask | None) -> Reading:
        statistics, timeline = Later[bytes](), self._recorder.timeline
        with internals.unseen(), timeline.left_out() if timeline else contextlib.nullcontext():
            keep = None if gaps is None else device.upload(torch.from_numpy(~gaps), tensor.device)
            pieces = totals.totals_in_pieces(tensor, keep)
            self._expect(tensor.device, pieces, scale, lambda parts, by: statistics.set(totals.pack(parts, by)))
            return tensors.form_of(tensor), statistics, self._inbox.expect_array(tensor) if level >= TENSORS else None

    def _expect(self, place: torch.device, parts: list[Tensor], scale: Scale, take: Any) -> None:
        if isinstance(scale, Tensor):
            with internals.unseen():
                parts = [*parts, scale.to(place, non_blocking=True)]
            self._inbox.expect(place, parts, lambda found: take(found[:-1], found[-1][0]))
        else:
            self._inbox.expect(place, parts, lambda found: take(found, scale))
