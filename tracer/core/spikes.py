"""Tells, as each number of a series comes, whether it is far above those before it."""

import math
import statistics
from collections import deque

_WINDOW = 100
_LEAST_HISTORY = 10
_TIMES_EARLIER_JUMPS = 3
_SHARE_OF_FIRST = 0.05


class SpikeDetector:
    """For one series, such as the loss. docs/reference/metrics.md gives the rule."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=10)
        self._jumps: deque[float] = deque(maxlen=_WINDOW)
        self._first: float | None = None
        self._is_in_spike = False

    def add(self, value: float) -> float | None:
        """Returns the usual value if this one begins a spike."""
        if not self._recent:
            if math.isfinite(value):
                self._first = value
                self._recent.append(value)
            return None
        usual = statistics.median(self._recent)
        least_jump = max(
            _TIMES_EARLIER_JUMPS * max(self._jumps, default=0), abs(usual) / 2, _SHARE_OF_FIRST * abs(self._first or 0)
        )
        is_high = len(self._jumps) >= _LEAST_HISTORY and value - usual > least_jump
        was_in_spike, self._is_in_spike = self._is_in_spike, is_high or not math.isfinite(value)
        if math.isfinite(value):
            self._recent.append(value)
            if not is_high:  # or one spike would hide the next
                self._jumps.append(abs(value - usual))
        return usual if self._is_in_spike and not was_in_spike else None
