"""Follows each marked batch through a step, and reports the padding that leaks."""

from typing import Any

import torch

from tracer.adapters.torch.checks.padding_flow import PaddingFlow
from tracer.checks import Checks
from tracer.core.gaps import Mark

_MAX_FLOWS = 8


class Padding:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self.flows: list[PaddingFlow] = []
        self.unhooked = False

    def mark(self, tensor: torch.Tensor, mark: Mark) -> None:
        self._drop(self.flows[_MAX_FLOWS - 1 :])
        self.flows.insert(0, PaddingFlow(tensor, mark, self._checks.guarded))
        self.hook_last_outputs()

    def after_op(self, *op: Any) -> None:
        for flow in self.flows:
            flow.after_op(*op)
        self.unhooked = True

    def hook_last_outputs(self) -> None:
        self.unhooked = False
        for flow in self.flows:
            flow.hook_last_outputs()

    def after_backward(self) -> None:
        for flow in self.flows:
            if alarm := flow.leak():
                self._checks.alarms.report(alarm, "the loss")
        self._drop([flow for flow in self.flows if any(root.has_gradient for root in flow.roots)])

    def keep_only(self, marks: list[Mark]) -> None:
        self._drop([flow for flow in self.flows if flow.mark not in marks])

    def _drop(self, flows: list[PaddingFlow]) -> None:
        for flow in flows:
            self.flows.remove(flow)
            flow.close()
            if not any(root.has_gradient for root in flow.roots):
                self._checks.note_unchecked_gaps()
