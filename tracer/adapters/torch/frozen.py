"""Keeps the statistics of frozen parameters, so that each step gets their rows without reading them again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.core.calls import Reading
from tracer.core.later import Later

LEAST_ELEMENTS = 4096
"""A smaller parameter is read as quickly as it is checked."""
MOST_REUSES = 31


@dataclass
class _Known:
    state: tuple[object, ...]
    reading: Reading
    reuses_left: int
    reads: int


class FrozenReading:
    """The last reading of one parameter that takes no gradient.

    PyTorch counts in-place writes to a tensor, but not those through `.data`. So on the CPU a few elements are compared
    in each step, and the whole is read again now and then: often at first, and then in each 32nd step. A parameter that
    turns out to have changed without a count, such as a moving average, is read in every step from then on.
    """

    def __init__(self, stagger: int) -> None:
        """`stagger` differs between parameters, so that they are not all read again in the same step."""
        self._stagger = stagger
        self._known: _Known | None = None
        self._changes_unseen = False

    def read(self, tensor: Tensor, read_whole: Callable[[], Reading]) -> Reading:
        if self._changes_unseen or tensor.is_inference() or tensors.storage_of(tensor) is None:
            return read_whole()
        state = (*internals.write_count_of(tensor), tensor.data_ptr(), tensor.shape, tensors.glance_at(tensor))
        known = self._known if self._known and self._known.state == state else None
        if known and known.reuses_left:
            known.reuses_left -= 1
            return known.reading
        reading, reads = read_whole(), known.reads + 1 if known else 0
        if known:
            _when_known(known.reading[1], lambda old: _when_known(reading[1], partial(self._compare, old)))
        reuses = [0, 1, 3, 7, self._stagger % MOST_REUSES][reads] if reads < 5 else MOST_REUSES
        self._known = _Known(state, reading, reuses, reads)
        return reading

    def _compare(self, old: bytes | None, new: bytes | None) -> None:
        self._changes_unseen |= old != new


def _when_known(statistics: bytes | Later[bytes] | None, take: Callable[[bytes | None], object]) -> None:
    if isinstance(statistics, Later):
        statistics.then(take)
    else:
        take(statistics)
