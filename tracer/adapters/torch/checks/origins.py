"""Tags the memory that holds a NaN or an Inf with its origin, and hands the tags on from op to op."""

import math
import traceback
import weakref
from typing import Any

import torch

from tracer.adapters.torch import tensors
from tracer.adapters.torch.checks import evidence
from tracer.adapters.torch.checks.evidence import Saved, tensors_of
from tracer.adapters.torch.checks.mixture import Mixture
from tracer.adapters.torch.model_state import ModelState
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks import describing, origins
from tracer.checks.alarms import Alarm, Alarms, Place
from tracer.checks.origins import FOREIGN, ON_PURPOSE, OpTraits, Status, Tag
from tracer.core import twin

Bad = list[tuple[int, torch.Tensor, int]]
"""The outputs that are not finite: each one's index, itself, and the worst that it holds."""


class Origins:
    """Knows the origin of the bad values in each piece of memory, for as long as that memory lives."""

    def __init__(self, alarms: Alarms, state: ModelState) -> None:
        self.alarms = alarms
        self._state = state
        self._mixtures: weakref.WeakKeyDictionary[Any, Mixture] = weakref.WeakKeyDictionary()
        self.tags: weakref.WeakKeyDictionary[Any, Tag] = weakref.WeakKeyDictionary()
        self.is_dirty = False
        """Whether any memory has been blamed on an op since parameters and buffers were last looked at."""
        self.ruined_loss: Tag | None = None
        """Once the loss is lost, so is the rest of the step: its derivatives are no causes of their own."""

    def set_ruined_loss(self, tag: Tag | None) -> None:
        self.ruined_loss = tag

    def take_is_dirty(self) -> bool:
        was_dirty, self.is_dirty = self.is_dirty, False
        return was_dirty

    def tag_of(self, tensor: torch.Tensor) -> Tag:
        storage = tensors.storage_of(tensor)
        if storage is None:
            return FOREIGN
        mixture = self._mixtures.get(storage)
        return (mixture and mixture.fault_in(tensor)) or self.tags.get(storage, FOREIGN)

    def set_tag(self, tensor: torch.Tensor, tag: Tag) -> None:
        storage = tensors.storage_of(tensor)
        # A write to a part of a buffer does not clear the fault in the rest.
        if storage is not None and (tag.origin or fills(tensor) or storage not in self.tags):
            self.retag(storage, tag)

    def clear_tag(self, tensor: torch.Tensor) -> None:
        if (storage := tensors.storage_of(tensor)) is not None and fills(tensor):
            self.retag(storage, None)

    def retag(self, storage: Any, tag: Tag | None) -> None:
        self._mixtures.pop(storage, None)
        if tag is None:
            self.tags.pop(storage, None)
        else:
            self.tags[storage] = tag
            self.is_dirty |= tag.origin is not None

    def trace(self, op_call: OpCall, operator: Operator, args: Any, kwargs: Any, bad: Bad, saved: Saved | None) -> None:
        written = {id(tensor) for tensor in written_by(operator, args, kwargs)}
        accused: dict[str | None, Tag] = {}
        tags = []
        arguments_of = evidence.arguments_by_output(operator, args)
        for at, output, worst in bad:
            own_args = arguments_of(output, at)

            def accuse(phase: str | None, output: Any = output, worst: int = worst, own_args: Any = own_args) -> Tag:
                if self.ruined_loss and op_call.phase != "forward":
                    return self.ruined_loss
                if phase not in accused:
                    foreign = [t for t in tensors_of(own_args) if tensors.worst_in(t) and self.tag_of(t) is FOREIGN]
                    alarm = self.alarm(op_call.place(phase), foreign[0] if foreign and phase else output, worst)
                    if not self.alarms.is_known(alarm.kind, alarm.place):
                        names = (self._state.describe(tensor) for tensor in foreign if id(tensor) not in written)
                        alarm.details += [("from", f"{name}, which was not finite already") for name in names if name]
                        before = dict.fromkeys(written) | (saved or {})
                        evidence.attach(alarm, operator, own_args, kwargs, before)
                    accused[phase] = origins.fault(alarm)
                return accused[phase]

            inputs = self._bad_inputs(operator, own_args, kwargs, written, saved)
            tags.append(origins.judge(worst, inputs, traits_of(op_call, operator, own_args, kwargs, output), accuse))
        for (_, output, _), tag in zip(bad, tags, strict=True):
            self.set_tag(output, tag)
        if operator.name in Mixture.OPS and not written and (storage := tensors.storage_of(bad[0][1])) is not None:
            parts = [tensor for tensor in tensors_of(args) if tensor.is_floating_point()]
            known = [self.tag_of(part) if tensors.worst_in(part) else FOREIGN for part in parts]
            if len({tag.birth for tag in known if tag.status is Status.FAULT}) > 1:
                self._mixtures[storage] = Mixture(operator, args, kwargs, bad[0][1], parts, known)

    def behind(self, error: BaseException) -> Alarm | None:
        """The earliest fault among the tensors of the frames that `error` went through."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        found = (value for frame in frames for value in list(frame.f_locals.values()))
        held = [part for value in found for part in (value if type(value) in (tuple, list) else [value])]
        tags = (self.tag_of(t) for t in held if type(t) in tensors.PLAIN and tensors.worst_in(t) == twin.NAN)
        first = min((tag for tag in tags if tag.status is Status.FAULT), key=lambda tag: tag.birth, default=None)
        return first.origin if first else None

    def alarm(self, place: Place, tensor: torch.Tensor, worst: int, verb: str = "born") -> Alarm:
        return self.alarms.non_finite(worst, place, lambda: tensors.array_of(tensor), verb)

    def enter_model(self, inputs: list[torch.Tensor], place: Place) -> None:
        for tensor in inputs:
            if (worst := tensors.worst_in(tensor)) and self.tag_of(tensor).status is Status.FOREIGN:
                array = tensors.array_of(tensor)
                is_mask = array is not None and describing.is_mask(array)
                self.set_tag(tensor, ON_PURPOSE if is_mask else origins.fault(self.alarm(place, tensor, worst)))

    def _bad_inputs(
        self, operator: Operator, args: Any, kwargs: Any, written: set[int], saved: Saved | None
    ) -> list[tuple[int, Tag]]:
        found = []
        kept = [value for name, value in kwargs.items() if name != "out"]
        for tensor in tensors_of((args[1:] if operator.overwrites else args, kept)):
            tag = self.tag_of(tensor)
            if id(tensor) not in written:
                worst = tensors.worst_in(tensor)
            elif saved and saved.get(id(tensor)) is not None:
                worst = twin.classify(saved[id(tensor)])
            else:  # its earlier values are gone, and only a tag can tell
                worst = tensors.worst_in(tensor) if tensors.storage_of(tensor) in self.tags else twin.FINITE
            if worst:
                found.append((worst, tag))
        return found


def written_by(operator: Operator, args: Any, kwargs: Any) -> list[torch.Tensor]:
    return tensors_of([args[at] if at < len(args) else kwargs.get(name) for at, name in operator.written])


def traits_of(op_call: OpCall, operator: Operator, args: Any, kwargs: Any, output: torch.Tensor) -> OpTraits:
    numbers = [value for value in (*args, *kwargs.values()) if isinstance(value, float)]
    sources = tensors_of(args) if operator.name in ("to", "copy", "type_as", "mul", "div") else []
    narrows = operator.name in ("to", "copy", "type_as") and any(source.dtype != output.dtype for source in sources)
    scales = operator.name in ("mul", "div") and sum(source.dim() > 0 for source in sources) == 1
    # torch.tensor(-inf), and the right side of x[i] = nan, arrive as a fresh tensor of one element.
    is_literal = operator.name == "tensor" and output.numel() == 1
    return OpTraits(
        moves=operator.moves,
        narrows=narrows,
        keeps_masks=operator.keeps_masks or scales,
        has_literal=is_literal or (operator.name != "norm" and not all(map(math.isfinite, numbers))),
        in_model=is_literal
        or op_call.phase != "forward"
        or bool(op_call.parent and op_call.parent.model and op_call.parent.model.has_parameters),
        builds_graph=op_call.builds_graph,
        in_backward=op_call.phase == "backward",
    )


def fills(tensor: torch.Tensor) -> bool:
    """Whether it covers all of its memory."""
    storage = tensors.storage_of(tensor)
    return storage is None or bool(tensor.numel() * tensor.element_size() >= storage.nbytes())
