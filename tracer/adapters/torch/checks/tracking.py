"""Looks at each op's outputs for NaN and Inf, and keeps track of where those came from."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tracer.adapters.torch import direct, internals, tensors
from tracer.adapters.torch.checks.evidence import Saved, tensors_of
from tracer.adapters.torch.checks.flags import Flags
from tracer.adapters.torch.checks.origins import Origins, written_by
from tracer.adapters.torch.device.measuring import Measurer
from tracer.adapters.torch.model_state import ModelState
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.tensors import worst_in
from tracer.checks import Checks
from tracer.checks.alarms import MAX_EVIDENCE_BYTES, Place
from tracer.checks.origins import FOREIGN, ON_PURPOSE
from tracer.core.features import Features
from tracer.core.gaps import Mark

_ALWAYS_SAVED_ELEMENTS = 1 << 12


class Tracker:
    """The dispatch mode calls it around each op. It raises no alarm: a rule asks it when a bad value does harm.

    A CPU tensor is looked at on the spot, by `Origins`. A tensor on a device gets a flag that `Flags` reads later.
    """

    def __init__(self, features: Features, common: Checks, state: ModelState, measurer: Measurer) -> None:
        self._common = common
        self._batch: list[torch.Tensor] = []
        """Copies of the inputs that are on a device. They come to the host only for an alarm."""
        self.origins = Origins(common.alarms, state)
        self.flags = Flags(self.origins, measurer, features, self._fetch_batch)

    def begin_step(self) -> None:
        self._batch = []
        self.origins.set_ruined_loss(None)

    def before_write(self, operator: Operator, args: Any, kwargs: Any) -> Saved:
        """Copies what an in-place op is about to overwrite, where that is cheap or the op is risky."""
        saved, room_bytes = {}, MAX_EVIDENCE_BYTES
        written = written_by(operator, args, kwargs)
        if any(map(self.flags.defers, written)):
            self.flags.before_write(operator, written)
            return {}
        for tensor in written:
            size_bytes = tensor.numel() * tensor.element_size()
            is_worth_it = operator.may_ruin_input or tensor.numel() <= _ALWAYS_SAVED_ELEMENTS
            if is_worth_it and size_bytes <= room_bytes and (array := tensors.array_of(tensor)) is not None:
                saved[id(tensor)] = array.copy()
                room_bytes -= size_bytes
        return saved

    def is_clean(self, operator: Operator, result: Any) -> bool:
        """A quick yes for nearly every op."""
        if operator.written or type(result) is not torch.Tensor:
            return False
        if operator.is_harmless and result.is_cpu and not self.origins.tags and not self.flags.is_waiting:
            return True
        return not direct.classify(result)

    def after_op(
        self,
        op_call: Callable[[], OpCall],
        operator: Operator,
        args: Any,
        kwargs: Any,
        result: Any,
        saved: Saved | None,
    ) -> None:
        written = written_by(operator, args, kwargs) if operator.written else []
        if operator.has_working_outputs:
            result, *working = result
            for tensor in filter(self.flags.defers, tensors_of(working)):
                self.flags.memory_of(tensor, is_written=True)  # so that it counts as finite when it is an input
        outputs = tensors_of(result) + [tensor for tensor in written if tensor is not result]
        if any(map(self.flags.defers, outputs)):
            if floats := [tensor for tensor in outputs if tensor.is_floating_point()]:
                self.flags.after_op(op_call(), operator, args, kwargs, floats)
        elif operator.is_harmless and not self.origins.tags:
            return
        elif bad := [(at, tensor, worst) for at, tensor in enumerate(outputs) if (worst := worst_in(tensor))]:
            self.origins.trace(op_call(), operator, args, kwargs, bad, saved)
        elif self.origins.tags:
            for tensor in written:
                self.origins.clear_tag(tensor)

    def copy_tag(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        if self.origins.tags and (tag := self.origins.tag_of(original)) is not FOREIGN:
            self.origins.set_tag(copy, tag)

    def before_model(self, inputs: list[torch.Tensor], place: Place) -> None:
        """Keeps the batch as evidence, and blames it for the bad values that it brings."""
        at_hand = [tensor for tensor in inputs if not self.flags.defers(tensor)]
        self._common.keep_batch(at_hand)
        self.origins.enter_model(at_hand, place)
        for tensor in filter(self.flags.defers, inputs):
            if sum(kept.nbytes for kept in [*self._batch, tensor]) <= MAX_EVIDENCE_BYTES:
                with internals.unseen():
                    self._batch.append(tensor.clone())
            if tensor.is_floating_point():
                self.flags.enter_model(tensor, place)

    def _fetch_batch(self) -> None:
        batch, self._batch = self._batch, []
        self._common.keep_batch(batch)

    def excuse_padding(self, tensor: torch.Tensor, mark: Mark) -> None:
        """A batch may hold NaN on purpose, if all of it lies in the gaps."""
        array = tensors.array_of(tensor) if worst_in(tensor) else None
        if array is not None:
            gaps = mark.mask(*((0, 1) if mark.batch_first else (1, 0)), array.ndim)
            if (np.isfinite(array) | gaps).all():
                self.origins.tags[tensors.storage_of(tensor)] = ON_PURPOSE
