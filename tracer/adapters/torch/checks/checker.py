"""Gives the rules of checked mode their events, and hands what they find to the alarms."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from torch import Tensor

from tracer.adapters.torch import tensors
from tracer.adapters.torch.checks.errors import ErrorNotes
from tracer.adapters.torch.checks.model_state import ModelState
from tracer.adapters.torch.checks.rule import Found, Rule, RuleContext
from tracer.adapters.torch.checks.rules.call_shapes import CallShapes
from tracer.adapters.torch.checks.rules.non_finite import NonFinite
from tracer.adapters.torch.checks.rules.op_shapes import OpShapes
from tracer.adapters.torch.checks.rules.padding import Padding
from tracer.adapters.torch.checks.tracking import Tracker
from tracer.adapters.torch.parts import Parts
from tracer.checks import FEATURE, Checks
from tracer.core.calls import Call
from tracer.core.gaps import Mark

_P = ParamSpec("_P")
RULES: list[type[Rule]] = [CallShapes, OpShapes, NonFinite, Padding]
"""Each event goes to them in this order."""


class Checker:
    """Checked mode for PyTorch. The hooks and the dispatch mode call `run` with each event."""

    def __init__(self, parts: Parts, common: Checks) -> None:
        self._core = core = parts.core
        self._features = core.features
        self.common = common
        state = ModelState(parts.models)
        self.tracker = Tracker(core.features, common, state, parts.measurer)
        self.errors = ErrorNotes(core, common, parts.passes.node_threads)
        rules = [rule(RuleContext(core, common, state, self.tracker)) for rule in RULES]
        self.padding = next(rule for rule in rules if isinstance(rule, Padding))
        events = {name: event for name, event in vars(Rule).items() if not name.startswith("_")}
        self._handlers: dict[object, list[Callable[..., Any]]] = {
            event: [getattr(rule, name) for rule in rules if getattr(type(rule), name) is not event]
            for name, event in events.items()
        }

    def run(self, event: Callable[Concatenate[Rule, _P], Found], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Calls the rules that override `event`, a method of `Rule`. It does nothing outside checked mode."""
        if not self._features.checking:
            return
        try:
            for handler in self._handlers[event]:
                for violation in handler(*args):
                    self.common.alarms.report(*violation)
        except Exception as error:
            self._core.faults.report(FEATURE, error)

    def begin_step(self) -> None:
        self.tracker.begin_step()
        for handler in self._handlers[Rule.begin_step]:  # also outside checked mode, since a rule may hold tensors
            handler()

    def after_call(self, call: Call, result: object, is_training: bool) -> None:
        is_plain = type(result) is Tensor and not result.is_nested
        outputs: Any = [result] if is_plain else self.common.guarded(self.tensors_in, result)
        self.run(Rule.after_call, call, result, outputs, is_training)

    def tensors_in(self, value: object) -> list[Tensor]:
        found = self._core.adapters.tensors_in(value)
        return [tensor for _, tensor in found if isinstance(tensor, Tensor) and not tensor.is_nested]

    def mark_gaps(self, tensor: Tensor, mark: Mark) -> bool:
        if type(tensor) not in tensors.PLAIN or tensors.storage_of(tensor) is None:
            return False
        self.tracker.excuse_padding(tensor, mark)
        self.padding.mark(tensor, mark)
        return True

    def blame(self, error: BaseException) -> None:
        """A check of arguments, or the program's own, often stops a NaN before it reaches a loss."""
        self.tracker.flags.read()
        alarm = self.tracker.origins.behind(error) if self.tracker.origins.tags else None
        if alarm:  # the program is stopping already
            self.common.alarms.report(alarm, f"the code that raised {type(error).__name__}", may_raise=False)
