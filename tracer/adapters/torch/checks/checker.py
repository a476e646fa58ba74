"""Gives the rules of checked mode their events, and hands what they find to the alarms."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from torch import Tensor

from tracer.adapters.torch import tensors
from tracer.adapters.torch.checks.errors import ErrorNotes
from tracer.adapters.torch.checks.rule import Found, Rule, RuleContext
from tracer.adapters.torch.checks.rules.call_shapes import CallShapes
from tracer.adapters.torch.checks.rules.collapsed_rate import CollapsedRate
from tracer.adapters.torch.checks.rules.leaks import Leaks
from tracer.adapters.torch.checks.rules.loss_input import LossInput
from tracer.adapters.torch.checks.rules.missing_gradients import MissingGradients
from tracer.adapters.torch.checks.rules.mode import Mode
from tracer.adapters.torch.checks.rules.non_finite import NonFinite
from tracer.adapters.torch.checks.rules.op_shapes import OpShapes
from tracer.adapters.torch.checks.rules.padding import Padding
from tracer.adapters.torch.checks.rules.repeated_data import RepeatedData
from tracer.adapters.torch.checks.rules.replica_drift import ReplicaDrift
from tracer.adapters.torch.checks.rules.scaled_gradient import ScaledGradient
from tracer.adapters.torch.checks.rules.stale_by_hand import StaleByHand
from tracer.adapters.torch.checks.rules.stale_gradient import StaleGradient
from tracer.adapters.torch.checks.rules.unmoved_parameters import UnmovedParameters
from tracer.adapters.torch.checks.rules.zeroed_gradients import ZeroedGradients
from tracer.adapters.torch.checks.silent import SilentRule
from tracer.adapters.torch.checks.tracking import Tracker
from tracer.adapters.torch.model_state import ModelState
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.parts import Parts
from tracer.checks import FEATURE, Checks
from tracer.core.calls import Call
from tracer.core.gaps import Mark

_P = ParamSpec("_P")
RULES: list[type[Rule]] = [
    CallShapes,
    OpShapes,
    NonFinite,
    Padding,
    StaleGradient,
    StaleByHand,
    ScaledGradient,
    ZeroedGradients,
    MissingGradients,
    CollapsedRate,
    UnmovedParameters,
    Mode,
    LossInput,
    Leaks,
    RepeatedData,
    ReplicaDrift,
]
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
        self._rules = [rule(RuleContext(core, common, state, self.tracker, parts.passes)) for rule in RULES]
        self.padding = next(rule for rule in self._rules if isinstance(rule, Padding))
        self._handlers: dict[object, list[tuple[Rule, Callable[..., Any]]]] = {}
        self.choose_rules()

    def choose_rules(self) -> None:
        """Leaves out the rules that are ignored, or that a fault has switched off."""
        rules = [rule for rule in self._rules if not isinstance(rule, SilentRule) or self._is_wanted(rule)]
        self._handlers = {
            event: [(rule, getattr(rule, name)) for rule in rules if getattr(type(rule), name) is not event]
            for name, event in vars(Rule).items()
            if callable(event) and not name.startswith("_")
        }

    def run(self, event: Callable[Concatenate[Rule, _P], Found], /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Calls the rules that override `event`, a method of `Rule`. It does nothing outside checked mode."""
        if self._features.checking:
            self._call(self._handlers[event], args)

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        """Like `run`, for the rules that want this op just now. Most want few ops, or those of few steps."""
        handlers = [
            entry
            for entry in self._handlers[Rule.after_op]
            if entry[0].wants_all_ops or operator.name in entry[0].wanted_ops
        ]
        self._call(handlers, (op_call, operator, args, kwargs, result))

    def _call(self, handlers: list[tuple[Rule, Callable[..., Any]]], args: tuple[Any, ...]) -> None:
        for rule, handler in handlers:
            try:
                for violation in handler(*args):
                    self.common.alarms.report(*violation)
            except Exception as error:
                self._core.faults.report(_feature_of(rule), error)
                self.choose_rules()
                if not self._features.checking:
                    return

    def _is_wanted(self, rule: SilentRule) -> bool:
        return not (
            self._features.is_broken(_feature_of(rule)) or all(map(self.common.alarms.ignores_kind, rule.kinds))
        )

    def begin_step(self) -> None:
        self.tracker.begin_step()
        for _, handler in self._handlers[Rule.begin_step]:  # also outside checked mode, since a rule may hold tensors
            handler()

    def after_call(self, call: Call, result: object, is_training: bool) -> None:
        is_plain = type(result) is Tensor and not result.is_nested
        outputs: Any = [result] if is_plain else self.common.guarded(self.tensors_in, result)
        self.run(Rule.after_call, call, result, outputs, is_training)

    def note_compiled_region(self) -> None:
        if any(isinstance(rule, Leaks | Mode | LossInput) for rule, _ in self._handlers[Rule.after_op]):
            self._core.notes.once(
                "compiled silent bugs",
                "inside compiled regions, sample_leak, future_leak, loss_input and dropout in evaluation are not "
                "checked. TORCHDYNAMO_DISABLE=1 collector check SCRIPT checks them in a short run.",
            )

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


def _feature_of(rule: Rule) -> str:
    return f"the check for {' and '.join(rule.kinds)}" if isinstance(rule, SilentRule) else FEATURE
