"""Shape faults of modules: an output whose rank has changed, and a model's output that has lost its batch axis."""

import torch
from torch import Tensor

from tracer.adapters.torch.checks.rule import Found, Rule
from tracer.core.calls import Call


class CallShapes(Rule):
    """Compares what each module returns with what it returned in earlier steps."""

    _input_count = 0
    """Given labels as well, a model may return its loss instead."""

    def before_model(self, call: Call, inputs: list[Tensor]) -> Found:
        batch = next((tensor.shape[0] for tensor in inputs if tensor.dim()), None)
        self.context.common.shapes.enter_model(call.model, batch)
        self._input_count = len(inputs)
        return ()

    def after_call(self, call: Call, result: object, outputs: list[Tensor], is_training: bool) -> Found:
        common = self.context.common
        found = common.check_ranks(call, result, outputs, (torch.is_grad_enabled(), self._input_count))
        if call.parent is None and call.model.has_parameters:
            found += common.shapes.leave_model(call.node, [output.shape for output in outputs])
        return found
