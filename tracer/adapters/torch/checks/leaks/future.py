"""Tests whether a prediction depends on the position of the input that holds its own target."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracer.adapters.torch import tensors
from tracer.adapters.torch.checks.leaks.batch import Leak, NothingToTest, check_repeatable
from tracer.adapters.torch.checks.leaks.probe import Change, Probe, changed_along
from tracer.adapters.torch.checks.leaks.tape import Comparison, Source, Tape

MAX_SHIFT = 64
_LEAST_TURNS = 8
"""The targets must change their value so often, or they could match the inputs by chance."""
_MOST_ELEMENTS = 1 << 24


class Shift(NamedTuple):
    """The target of position `t` is the source at `t + distance`."""

    source: Source
    batch_axis: int
    time_axis: int
    distance: int
    comparison: Comparison
    order: NDArray[np.int64]
    """The flat index of each target, arranged by sample, position and feature."""
    has_target: NDArray[np.bool_]
    """By sample and position. The loss ignores a label below 0, and a position whose weight is 0."""


def find_shift(tape: Tape) -> Shift | None:
    """Of the last source that matches, since an encoder may see everything and comes before its decoder. And of the
    first prediction, since a network that refines it afterwards may see everything too."""
    for comparison in tape.comparisons:
        targets = _array_of(comparison.targets)
        for source in reversed(tape.sources) if targets is not None else ():
            data = _array_of(source.data) if source.data.dim() > 1 else None
            shift = None if data is None else next(_shifts(source, data, comparison, targets), None)
            if shift:
                return shift
    return None


def find_future_leak(probe: Probe, shift: Shift) -> Leak | None:
    shape = shift.source.value.shape
    sample, length = int(shift.has_target.sum(1).argmax()), shape[shift.time_axis]
    starts = np.flatnonzero(shift.has_target[sample, : length - shift.distance]) + shift.distance
    # Late, to be past a prompt that is read both ways. Odd, to lie inside a window of pooling.
    start = int(next((at for at in starts[len(starts) * 5 // 8 :] if at % 2), starts[-1]))
    index: list[int | slice] = [slice(None)] * len(shape)
    index[shift.batch_axis], index[shift.time_axis] = sample, slice(start, None)
    change = Change(shift.source.value, tuple(index), sample, shape[shift.batch_axis])
    wanted = [shift.comparison.prediction]
    changes = _changes_by_position(probe.run(change, wanted)[0], shift, sample)
    if changes is None or not changes.any():
        raise NothingToTest
    earlier = (changes * shift.has_target[sample])[: start - shift.distance + 1]
    if not earlier.any():
        return None
    check_repeatable(probe, change, wanted)
    probe.run(change, wanted, partial(_stays_late, length=length, start=start))
    spread, position = probe.spreads.get(wanted[0]), int(np.flatnonzero(earlier)[-1])
    evidence = (
        f"changing the input from position {start} on changed the prediction at position {position} by "
        f"{earlier[position]:.3g}; the targets are the inputs shifted by {shift.distance}"
    )
    return Leak(probe.tape.ops[spread.origin if spread else wanted[0].made_by], evidence)


def _array_of(tensor: Tensor) -> NDArray[Any] | None:
    return tensors.array_of(tensor) if tensor.numel() <= _MOST_ELEMENTS else None


def _shifts(source: Source, data: NDArray[Any], comparison: Comparison, targets: Any) -> Iterator[Shift]:
    are_labels = not comparison.targets.is_floating_point()
    weights = None if comparison.weights is None else _array_of(comparison.weights)
    weights = np.ones(targets.shape, bool) if weights is None else weights
    if are_labels and data.ndim == 3:
        data = data.argmax(-1)  # one-hot vectors
    for batch_axis, time_axis in dict.fromkeys([(0, 1), (1, 0), (0, data.ndim - 1)]):
        are_sliding_windows = np.array_equal(data[1:, :-1], data[:-1, 1:]) and len(data) > 1
        if batch_axis == 1 and (are_sliding_windows or not (are_labels or data.ndim == targets.ndim == 3)):
            continue  # samples that follow each other in a series look like one that has time first
        inputs = _arranged(data, batch_axis, time_axis)
        for order in _orders(targets.shape, inputs.shape[0], inputs.shape[1], is_time_first=batch_axis == 1):
            arranged = targets.reshape(-1)[order]
            has_target = arranged[..., 0] >= 0 if are_labels else np.ones(order.shape[:2], bool)
            has_target &= weights.reshape(-1)[order][..., 0] != 0
            lacking = inputs.shape[1] - order.shape[1]
            distances = [lacking] if lacking else range(1, min(inputs.shape[1] // 2, MAX_SHIFT) + 1)
            matches = partial(_matches, inputs, arranged, has_target)
            distance = None if matches(0) else next(filter(matches, distances), None)
            if distance:
                yield Shift(source, batch_axis, time_axis, distance, comparison, order, has_target)


def _arranged(array: NDArray[Any], batch_axis: int, time_axis: int) -> NDArray[Any]:
    moved = np.moveaxis(array, (batch_axis, time_axis), (0, 1))
    return moved.reshape(*moved.shape[:2], -1)


def _orders(shape: tuple[int, ...], samples: int, length: int, is_time_first: bool) -> Iterator[NDArray[np.int64]]:
    """The ways in which targets of this shape can lie along the samples and positions of a source."""
    indices = np.arange(np.prod(shape)).reshape(shape)
    layouts = [(indices, axes) for axes in dict.fromkeys([(0, 1), (1, 0), (0, len(shape) - 1)]) if len(shape) > 1]
    if shape[0] % samples == 0 and shape[0] > samples:  # the two axes are merged
        by_batch, by_time = (
            indices.reshape(samples, shape[0] // samples, -1),
            indices.reshape(shape[0] // samples, samples, -1),
        )
        layouts += [(by_batch, (0, 1)), (by_time, (1, 0))][:: -1 if is_time_first else 1]
    for array, (batch_axis, time_axis) in layouts:
        if array.shape[batch_axis] == samples and length // 2 <= array.shape[time_axis] <= length:
            yield _arranged(array, batch_axis, time_axis)


def _matches(inputs: NDArray[Any], targets: NDArray[Any], has_target: NDArray[np.bool_], distance: int) -> bool:
    """With other features than the inputs have, the targets' first must be one of those."""
    count = min(targets.shape[1], inputs.shape[1] - distance)
    later, targets, has_target = inputs[:, distance : distance + count], targets[:, :count], has_target[:, :count]
    are_alike = later.shape[2] == targets.shape[2]
    targets = targets if are_alike else targets[..., :1]
    for samples in (slice(1), slice(None)):  # the first sample alone rules out nearly all
        is_equal = ((later[samples] == targets[samples]) | ~has_target[samples, :, None]).all((0, 1))
        if not (is_equal.all() if are_alike else is_equal.any()):
            return False
    real = targets[has_target]
    return bool((real[1:] != real[:-1]).any(-1).sum() >= _LEAST_TURNS)


def _changes_by_position(difference: Tensor, shift: Shift, sample: int) -> NDArray[Any] | None:
    """None if the prediction is broadcast against the targets."""
    axis = shift.comparison.class_axis
    by_target = difference if axis is None else difference.amax(axis)
    if by_target.numel() != shift.order.size:
        return None
    changes: NDArray[Any] = by_target.to("cpu", torch.float64).reshape(-1).numpy()[shift.order[sample]].max(-1)
    return changes


def _stays_late(mask: Tensor, length: int, start: int) -> bool:
    """True if some axis runs along time, and nothing before `start` has changed on it."""
    return any(size == length and changed_along(mask, axis)[0] >= start for axis, size in enumerate(mask.shape))
