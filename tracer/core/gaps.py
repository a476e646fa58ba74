"""Which positions of a batch are padding, and statistics that leave them out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.core.statistics import Statistics, measure_array

Mask = NDArray[np.bool_]
_MAX_MARKS = 8


@dataclass(eq=False)
class Mark:
    gaps: Mask
    """True at the padding, by batch and time."""
    batch_first: bool
    is_a_table_of_numbers: bool
    """Whether the marked tensor has only these two axes, and floats. Otherwise two axes are taken for a coincidence."""
    is_used: bool = False
    _masks: dict[tuple[int, int, int], Mask] = field(default_factory=dict)

    def mask(self, batch_axis: int, time_axis: int, axes: int) -> Mask:
        """The gaps, shaped to broadcast against a tensor. It is the same array each time, so a GPU needs one copy."""
        if (key := (batch_axis, time_axis, axes)) not in self._masks:
            shape = [1] * axes
            shape[batch_axis], shape[time_axis] = self.gaps.shape
            self._masks[key] = (self.gaps if batch_axis < time_axis else self.gaps.T).reshape(shape)
        return self._masks[key]

    def axes_in(self, shape: Sequence[int]) -> tuple[int, int] | None:
        """The batch axis and the time axis, if a tensor of this shape still has them."""
        if len(shape) < (2 if self.is_a_table_of_numbers else 3):
            return None
        leading = [(0, 1), (1, 0)][:: 1 if self.batch_first else -1]
        candidates = leading + [(0, axis) for axis in range(2, len(shape))]
        return next((axes for axes in candidates if (shape[axes[0]], shape[axes[1]]) == self.gaps.shape), None)


def make_mark(shape: Sequence[int], is_floating: bool, lengths: NDArray[Any], batch_first: bool) -> Mark:
    if len(shape) < 2:
        raise ValueError(f"mark_gaps() needs a batch axis and a time axis, and x has shape {list(shape)}")
    batch, time = shape[:2] if batch_first else shape[1::-1]
    if lengths.shape == tuple(shape[:2]):
        if not np.isin(lengths, (0, 1)).all():
            raise ValueError("a mask for mark_gaps() must be true (or 1) at real positions, and false (or 0) in gaps")
        gaps = lengths == 0 if batch_first else lengths.T == 0
    elif lengths.shape == (batch,):
        if lengths.dtype.kind not in "iuf" or not np.isin(lengths, np.arange(time + 1)).all():
            raise ValueError(f"lengths for mark_gaps() must be whole numbers from 0 to {time}, not {lengths[:8]}")
        gaps = np.arange(time) >= lengths[:, None]
    else:
        raise ValueError(
            f"for x of shape {list(shape)}, mark_gaps() takes {batch} lengths or a mask of shape {list(shape[:2])}, "
            f"not shape {list(lengths.shape)}. If time is x's first axis, pass batch_first=False."
        )
    return Mark(gaps, batch_first, is_floating and len(shape) == 2)


class Gaps:
    """The marks in force. One that is made between two steps serves the later one."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []

    def add(self, mark: Mark) -> None:
        self.marks = [mark, *self.marks[: _MAX_MARKS - 1]]

    def begin_step(self) -> None:
        self.marks = [mark for mark in self.marks if not mark.is_used]
        for mark in self.marks:
            mark.is_used = True

    def mask_for(self, shape: Sequence[int]) -> Mask | None:
        for mark in self.marks:
            if axes := mark.axes_in(shape):
                return mark.mask(*axes, len(shape))
        return None


def measure_outside(array: NDArray[Any], gaps: Mask, divisor: float = 1.0) -> bytes:
    """The statistics of the elements that are not in `gaps`, each with its own sign in the fingerprint."""
    gaps = np.broadcast_to(gaps, array.shape)
    fingerprint = Statistics.unpack(measure_array(np.where(gaps, array.dtype.type(0), array), divisor)).fingerprint
    return Statistics.unpack(measure_array(array[~gaps], divisor))._replace(fingerprint=fingerprint).pack()
