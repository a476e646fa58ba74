"""Measures the time that the tracer takes from the program."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from tracer.core.calls import Lane


class Meter:
    """Work that comes once a step is always clocked. That of each node is clocked only while the meter `is_on`.

    A clock is `began = perf_counter_ns() - meter.ns`, and later `meter.ns = perf_counter_ns() - began`, so that one
    inside another counts once.
    """

    def __init__(self) -> None:
        self.ns = 0
        self.sender_ns = 0
        """The CPU time of the sender's thread so far."""
        self.is_on = True
        self._methods: list[tuple[Any, str, Callable[..., Any]]] = []
        self._lane = Lane()
        self._taken_ns = 0

    def include(self, owner: Any, method: str, when: Callable[..., bool] | None = None) -> None:
        """Clocks a method of the per-node path, by standing in for it while the meter is on."""
        self._methods.append((owner, method, self.clocked(getattr(owner, method), when)))
        if self.is_on:
            setattr(*self._methods[-1])

    def clocked(self, function: Callable[..., Any], when: Callable[..., bool] | None = None) -> Callable[..., Any]:
        def with_clock(*args: Any, **kwargs: Any) -> Any:
            if when and not when(*args, **kwargs):
                return function(*args, **kwargs)
            lane = self._lane  # `take` adds what the function counts there itself
            began_ns = perf_counter_ns() - self.ns - lane.own_ns
            try:
                return function(*args, **kwargs)
            finally:
                self.ns = perf_counter_ns() - began_ns - lane.own_ns

        return with_clock

    def begin(self, lane: Lane, is_on: bool) -> None:
        """`lane` is that of the step's thread."""
        self._taken_ns += lane.own_ns - self._lane.own_ns
        self._lane = lane
        if is_on != self.is_on:
            self.is_on = is_on
            for owner, method, stand_in in self._methods:
                setattr(owner, method, stand_in) if is_on else delattr(owner, method)

    def leave_out(self, lane: Lane, elapsed_ns: int) -> None:
        """Takes time out of the nodes that are running on `lane`, without counting it as the tracer's."""
        lane.own_ns += elapsed_ns
        if lane is self._lane:
            self._taken_ns += elapsed_ns

    def take(self) -> int:
        """The time since the last call."""
        before_ns, self._taken_ns = self._taken_ns, self.ns + self._lane.own_ns
        return max(self._taken_ns - before_ns, 0)
