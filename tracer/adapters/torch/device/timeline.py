"""Node times on a device. Events divide its work into stretches that each belong to one call, and are read later."""

import weakref
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch

from tracer.adapters.torch import accelerator, internals
from tracer.adapters.torch.device import pools
from tracer.core.calls import Call
from tracer.protocol.tables import FORWARD

Spent = dict[Call, list[int]]
"""Each call's start and its own time, in nanoseconds."""

MAX_SHARED_GAP_NS = 200_000
"""Two marks share an event only if the host made them this close together."""
_NEXT_OWNERS, _OUR_OWN = -1, -2
"""In place of a phase: a stretch whose owner is not known yet, and the tracer's own kernels."""


class _Handover(NamedTuple):
    """The tensor that went into or came out of a call at a mark. If it is all the same at the next mark, no op came
    between the two: one node has handed its tensor straight to the next."""

    tensor: weakref.ref[torch.Tensor]
    version: int
    sequence: int


class Timeline:
    """One step's events. The inbox delivers it once they are complete."""

    def __init__(self, place: torch.device, write: Callable[[Spent, int], None]) -> None:
        """`write` takes the times of one phase."""
        self._place = place
        self._write = write
        self._start_ns = self._marked_ns = perf_counter_ns()
        self._marks: list[tuple[Any, Call | None, int]] = []
        self._last_events: dict[Any, Any] = {}
        """By stream."""
        self._handover: _Handover | None = None
        self._entered: Call | None = None
        self.mark(None)

    def mark(self, owner: Call | None, phase: int = FORWARD) -> None:
        """The stretch that ends here belongs to `owner`."""
        self._handover = None
        self._record(owner, phase)

    def enter(self, call: Call, inputs: object) -> None:
        self._mark_handover(call.parent, FORWARD, inputs)
        self._entered = call

    def exit(self, call: Call, result: object) -> None:
        if call is self._entered:  # a call that returns its input may still have done work
            self._handover = None
        self._mark_handover(call, FORWARD, result if call.parent else None)

    def pause(self, tensor: object = None) -> None:
        """The time until `resume` is no node's: the tracer queues its own work on `tensor`, or the host compiles."""
        if not self._is_handed_on(_handover_of(tensor)):
            self.mark(None, _NEXT_OWNERS)

    def resume(self) -> None:
        self._record(None, _OUR_OWN)

    def events(self) -> list[Any]:
        return list(self._last_events.values())

    def deliver(self) -> None:
        for phase, spent in enumerate(self._spent()):
            self._write(spent, phase)
        pools.return_events(self._place, {id(event): event for event, _, _ in self._marks}.values(), is_timed=True)

    def salvage(self) -> None:
        """A device that has failed does not tell the times of its events."""

    def _mark_handover(self, owner: Call | None, phase: int, passed: object) -> None:
        handover = _handover_of(passed)
        if self._is_handed_on(handover):
            self._marks.append((self._marks[-1][0], owner, phase))
        else:
            self._record(owner, phase)
        self._handover = handover

    def _is_handed_on(self, handover: _Handover | None) -> bool:
        last = self._handover
        if last is None or handover is None or perf_counter_ns() - self._marked_ns > MAX_SHARED_GAP_NS:
            return False
        return last.tensor() is handover.tensor() and last[1:] == handover[1:] and bool(self._marks)

    def _record(self, owner: Call | None, phase: int) -> None:
        stream = accelerator.current_stream(self._place)
        try:
            event = self._last_events[stream] = pools.record_event(self._place, stream, is_timed=True)
        except RuntimeError:
            if accelerator.has_failed(self._place):
                return  # the program will hear of it from its own next op, and the inbox at the step's end
            raise
        self._marks.append((event, owner, phase))
        self._marked_ns = perf_counter_ns()

    def _spent(self) -> tuple[Spent, Spent]:
        """By phase. The device's clock is set to the host's at the first event."""
        found: tuple[Spent, Spent] = {}, {}
        now_ns, carried_ns, before = self._start_ns, 0, None
        for event, owner, phase in self._marks:
            elapsed_ns = 0 if before in (None, event) else max(round(before.elapsed_time(event) * 1e6), 0)
            now_ns, before = now_ns + elapsed_ns, event
            if phase != _OUR_OWN:
                carried_ns += elapsed_ns
            if phase >= 0:
                if owner:
                    found[phase].setdefault(owner, [now_ns - carried_ns, 0])[1] += carried_ns
                carried_ns = 0
        return found


def _handover_of(passed: object) -> _Handover | None:
    """Of a tensor, or of the first in a tuple of arguments or results."""
    tensor = passed[0] if type(passed) is tuple and passed else passed
    if type(tensor) is not torch.Tensor or tensor.is_inference():  # an inference tensor has no version
        return None
    return _Handover(weakref.ref(tensor), internals.version_of(tensor), internals.next_sequence())
