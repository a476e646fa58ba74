"""Tells, as each number of a series comes, whether it is far above those before it."""

import math
import statistics
from collections import deque

_RISES_WINDOW = 100
_FALLS_WINDOW = 20
"""Short, so that the steep fall at the start of training does not hide a spike that comes soon after."""
_LEAST_HISTORY = 10
_TIMES_EARLIER_JUMPS = 3
_SHARE_OF_FIRST = 0.05


class SpikeDetector:
    """For one series, such as the loss. docs/reference/metrics.md gives the rule."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=10)
        self._rises: deque[float] = deque(maxlen=_RISES_WINDOW)
        self._falls: deque[float] = deque(maxlen=_FALLS_WINDOW)
        self._first: float | None = None
        self._is_in_spike = False

    def add(self, value: float) -> float | None:
        """Returns the usual value if this one begins a spike."""
        if not self._recent:
            if math.isfinite(value) and value != 0:  # a loss may have a weight of 0 at first
                self._first = value
                self._recent.append(value)
            return None
        usual = statistics.median(self._recent)
        earlier_jump = max(max(self._rises, default=0), max(self._falls, default=0))
        least_jump = max(_TIMES_EARLIER_JUMPS * earlier_jump, abs(usual) / 2, _SHARE_OF_FIRST * abs(self._first or 0))
        is_high = len(self._rises) >= _LEAST_HISTORY and value - usual > least_jump
        was_in_spike, self._is_in_spike = self._is_in_spike, is_high or not math.isfinite(value)
        if math.isfinite(value):
            self._recent.append(value)
            if not is_high:  # or one spike would hide the next
                self._rises.append(max(value - usual, 0))
                self._falls.append(max(usual - value, 0))
        return usual if self._is_in_spike and not was_in_spike else None
