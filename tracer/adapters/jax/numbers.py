"""The arrays that the program has logged, until the device has computed them."""

import contextlib
import threading
from collections import deque
from typing import Any

import jax
import numpy as np

from tracer.core.later import Later


class Numbers:
    """Reads each array only once it is ready, so that `tracer.log` does not make the host wait."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Any, Later[float | None]]] = deque()
        self._lock = threading.RLock()

    def expect(self, array: Any) -> Later[float | None]:
        number = Later[float | None]()
        with jax.ensure_compile_time_eval():  # a copy, as the program may donate the array to its next call
            self._waiting.append((array.addressable_data(0).copy(), number))
        return number

    def take_ready(self) -> None:
        with self._lock:
            while self._waiting and self._waiting[0][0].is_ready():
                self._take()

    def take_all(self) -> None:
        with self._lock:
            while self._waiting:
                self._take()

    def _take(self) -> None:
        array, number = self._waiting.popleft()
        with jax.transfer_guard("allow"), contextlib.suppress(jax.errors.JaxRuntimeError):  # its computation failed
            number.set(float(np.asarray(array).item()))
