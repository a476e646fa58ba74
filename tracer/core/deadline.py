"""How long a flush may wait for a device."""

import contextlib
import time
from collections.abc import Iterator

DEVICE_PATIENCE_S = 30
"""How long we wait for a device that hangs, where the program has given no timeout."""


class Deadline:
    """Set while the run is flushed or closed. Code that waits for a device asks it when to give up."""

    def __init__(self) -> None:
        self._at_s: float | None = None

    @contextlib.contextmanager
    def within(self, timeout_s: float | None) -> Iterator[None]:
        self._at_s = time.monotonic() + (DEVICE_PATIENCE_S if timeout_s is None else timeout_s)
        try:
            yield
        finally:
            self._at_s = None

    def left_s(self) -> float | None:
        """None while there is no deadline."""
        return None if self._at_s is None else max(self._at_s - time.monotonic(), 0)
