"""Queues the work that reduces tensors on a device to numbers, and hands out those numbers when they have arrived."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tracer.adapters.torch import accelerator, internals, tensors
from tracer.adapters.torch.device import totals
from tracer.adapters.torch.device.choice import KernelChoice
from tracer.adapters.torch.device.histogram import count_exponents
from tracer.adapters.torch.device.inbox import Inbox, Rows, Take, Write
from tracer.core import twin
from tracer.core.assembly import Core
from tracer.core.gaps import Mask
from tracer.core.later import Later

Number = Later[float | None]
"""A number on a device. It becomes None if the device never delivers it."""
Scale = float | Number
"""A GradScaler's scale."""
Batch = list[tuple[Tensor, Take]]
"""Tensors that are to be measured together."""
_LEAST_FOR_A_TABLE = 8


def when_known(number: Scale | None, take: Callable[[float | None], object]) -> None:
    if isinstance(number, Later):
        number.then(take)
    else:
        take(number)


def set_statistics(statistics: Later[bytes], scale: Scale, rows: Rows | None) -> None:
    """They never come if the totals or the scale are lost, or if they are of a gradient that was not computed."""

    def take(divisor: float | None) -> None:
        if divisor and rows is not None and not (rows and rows[0][0] == totals.MISSING):
            statistics.set(totals.pack(rows, divisor))

    when_known(scale, take)


def set_number(number: Number, rows: Rows | None) -> None:
    number.set(rows[0][0] if rows else None)


