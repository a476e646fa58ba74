"""Where a NaN or an Inf does harm: a loss, a gradient about to be applied, a parameter, a buffer, a prediction."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.flags import Flags
from tracer.adapters.torch.checks.origins import Origins
from tracer.adapters.torch.models import Model
from tracer.checks import describing, origins
from tracer.checks.alarms import Alarm, Alarms, Place
from tracer.checks.origins import Status, Tag
from tracer.core import source, twin
from tracer.core.calls import Call
from tracer.core.recorder import Recorder

MAX_SKIPPED_UPDATES = 25
_NO_SKIP = torch.zeros((), dtype=torch.bool, device="cpu")
_UNSEEN = "no op that the tracer saw made it: an extension, or another rank"


class Sinks:
    def __init__(
        self, recorder: Recorder, alarms: Alarms, tags: Origins, flags: Flags, models: Callable[[], list[Model]]
    ) -> None:
        self._flags = flags
        self._recorder = recorder
        self._alarms = alarms
        self._origins = tags
        self._models = models
        self._skipped_updates: dict[int, int] = {}
        self._was_skipped: dict[int, bool] = {}
        """For each optimizer whose gradients have been looked at since its scaler last stepped."""

    def loss(self, losses: Iterable[Any]) -> None:
        losses = [loss for loss in losses if isinstance(loss, torch.Tensor)]
        for loss, worst in zip(losses, self._flags.worst_of(losses), strict=True):
            if worst:
                tag = self._origins.ruined_loss = self._blamed(loss, worst, "forward", "backward")
                self._report([(tag, "the loss")])

    def gradients(self, optimizer: Any, remark: str = "") -> None:
        pairs = [(p, p.grad) for p in _parameters(optimizer) if p.grad is not None]
        *worsts, is_skipped = self._flags.worst_of([*(gradient for _, gradient in pairs), _skip_flag(optimizer)])
        self._was_skipped[id(optimizer)] = bool(is_skipped)
        if is_skipped:
            return
        bad = [(*pair, worst) for pair, worst in zip(pairs, worsts, strict=True) if worst]
        names = self._names() if bad else {}
        self._report(
            (self._blamed(gradient, worst, "backward", "step"), f"the gradient of {_name(p, names)}{remark}")
            for p, gradient, worst in bad
        )

    def scaled_update(self, scaler: Any, optimizer: Any) -> None:
        """A GradScaler skips updates while it looks for its scale, but not for ever."""
        was_skipped = self._was_skipped.pop(id(optimizer), None)
        if was_skipped is None:  # the optimizer was not called. Asking the scaler makes the host wait.
            was_skipped = internals.found_overflow(scaler, optimizer)
        count = self._skipped_updates[id(optimizer)] = was_skipped * (self._skipped_updates.get(id(optimizer), 0) + 1)
        if count >= MAX_SKIPPED_UPDATES:
            self.gradients(optimizer, f", and the GradScaler has skipped {count} updates in a row")
            del self._was_skipped[id(optimizer)]

    def state(self, optimizer: Any = None) -> None:
        if optimizer:
            self._flags.read()
        if not self._origins.is_dirty:
            return
        self._origins.is_dirty = False
        names = self._names()
        kept = {id(tensor): (tensor, f"the {kind} {name}") for kind, name, tensor in self._state_of_models()}
        for parameter in _parameters(optimizer) if optimizer else ():
            kept.setdefault(id(parameter), (parameter, _name(parameter, names)))
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    kept[id(value)] = value, f"the optimizer's {key} for {_name(parameter, names)}"
        harmed = [
            (tag, words)
            for tensor, words in kept.values()
            if (tag := self._origins.tag_of(tensor)).origin and tensors.worst_in(tensor) and not _is_mask(tensor)
        ]
        for alarm in (tag.origin for tag, words in harmed if tag.origin and words.startswith("the parameter")):
            place = alarm.place
            # An op outside any model that ruins a parameter, and not the loss first, is an update written by hand.
            if place.phase == "forward" and place.module is None and not self._alarms.is_known(alarm.kind, place):
                alarm.place = place._replace(phase="update")
        self._report(harmed)

    def prediction(self, call: Call, outputs: list[torch.Tensor]) -> None:
        """-inf is a usual logit, so only NaN counts."""
        for output, worst in zip(outputs, self._flags.worst_of(outputs), strict=True):
            if worst != twin.NAN or self._origins.tag_of(output).status is Status.ON_PURPOSE:
                continue
            gaps = None if output.is_nested else self._recorder.gaps.mask_for(output.shape)
            if gaps is None or (array := tensors.array_of(output)) is None or (np.isnan(array) & ~gaps).any():
                self._report(
                    [(self._blamed(output, twin.NAN, "forward", None, call), f"the output of {call.node.name}")]
                )

    def is_state(self, tensor: torch.Tensor) -> bool:
        return any(found is tensor for _, _, found in self._state_of_models())

    def state_named(self, view: torch.Tensor) -> str | None:
        storage, state = tensors.storage_of(view), self._state_of_models()
        return next(
            (f"the {kind} {name}" for kind, name, tensor in state if tensors.storage_of(tensor) is storage), None
        )

    def exception(self, error: BaseException) -> None:
        """A check of arguments, or the program's own, often stops a NaN before it reaches a loss."""
        self._flags.read()
        if self._origins.tags and (alarm := self._origins.behind(error)):
            pending = self._alarms.pending
            self._alarms.report(alarm, f"the code that raised {type(error).__name__}")
            self._alarms.pending = pending  # the program is stopping already

    def _blamed(self, tensor: torch.Tensor, worst: int, phase: str, op: str | None, call: Call | None = None) -> Tag:
        if (tag := self._origins.tag_of(tensor)).origin:
            return tag
        if not self._origins.ruined_loss:
            node, module = (call.node.name, call.node.site.module) if call else (f"/{op}", None)
            alarm = self._origins.alarm(Place(node, module, op, *source.user_line(), phase, 0), tensor, worst, "found")
            alarm.details.append(("origin", _UNSEEN if tag.status is Status.FOREIGN else "a literal in the program"))
            tag = origins.fault(alarm)
        tag = self._origins.ruined_loss or tag
        self._origins.set_tag(tensor, tag)
        return tag

    def _report(self, harmed: Iterable[tuple[Tag, str]]) -> None:
        """The same line in several layers is one cause, and it is reported where it struck first."""
        by_line: dict[object, tuple[Alarm, list[str]]] = {}
        for tag, words in sorted(harmed, key=lambda entry: entry[0].birth):
            if tag.origin:
                place = tag.origin.place
                by_line.setdefault((place.file, place.line, place.op), (tag.origin, []))[1].append(words)
        for alarm, reached in by_line.values():
            self._alarms.report(alarm, reached[0] + f", and {len(reached) - 1} more" * (len(reached) > 1))

    def _names(self) -> dict[int, str]:
        return {id(tensor): name for _, name, tensor in reversed(list(self._state_of_models()))}

    def _state_of_models(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        for model in self._models():
            for member in model.members.values():
                if (module := member.ref()) is not None:
                    for kind, table in (
                        ("parameter", internals.parameters_of(module)),
                        ("buffer", internals.buffers_of(module)),
                    ):
                        named = table.items()
                        yield from ((kind, f"{member.site.name}.{name}", t) for name, t in named if t is not None)


def _skip_flag(optimizer: Any) -> torch.Tensor:
    """Inf if a fused optimizer, which is called all the same, is told by its GradScaler to skip this update."""
    with internals.unseen():
        found_inf = getattr(optimizer, "found_inf", None)
        return torch.where(found_inf > 0, math.inf, 0.0) if isinstance(found_inf, torch.Tensor) else _NO_SKIP


def _parameters(optimizer: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _name(parameter: torch.Tensor, names: dict[int, str]) -> str:
    return names.get(id(parameter)) or f"a parameter of shape {list(parameter.shape)}"


def _is_mask(tensor: torch.Tensor) -> bool:
    array = tensors.array_of(tensor)
    return array is not None and array.size > 1 and describing.is_mask(array)
