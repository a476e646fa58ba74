"""Finds the call or the op behind a node of the autograd graph, by the node's sequence number."""

from bisect import bisect_right
from typing import Generic, TypeVar

_Maker = TypeVar("_Maker")
_KEPT_STEPS = 8
"""A graph may be older than the step of its backward pass (a GAN's generator). Older ones get no backward times."""
_MOST_NODES_IN_A_STEP = 100_000


class Makers(Generic[_Maker]):
    """Which call or op was running when one thread made each autograd node. A thread numbers its nodes in a row."""

    def __init__(self) -> None:
        self.starts: list[int] = [-1]
        self._makers: list[_Maker | None] = [None]
        self._steps: list[tuple[object, int]] = []

    def mark(self, sequence: int, maker: _Maker | None) -> None:
        """The nodes from number `sequence` on are made by `maker`."""
        if self.starts[-1] >= sequence:
            self._makers[-1] = maker
        else:
            self.starts.append(sequence)
            self._makers.append(maker)

    def mark_all(self, sequences: list[int], makers: list[_Maker]) -> None:
        self.starts += sequences
        self._makers += makers

    def maker_of(self, sequence: int) -> _Maker | None:
        return self._makers[bisect_right(self.starts, sequence) - 1]

    def begin(self, step: object) -> None:
        """Forgets old steps. A step that goes on and on counts as several."""
        if self._steps and self._steps[-1][0] is step and self.starts[-1] - self._steps[-1][1] < _MOST_NODES_IN_A_STEP:
            return
        self._steps.append((step, self.starts[-1]))
        if len(self._steps) > _KEPT_STEPS:
            del self._steps[0]
            kept = max(bisect_right(self.starts, self._steps[0][1]) - 1, 1)
            del self.starts[1:kept], self._makers[1:kept]
