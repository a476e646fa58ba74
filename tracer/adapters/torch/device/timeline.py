"""Node times on a device. Events divide its work into stretches that each belong to one call, and are read later."""

import contextlib
from collections.abc import Iterator
from time import perf_counter_ns
from typing import Any

import torch

from tracer.adapters.torch import device
from tracer.core.calls import Call
from tracer.protocol.tables import FORWARD

Spent = dict[Call, list[int]]
"""Each call's start and its own time, in nanoseconds."""

_NEXT_OWNERS, _OUR_OWN = -1, -2
"""In place of a phase: a stretch whose owner is not known yet, and the tracer's own kernels."""


class Timeline:
    def __init__(self, place: torch.device) -> None:
        self.place = place
        self._start_ns = perf_counter_ns()
        self._marks: list[tuple[Any, Call | None, int]] = []
        self.mark(None)

    def mark(self, owner: Call | None, phase: int = FORWARD) -> None:
        """The stretch that ends here belongs to `owner`."""
        self._marks.append((device.new_event(self.place, is_timed=True), owner, phase))

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        self.mark(None, _NEXT_OWNERS)
        yield
        self.mark(None, _OUR_OWN)

    def query(self) -> bool:
        """It stands for all its events, which may be on several streams."""
        return all(event.query() for event, _, _ in reversed(self._marks))

    def synchronize(self) -> None:
        for event, _, _ in self._marks:
            event.synchronize()

    def spent(self) -> tuple[Spent, Spent]:
        """By phase. The device's clock is set to the host's at the first event."""
        found: tuple[Spent, Spent] = {}, {}
        now_ns, carried_ns, before = self._start_ns, 0, self._marks[0][0]
        for event, owner, phase in self._marks[1:]:
            elapsed_ns, before = max(round(before.elapsed_time(event) * 1e6), 0), event
            now_ns += elapsed_ns
            if phase != _OUR_OWN:
                carried_ns += elapsed_ns
            if phase >= 0:
                if owner:
                    found[phase].setdefault(owner, [now_ns - carried_ns, 0])[1] += carried_ns
                carried_ns = 0
        return found
