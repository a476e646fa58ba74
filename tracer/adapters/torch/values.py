"""Turns tensors into rows: at once on the CPU, and from a device when its results are ready."""

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracer.adapters.torch import direct, internals, tensors
from tracer.adapters.torch.device.fixed_rows import FixedRows
from tracer.adapters.torch.device.measuring import Batch, Measurer, when_known
from tracer.adapters.torch.device.measuring import Scale as Scale
from tracer.core.assembly import Core
from tracer.core.calls import Call, Plan, Reading, Step
from tracer.core.gaps import Mask, measure_outside
from tracer.core.later import Later
from tracer.core.settings import STATISTICS, TENSORS
from tracer.core.statistics import Statistics
from tracer.protocol.tables import FORWARD


class _Output(NamedTuple):
    """The latest output that was read on a device. Its call's parent often returns the same tensor."""

    call: Call
    tensor: weakref.ref[Tensor]
    state: tuple[int, int]
    reading: Reading


class Values:
    """Reads the tensors of nodes, and the loss. The kernel takes a plain CPU tensor by itself, and writes its row."""

    def __init__(self, core: Core, measurer: Measurer) -> None:
        self._core = core
        self._measurer = measurer
        self.captured: FixedRows | None = None
        """Takes the measurer's place while a CUDA graph is captured."""
        self._last_output: _Output | None = None
        self.record_directly = partial(direct.record, core.rows.packed["values"])
        """Given (step, node, position, phase, index, tensor, scale), records nearly any tensor, and says if it did."""

    @contextlib.contextmanager
    def capturing(self, rows: FixedRows) -> Iterator[None]:
        self.captured = rows
        try:
            yield
        finally:
            self.captured = None

    def record_output(self, call: Call, position: int, index: int, tensor: Tensor) -> None:
        step = call.step
        if self.record_directly(step, call.node, position, FORWARD, index, tensor, 1.0):
            return
        last, self._last_output = self._last_output, None
        if last and last.call.parent is call and last.tensor() is tensor and last.state == _state_of(tensor):
            reading = last.reading
        else:
            reading = self.read(tensor, step.plan, 1.0, True)
        if call.parent and isinstance(reading[1], Later) and (state := _state_of(tensor)):
            self._last_output = _Output(call, weakref.ref(tensor), state, reading)
        self._core.writer.value(step, call.node, position, FORWARD, index, reading)

    def read(
        self, tensor: Tensor, plan: Plan, scale: Scale, may_have_gaps: bool, batch: Batch | None = None
    ) -> Reading:
        """An array in the reading is valid only until the program goes on.

        With a `batch`, a tensor on a device is measured only by `measure_batch`.
        """
        if self.captured:
            return tensors.form_of(tensor), self.captured.statistics(tensors.on_device(tensor), scale), None
        core, level, gaps = self._core, plan.reading_level, None
        if may_have_gaps and core.gaps.marks and level >= STATISTICS and not tensor.is_nested:
            gaps = core.gaps.mask_for(tensor.shape)
        if gaps is None and type(scale) is float and (reading := tensors.read_plain(tensor, level, scale)):
            return reading
        if level >= STATISTICS and (local := tensors.on_device(tensor)) is not None:
            gaps = gaps if local.shape == tensor.shape else None
            statistics = self._measurer.statistics(local, gaps, scale, batch)
            return tensors.form_of(local), statistics, self._elements_on_device(local, plan)
        if not isinstance(scale, Later):
            return self._read_at_once(tensor, level, scale, gaps)
        form, unscaled, array = self._read_at_once(tensor, level, 1.0, gaps)
        return form, unscaled and _divided_later(unscaled, scale), array

    def _elements_on_device(self, tensor: Tensor, plan: Plan) -> Later[Any] | None:
        if plan.level >= TENSORS:
            return self._measurer.array(tensor)
        return self._measurer.exponents(tensor) if plan.histograms and tensor.is_floating_point() else None

    def numbers(self, vector: Tensor) -> Later[list[float] | None]:
        """The values of a short vector of our own, without waiting for its device."""
        if tensors.on_device(vector) is not None:
            return self._measurer.numbers(vector)
        found = Later[list[float] | None]()
        with internals.unseen():
            found.set(vector.tolist())
        return found

    def measure_batch(self, batch: Batch) -> None:
        self._measurer.measure_batch(batch)

    def of_totals(self, rows: Tensor, scale: Scale) -> list[Later[bytes]]:
        """The statistics for each row of totals that a compiled graph made. Those of a missing row never come."""
        return (self.captured or self._measurer).of_totals(rows, scale)

    def scale_of(self, scale: Tensor) -> Scale:
        return self.number(scale) or 1.0

    def add_loss(self, step: Step, loss: Any, scale: Scale | None) -> None:
        if self.captured:
            self.captured.losses.append((self.number(loss), scale))
        else:
            add_loss(step, self.number(loss), scale)

    def number(self, tensor: Any) -> Scale | None:
        """The value of a tensor of one element, without waiting for its device."""
        if not isinstance(tensor, Tensor) or tensor.numel() != 1:
            return None
        if (local := tensors.on_device(tensor)) is not None:
            return (self.captured or self._measurer).number(local)
        return None if self.captured else tensors.scalar(tensor)

    def _read_at_once(self, tensor: Tensor, level: int, scale: float, gaps: Mask | None) -> tensors.Reading:
        if gaps is None or (array := tensors.array_of(tensor)) is None or array.shape != tensor.shape:
            return tensors.read(tensor, level, scale, self._core.writer.skip)
        return tensors.form_of(tensor), measure_outside(array, gaps, scale), array if level >= TENSORS else None


def add_loss(step: Step, loss: Scale | None, scale: Scale | None) -> None:
    """The step's row waits for whichever of the two is still on a device."""
    if not isinstance(loss, Later) and not isinstance(scale, Later):
        _take_loss(step, loss, scale is not None, scale)
        return
    earlier, arrival = step.loss_arrival, step.expect_loss()

    def take(found: float | None, divisor: float | None) -> None:
        _take_loss(step, found, scale is not None, divisor)
        if earlier:
            earlier.then(arrival.set)
        else:
            arrival.set(None)

    when_known(loss, lambda found: when_known(scale, partial(take, found)))


def _take_loss(step: Step, loss: float | None, is_scaled: bool, divisor: float | None) -> None:
    is_known = divisor or not is_scaled
    step.add_loss(loss / (divisor or 1.0) if loss is not None and is_known else None, divisor)


def _divided_later(unscaled: bytes, scale: Later[float | None]) -> Later[bytes]:
    """For the gradient of a tensor that is read at once, when the loss scale is on a device."""
    statistics, found = Later[bytes](), Statistics.unpack(unscaled)

    def take(divisor: float | None) -> None:
        if divisor:
            sizes = ("abs_sum", "mean", "rms", "min", "max", "fingerprint")
            statistics.set(found._replace(**{name: getattr(found, name) / divisor for name in sizes}).pack())

    scale.then(take)
    return statistics


def _state_of(tensor: Tensor) -> tuple[int, int] | None:
    """What changes when the tensor's values do; None if nothing is sure to. A collective, such as `all_reduce`,
    writes to a tensor without counting a version."""
    if type(tensor) is not Tensor or tensor.is_inference() or tensors.on_device(tensor) is not tensor:
        return None
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return None
    return internals.version_of(tensor), tensor.data_ptr()
