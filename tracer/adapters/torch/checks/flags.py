"""Checked mode on a device. Each op's output gets a flag, and all are read at once where a value could do harm."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracer.adapters.torch import accelerator, direct, internals, tensors
from tracer.adapters.torch.checks import evidence
from tracer.adapters.torch.checks.evidence import tensors_of
from tracer.adapters.torch.checks.origins import Origins, fills, traits_of
from tracer.adapters.torch.device.measuring import Measurer
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks import describing, origins
from tracer.checks.alarms import Alarm, Place
from tracer.checks.origins import FOREIGN, ON_PURPOSE, Status, Tag
from tracer.core.features import Features
from tracer.core.twin import FINITE

MAX_WAITING = 100_000
_NO_EVIDENCE = "evidence", "not kept on a GPU; on_alarm='debug' reads each op at once, and keeps it"


class Memory:
    """What was in a storage, as far as the flags have been read. It outlives the storage, to hand its tag on."""

    __slots__ = ("storage", "tag", "worst")

    def __init__(self, storage: Any, tag: Tag) -> None:
        self.storage = weakref.ref(storage)
        self.worst = FINITE
        self.tag = tag


class Flags:
    """Queues a look at each op's outputs, and works out their origins in order once the flags have been read."""

    def __init__(self, tags: Origins, measurer: Measurer, features: Features, on_bad: Callable[[], None]) -> None:
        self._measurer = measurer
        self._origins = tags
        self._features = features
        self._on_bad = on_bad
        self._memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()
        self._waiting: list[tuple[list[int], Callable[[list[int]], None]]] = []
        self._is_reading = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def defers(self, tensor: Tensor) -> bool:
        return (
            (not tensor.is_cpu or "cpu" in accelerator.TYPES)
            and tensors.on_device(tensor) is not None
            and not self._is_reading
            and self._features.settings.on_alarm != "debug"
        )

    def later(self, found: Sequence[Tensor], take: Callable[[list[int]], None]) -> None:
        """Calls `take` with the worst in each tensor as it is now: at once, or in its turn when the flags are read."""
        if not self._waiting:
            worsts = list(map(direct.classify, found))
            unread = [tensor for tensor, worst in zip(found, worsts, strict=True) if worst < 0]
            if not any(map(self.defers, unread)):
                take([tensors.worst_in(t) if worst < 0 else worst for t, worst in zip(found, worsts, strict=True)])
                return
        worsts = [FINITE] * len(found)
        on_device: list[tuple[Tensor, Callable[[int], object]]] = []
        for at, tensor in enumerate(found):
            local = tensors.on_device(tensor)
            if local is not None and local.is_floating_point():
                on_device.append((local, partial(worsts.__setitem__, at)))
            else:
                worsts[at] = tensors.worst_in(tensor)
        self._measurer.worst_of_each(on_device)
        self._waiting.append((worsts, take))
        if len(self._waiting) >= MAX_WAITING:
            self.read()

    def worst_of(self, found: Sequence[Tensor]) -> list[int]:
        """The one place where the host waits."""
        answer: list[int] = []
        self.later(found, answer.extend)
        self.read()
        return answer

    def read(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            self._measurer.wait()
        if any(any(worsts) for worsts, _ in waiting):
            self._on_bad()
        was_reading, self._is_reading = self._is_reading, True
        try:
            for worsts, take in waiting:
                take(worsts)
        finally:
            self._is_reading = was_reading

    def memory_of(self, tensor: Tensor, is_written: bool = False) -> Memory:
        """Memory that no op has written is looked at once."""
        storage = tensors.storage_of(tensor)
        if storage is None:
            storage = tensor
        elif memory := self._memories.get(storage):
            return memory
        memory = Memory(storage, self._origins.tag_of(tensor))
        if storage is not tensor and self.defers(tensor):
            self._memories[storage] = memory
        if not is_written:
            self.later([tensor], lambda worsts: setattr(memory, "worst", worsts[0]))
        return memory

    def write(self, memory: Memory, worst: int, tag: Tag, is_whole: bool) -> None:
        """A write to a part of a buffer does not clear the fault in the rest."""
        if is_whole or (worst and (tag.origin or not memory.worst)):
            memory.tag = tag
            if isinstance(storage := memory.storage(), torch.UntypedStorage):
                self._origins.retag(storage, tag if worst else None)
        memory.worst = worst if is_whole else max(worst, memory.worst)

    def before_write(self, operator: Operator, written: list[Tensor]) -> None:
        for tensor in written if not operator.overwrites else ():
            if tensor.is_floating_point():
                self.memory_of(tensor)

    def after_op(self, op_call: OpCall, operator: Operator, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        kept = [value for name, value in kwargs.items() if name != "out"]
        entries = []
        arguments_of = evidence.arguments_by_output(operator, args)
        for at, output in enumerate(outputs):
            own_args = arguments_of(output, at)
            sources = tensors_of((own_args[1:] if operator.overwrites else own_args, kept))
            inputs = [self.memory_of(tensor) for tensor in sources if tensor.is_floating_point()]
            forms = [(tensor.dtype, tensor.shape) for tensor in (output, *sources[:6]) if not tensor.is_nested]
            traits = traits_of(op_call, operator, own_args, kwargs, output)
            entries.append((self.memory_of(output, True), fills(output), inputs, forms, traits))

        def take(worsts: list[int]) -> None:
            tags = []
            for worst, (_, _, inputs, forms, traits) in zip(worsts, entries, strict=True):

                def accuse(phase: str | None, worst: int = worst, forms: Any = forms) -> Tag:
                    if self._origins.ruined_loss and op_call.phase != "forward":
                        return self._origins.ruined_loss
                    return origins.fault(self._alarm(op_call.place(phase), worst, forms))

                bad = [(memory.worst, memory.tag) for memory in inputs if memory.worst]
                tags.append(origins.judge(worst, bad, traits, accuse) if worst else FOREIGN)
            for worst, tag, (memory, is_whole, *_) in zip(worsts, tags, entries, strict=True):
                if worst or memory.worst:
                    self.write(memory, worst, tag, is_whole)

        self.later(outputs, take)

    def enter_model(self, tensor: Tensor, place: Place) -> None:
        memory, forms = self.memory_of(tensor), [(tensor.dtype, tensor.shape)]

        def take(worsts: list[int]) -> None:
            worst, is_mask = worsts
            if worst and memory.tag.status is Status.FOREIGN:
                tag = ON_PURPOSE if is_mask else origins.fault(self._alarm(place, worst, forms))
                self.write(memory, worst, tag, True)

        with internals.unseen():
            local = tensors.on_device(tensor)
            assert local is not None
            is_mask = ((local == 0) | (local == -math.inf)).all()
            self.later([tensor, torch.where(is_mask, math.inf, 0.0)], take)

    def _alarm(self, place: Place, worst: int, forms: list[tuple[torch.dtype, torch.Size]]) -> Alarm:
        labels = ["values", *(f"input {index}" for index in range(len(forms) - 1))]
        words = [describing.form(str(dtype).removeprefix("torch."), shape) for dtype, shape in forms]
        alarm = self._origins.alarms.non_finite(worst, place)
        alarm.details += [*zip(labels, words, strict=False), _NO_EVIDENCE]
        return alarm
