"""Where a NaN or an Inf does harm: a loss, a gradient about to be applied, a parameter, a buffer, a prediction."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.rule import Found, Rule, RuleContext
from tracer.adapters.torch.model_state import parameters_in
from tracer.checks import describing, origins, place_of
from tracer.checks.alarms import Alarm, Place, Violation
from tracer.checks.origins import Status, Tag
from tracer.core import source, twin
from tracer.core.calls import Call

MAX_SKIPPED_UPDATES = 25
_NO_SKIP = torch.zeros((), dtype=torch.bool, device="cpu")
_UNSEEN = "no op that the tracer saw made it: an extension, or another rank"


class NonFinite(Rule):
    """Reports the origin of a bad value once that value has reached something that matters."""

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._flags = context.tracker.flags
        self._origins = context.tracker.origins
        self._has_scaled_a_finite_loss = False
        self._skipped_updates: dict[int, int] = {}
        self._was_skipped: dict[int, bool] = {}
        """For each optimizer whose gradients have been looked at since its scaler last stepped."""

    def before_model(self, call: Call, inputs: list[Tensor]) -> Found:
        self.context.tracker.before_model(inputs, place_of(call, "input")._replace(op=None))
        return ()

    def after_call(self, call: Call, result: object, outputs: list[Tensor], is_training: bool) -> Found:
        if call.parent or not call.model.has_parameters:
            return ()
        is_prediction = not is_training and not call.step.has_training_call
        return [*self._prediction(call, outputs if is_prediction else []), *self._state()]

    def after_scaling(self, loss: object) -> Found:
        """Scaling may overflow a good loss, which is the scaler's own business."""
        self._has_scaled_a_finite_loss = isinstance(loss, Tensor) and self._flags.worst_of([loss]) == [twin.FINITE]
        return ()

    def before_backward(self, roots: Iterable[object]) -> Found:
        is_known_finite, self._has_scaled_a_finite_loss = self._has_scaled_a_finite_loss, False
        if is_known_finite:
            return
        losses = [root for root in roots if isinstance(root, Tensor)]
        for loss, worst in zip(losses, self._flags.worst_of(losses), strict=True):
            if worst:
                tag = self._blamed(loss, worst, "forward", "backward")
                self._origins.set_ruined_loss(tag)
                yield from _violations([(tag, "the loss")])

    def before_update(self, optimizer: Optimizer, remark: str = "") -> Found:
        parameters = [parameter for parameter in parameters_in(optimizer) if parameter.grad is not None]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        *worsts, is_skipped = self._flags.worst_of([*gradients, _skip_flag(optimizer)])
        self._was_skipped[id(optimizer)] = bool(is_skipped)
        if is_skipped or not any(worsts):
            return ()
        names = self.context.state.names()
        return _violations(
            (self._blamed(gradient, worst, "backward", "step"), f"the gradient of {_name(parameter, names)}{remark}")
            for parameter, gradient, worst in zip(parameters, gradients, worsts, strict=True)
            if worst
        )

    def after_update(self, optimizer: Optimizer) -> Found:
        self._flags.read()
        return self._state(optimizer)

    def after_scaler_step(self, scaler: GradScaler, optimizer: Optimizer) -> Found:
        """A GradScaler skips updates while it looks for its scale, but not for ever."""
        was_skipped = self._was_skipped.pop(id(optimizer), None)
        if was_skipped is None:  # the optimizer was not called. Asking the scaler makes the host wait.
            was_skipped = internals.found_overflow(scaler, optimizer)
        count = self._skipped_updates.get(id(optimizer), 0) + 1 if was_skipped else 0
        self._skipped_updates[id(optimizer)] = count
        if count >= MAX_SKIPPED_UPDATES:
            yield from self.before_update(optimizer, f", and the GradScaler has skipped {count} updates in a row")
            del self._was_skipped[id(optimizer)]

    def end_step(self) -> Found:
        if self.context.core.features.is_closing:
            self._flags.read()
        return self._state()

    def _state(self, optimizer: Optimizer | None = None) -> Found:
        if not self._origins.take_is_dirty():
            return ()
        names = self.context.state.names()
        kept = {id(tensor): (tensor, f"the {kind} {name}") for kind, name, tensor in self.context.state}
        state_of = optimizer.state if optimizer else {}
        for parameter in parameters_in(optimizer) if optimizer else ():
            kept.setdefault(id(parameter), (parameter, _name(parameter, names)))
            for key, value in state_of.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    kept[id(value)] = value, f"the optimizer's {key} for {_name(parameter, names)}"
        tagged = ((self._origins.tag_of(tensor), tensor, words) for tensor, words in kept.values())
        harmed = [(tag, words) for tag, t, words in tagged if tag.origin and tensors.worst_in(t) and not _is_mask(t)]
        for alarm in (tag.origin for tag, words in harmed if tag.origin and words.startswith("the parameter")):
            place = alarm.place
            # An op outside any model that ruins a parameter, and not the loss first, is an update written by hand.
            if (
                place.phase == "forward"
                and place.module is None
                and not self._origins.alarms.is_known(alarm.kind, place)
            ):
                alarm.place = place._replace(phase="update")
        return _violations(harmed)

    def _prediction(self, call: Call, outputs: list[Tensor]) -> Found:
        """-inf is a usual logit, so only NaN counts."""
        for output, worst in zip(outputs, self._flags.worst_of(outputs) if outputs else (), strict=True):
            if worst != twin.NAN or self._origins.tag_of(output).status is Status.ON_PURPOSE:
                continue
            gaps = None if output.is_nested else self.context.core.gaps.mask_for(output.shape)
            array = None if gaps is None else tensors.array_of(output)
            if gaps is None or array is None or (np.isnan(array) & ~gaps).any():
                tag = self._blamed(output, twin.NAN, "forward", None, call)
                yield from _violations([(tag, f"the output of {call.node.name}")])

    def _blamed(self, tensor: Tensor, worst: int, phase: str, op: str | None, call: Call | None = None) -> Tag:
        tag = self._origins.tag_of(tensor)
        if tag.origin:
            return tag
        if not self._origins.ruined_loss:
            node, module = (call.node.name, call.node.site.module) if call else (f"/{op}", None)
            alarm = self._origins.alarm(Place(node, module, op, *source.user_line(), phase, 0), tensor, worst, "found")
            if op == "step" and not call:
                alarm.headline = f"{alarm.what} the gradients at optimizer.step()"
            alarm.details.append(("origin", _UNSEEN if tag.status is Status.FOREIGN else "a literal in the program"))
            tag = origins.fault(alarm)
        tag = self._origins.ruined_loss or tag
        self._origins.set_tag(tensor, tag)
        return tag


def _violations(harmed: Iterable[tuple[Tag, str]]) -> Found:
    """The same line in several layers is one cause, and it is reported where it struck first."""
    by_line: dict[object, tuple[Alarm, list[str]]] = {}
    for tag, words in sorted(harmed, key=lambda entry: entry[0].birth):
        if tag.origin:
            place = tag.origin.place
            by_line.setdefault((place.file, place.line, place.op), (tag.origin, []))[1].append(words)
    for alarm, (first, *others) in by_line.values():
        yield Violation(alarm, f"{first}, and {len(others)} more" if others else first)


def _skip_flag(optimizer: Optimizer) -> Tensor:
    """Inf if a fused optimizer, which is called all the same, is told by its GradScaler to skip this update."""
    with internals.unseen():
        found_inf = getattr(optimizer, "found_inf", None)
        return torch.where(found_inf > 0, math.inf, 0.0) if isinstance(found_inf, Tensor) else _NO_SKIP


def _name(parameter: Tensor, names: dict[int, str]) -> str:
    return names.get(id(parameter)) or f"a parameter of shape {list(parameter.shape)}"


def _is_mask(tensor: Tensor) -> bool:
    array = tensors.array_of(tensor)
    return array is not None and array.size > 1 and describing.is_mask(array)
