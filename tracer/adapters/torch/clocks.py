"""Starts and stops the clock of a call: the host's, or that of the model's device."""

from collections.abc import Iterable
from functools import partial

import torch

from tracer.adapters.torch import accelerator
from tracer.adapters.torch.backward_timing import tape_of, write_rows
from tracer.adapters.torch.device.inbox import Inbox
from tracer.adapters.torch.device.timeline import Timeline
from tracer.adapters.torch.internals import next_sequence
from tracer.core.calls import Call, Lane
from tracer.core.recorder import Recorder
from tracer.core.steps import Step


class Clocks:
    def __init__(self, recorder: Recorder, inbox: Inbox) -> None:
        self._recorder = recorder
        self._inbox = inbox

    def before_outermost(self, lane: Lane, step: Step, tensors: Iterable[object]) -> None:
        """The first of the step's calls that has a tensor on a device makes that device's clock the step's."""
        tape_of(lane).begin(step)
        first = next((tensor for tensor in tensors if isinstance(tensor, torch.Tensor)), None)
        is_on_device = first is not None and first.device.type in accelerator.TYPES and not self._inbox.is_given_up
        if self._recorder.timeline is None and first is not None and is_on_device:
            self._recorder.timeline = Timeline(first.device, partial(write_rows, self._recorder, step))

    def start(self, lane: Lane, call: Call, hook_began_ns: int) -> None:
        call.sequence = next_sequence()
        tape_of(lane).mark(call.sequence, call)
        self._recorder.start_clock(lane, call, hook_began_ns)

    def stop(self, lane: Lane, call: Call) -> None:
        call.end_sequence = next_sequence()
        lane.tape.mark(call.end_sequence, call.parent)

    def end_step(self) -> None:
        timeline, self._recorder.timeline = self._recorder.timeline, None
        if timeline:
            self._inbox.send(timeline)
