"""Follows each marked batch through a step, and reports the padding that leaks."""

from typing import Any

import torch

from tracer.adapters.torch.checks.trails import Trail
from tracer.checks import Checks
from tracer.core.gaps import Mark

_MAX_TRAILS = 8


class Padding:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self.trails: list[Trail] = []
        self.unhooked = False

    def mark(self, tensor: torch.Tensor, mark: Mark) -> None:
        self._drop(self.trails[_MAX_TRAILS - 1 :])
        self.trails.insert(0, Trail(tensor, mark, self._checks.guarded))
        self.hook_last_outputs()

    def after_op(self, *op: Any) -> None:
        for trail in self.trails:
            trail.after_op(*op)
        self.unhooked = True

    def hook_last_outputs(self) -> None:
        self.unhooked = False
        for trail in self.trails:
            trail.hook_last_outputs()

    def after_backward(self) -> None:
        for trail in self.trails:
            if alarm := trail.leak():
                self._checks.alarms.report(alarm, "the loss")
        self._drop([trail for trail in self.trails if any(root.has_gradient for root in trail.roots)])

    def keep_only(self, marks: list[Mark]) -> None:
        self._drop([trail for trail in self.trails if trail.mark not in marks])

    def _drop(self, trails: list[Trail]) -> None:
        for trail in trails:
            self.trails.remove(trail)
            trail.close()
            if not any(root.has_gradient for root in trail.roots):
                self._checks.note_unchecked_gaps()
