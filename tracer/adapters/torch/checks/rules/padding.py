"""Follows each marked batch through a step, and reports the padding that leaks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tracer.adapters.torch.checks.padding_flow import PaddingFlow
from tracer.adapters.torch.checks.rule import Found, Rule, RuleContext
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Violation
from tracer.core.gaps import Mark

_MAX_FLOWS = 8


class Padding(Rule):
    """Keeps one `PaddingFlow` for each batch that `mark_gaps` has marked."""

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self.flows: list[PaddingFlow] = []
        self.has_unhooked_outputs = False
        """An op's outputs get their autograd nodes after the dispatch mode returns, so the next op hooks them."""

    def mark(self, tensor: torch.Tensor, mark: Mark) -> None:
        self._drop(self.flows[_MAX_FLOWS - 1 :])
        self.flows.insert(0, PaddingFlow(tensor, mark, self.context.common.guarded))
        self.hook_last_outputs()

    def hook_last_outputs(self) -> None:
        self.has_unhooked_outputs = False
        for flow in self.flows:
            flow.hook_last_outputs()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        flows, self.flows = self.flows, []
        try:
            yield
        finally:
            self.flows = flows

    def begin_step(self) -> None:
        self._drop([flow for flow in self.flows if flow.mark not in self.context.core.gaps.marks])

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        for flow in self.flows:
            flow.after_op(op_call, operator, args, kwargs, result)
            self.has_unhooked_outputs = True
        return ()

    def after_backward(self) -> Found:
        yield from (Violation(alarm, "the loss") for alarm in map(PaddingFlow.leak, self.flows) if alarm)
        self._drop([flow for flow in self.flows if any(root.has_gradient for root in flow.roots)])

    def end_step(self) -> Found:
        if self.context.core.features.is_closing:
            self._drop(list(self.flows))
        return ()

    def _drop(self, flows: list[PaddingFlow]) -> None:
        for flow in flows:
            self.flows.remove(flow)
            flow.close()
            if not any(root.has_gradient for root in flow.roots):
                self.context.common.note_unchecked_gaps()