class Measurer:
    """Its methods take tensors that `tensors.on_device` has returned. Only `wait` waits, and none lets out an error of
    the device's: too little memory costs one row, and a failed device those that it had not finished."""

    def __init__(self, core: Core, inbox: Inbox) -> None:
        self._core = core
        self._inbox = inbox
        self.choice = KernelChoice(core)
        self._kept: dict[tuple[int, torch.device, Any], tuple[Mask, Tensor]] = {}
        """What each of this step's masks of padding keeps, on each stream that has needed it."""

    def begin_step(self) -> None:
        self._kept.clear()

    def statistics(self, tensor: Tensor, gaps: Mask | None, scale: Scale, batch: Batch | None = None) -> Later[bytes]:
        """With a `batch`, the work is queued only by `measure_batch`."""
        statistics: Later[bytes] = Later()
        take = partial(set_statistics, statistics, scale)
        if batch is None:
            self._queue(tensor, take, self._measure, tensor, gaps, take)
        else:
            batch.append((tensor, take))
        return statistics

    def measure_batch(self, batch: Batch) -> None:
        """One launch for all contiguous floats of one dtype on one device."""
        tables = defaultdict[tuple[torch.device, torch.dtype], Batch](list)
        for tensor, take in batch:
            if self._fits_table(tensor):
                tables[tensor.device, tensor.dtype].append((tensor, take))
            else:
                self._queue(tensor, take, self._measure, tensor, None, take)
        for table in tables.values():
            self._queue(table[0][0], partial(_share_out, [take for _, take in table]), self._measure_table, table)

    def worst_of_each(self, found: list[tuple[Tensor, Callable[[int], object]]]) -> None:
        """Each tensor's taker gets FINITE, INF or NAN. A tensor that could not be looked at counts as finite."""
        batch: Batch = []
        for tensor, take in found:
            if len(found) >= _LEAST_FOR_A_TABLE and self._fits_table(tensor):
                batch.append((tensor, partial(_take_worst, take)))
            else:
                self._guarded(tensor.device, partial(_take_worst, take), self._classify, tensor, take)
        if batch:
            self.measure_batch(batch)

    def wait(self) -> None:
        """Until all that has been queued has arrived."""
        self._inbox.exchange(wait=True)

    def number(self, tensor: Tensor) -> Number:
        """The value that a tensor of one element has now."""
        number = Number()
        take = partial(set_number, number)
        self._guarded(tensor.device, take, self._inbox.expect, tensor.device, 1, partial(write_number, tensor), take)
        return number

    def numbers(self, vector: Tensor) -> Later[list[float] | None]:
        """The values that a short vector has now."""
        found, count = Later[list[float] | None](), len(vector)

        def take(rows: Rows | None) -> None:
            found.set(None if rows is None else [number for row in rows for number in row][:count])

        def queue() -> None:
            rows = torch.nn.functional.pad(vector.double(), (0, -count % totals.WIDTH)).view(-1, totals.WIDTH)
            self._inbox.expect(vector.device, len(rows), partial(write_rows, rows), take)

        self._guarded(vector.device, take, queue)
        return found

    def exponents(self, tensor: Tensor) -> Later[list[float] | None] | None:
        found: list[Later[list[float] | None]] = []
        self._queue(tensor, lambda _: None, lambda: found.append(self.numbers(count_exponents(tensor))))
        return found[0] if found else None

    def copy_rows(self, rows: Tensor, takers: list[Take]) -> None:
        """For rows of totals in the device's own memory. Each taker gets one."""
        take = partial(_share_out, takers)
        self._guarded(rows.device, take, self._inbox.expect, rows.device, len(takers), partial(write_rows, rows), take)

    def of_totals(self, rows: Tensor, scale: Scale) -> list[Later[bytes]]:
        """The statistics for each row of totals that a compiled graph made."""
        found = [Later[bytes]() for _ in range(len(rows))]
        self.copy_rows(rows, [partial(set_statistics, statistics, scale) for statistics in found])
        return found

    def array(self, tensor: Tensor) -> Later[NDArray[Any]] | None:
        found: list[Later[NDArray[Any]]] = []
        self._queue(tensor, lambda _: None, lambda: found.append(self._inbox.expect_array(tensor)))
        return found[0] if found else None

    def _queue(self, tensor: Tensor, take: Take, work: Callable[..., object], *args: Any) -> None:
        """Keeps the work out of the times of the nodes."""
        step = self._core.steps.current
        timeline = step.device_clock if step else None
        if timeline:
            timeline.pause(tensor)
        self._guarded(tensor.device, take, work, *args)
        if timeline:
            timeline.resume()

    def _guarded(self, place: torch.device, take: Take, work: Callable[..., object], *args: Any) -> None:
        """`take` hears of it if the work could not be queued."""
        try:
            if not self._inbox.is_given_up:
                with internals.unseen():
                    work(*args)
                return
        except torch.OutOfMemoryError:
            message = f"{place} had no memory left to measure a tensor; steps.skipped_tensors counts such tensors."
            self._core.writer.skip("unmeasured", message)
        except Exception as error:
            if not accelerator.has_failed(place):
                take(None)
                raise
            self._inbox.note_failure(error)
        take(None)

    def _measure(self, tensor: Tensor, gaps: Mask | None, take: Take) -> None:
        keep = None if gaps is None else self._keep(gaps, tensor.device)
        launcher = self.choice.launcher_for(tensor, is_masked=keep is not None)
        if not (launcher and self._launch(tensor.device, 1, partial(launcher.measure, tensor, keep), take)):
            self._note_torch_path(tensor.device)
            pieces = totals.totals_in_pieces(tensor, keep)
            if pieces:
                self._inbox.expect(tensor.device, len(pieces), partial(write_rows, torch.stack(pieces)), take)
            else:
                take([])

    def _fits_table(self, tensor: Tensor) -> bool:
        choice = self.choice
        return choice.allows_triton(tensor.device) and choice.launches.is_contiguous(tensor) and not tensor.is_neg()

    def _measure_table(self, table: Batch) -> None:
        members, takers = [tensor for tensor, _ in table], [take for _, take in table]
        launcher, place = self.choice.launcher_for(members[0], in_table=True), members[0].device
        take_all = partial(_share_out, takers)
        if not (launcher and self._launch(place, len(table), partial(launcher.measure_all, members), take_all)):
            for tensor, take in table:
                self._guarded(place, take, self._measure, tensor, None, take)

    def _classify(self, tensor: Tensor, take: Callable[[int], object]) -> None:
        def take_flag(rows: Rows | None) -> None:
            take(tensors.worst_of_number(rows[0][0] if rows else 0.0))

        launcher, place = self.choice.launcher_for(tensor), tensor.device
        take_totals = partial(_take_worst, take)
        if not (launcher and self._launch(place, 1, partial(launcher.measure, tensor, None), take_totals)):
            self._note_torch_path(place)
            self._inbox.expect(place, 1, partial(write_number, tensors.flag_of(tensor)), take_flag)

    def _launch(self, place: torch.device, count: int, write: Write, take: Take) -> bool:
        """Returns whether Triton could. It compiles a kernel for each new number of axes, and so may fail late."""
        try:
            self._inbox.expect(place, count, write, take)
        except Exception as error:
            self.choice.refuse(place, error)
            return False
        self._core.writer.use_kernel("triton")
        return True

    def _note_torch_path(self, place: torch.device) -> None:
        if not self.choice.allows_triton(place):  # and not only for this tensor's dtype
            self._core.writer.use_kernel("torch")

    def _keep(self, gaps: Mask, place: torch.device) -> Tensor:
        key = id(gaps), place, accelerator.current_stream(place)
        if key not in self._kept:
            self._kept[key] = gaps, accelerator.upload(torch.from_numpy(~gaps), place)
        return self._kept[key][1]


def write_number(tensor: Tensor, page: Tensor, row: int) -> None:
    accelerator.start_copy(page[row, :1], tensor.reshape(1))


def write_rows(rows: Tensor, page: Tensor, first_row: int) -> None:
    accelerator.start_copy(page[first_row : first_row + len(rows)], rows)


def _take_worst(take: Callable[[int], object], rows: Rows | None) -> None:
    nans, infs = (any(row[column] for row in rows or ()) for column in (totals.NAN, totals.INF))
    take(twin.NAN if nans else twin.INF if infs else twin.FINITE)


def _share_out(takers: list[Take], rows: Rows | None) -> None:
    for at, take in enumerate(takers):
        take(rows and [rows[at]])
