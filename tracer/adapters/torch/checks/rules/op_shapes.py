"""Shape faults of single ops: a reshape that goes wrong, and a column that is broadcast against a vector."""

import weakref
from typing import Any

import torch

from tracer.adapters.torch import internals
from tracer.adapters.torch.checks import evidence
from tracer.adapters.torch.checks.rule import Found, Rule, RuleContext
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Alarm, Violation

_ADVICE = "(N, 1) with (N,) gives (N, N). Squeeze the column; or, if that is meant, make it with [:, None]."


class OpShapes(Rule):
    """Looks at the shapes that go into and come out of each op of a forward pass."""

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._rules = context.common.shapes
        self._meant: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        """Columns whose axis of size 1 the program put there itself."""
        self._outer_products: set[tuple[Any, ...]] = set()
        """Where a column has met a vector of another length, so that equal lengths are a coincidence."""
        self._expanded: dict[int, torch.Tensor] = {}
        """What the last ops expanded to a square, by the result's `id`: F.mse_loss broadcasts before it computes."""

    def begin_step(self) -> None:
        self._expanded = {}

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        first = result[0] if type(result) in (tuple, list) and result else result
        if type(first) is not torch.Tensor or first.is_nested:
            return ()
        shape = first.shape
        is_matrix = len(shape) == 2
        if is_matrix and shape[1] == 1 and self._is_meant(operator, args, kwargs):
            self._meant.update((id(tensor), tensor) for tensor in evidence.tensors_of(result))
        if op_call is None:
            return ()
        if operator.is_reshape:
            return self._reshape(op_call, operator, args, kwargs, first)
        is_square = is_matrix and shape[0] == shape[1] > 1
        is_binary = operator.is_pointwise and len(args) > 1
        if operator.name == "expand":
            if is_square and len(self._expanded) < 4:
                self._expanded[id(first)] = args[0]
        elif (is_square and is_binary) or self._expanded:
            return self._broadcast(op_call, operator, args, kwargs, shape)
        elif is_matrix and is_binary and min(shape) > 1:
            shapes = {arg.shape for arg in args[:2] if type(arg) is torch.Tensor}
            if shapes == {(shape[0], 1), shape[1:]}:
                self._outer_products.add((op_call.file, op_call.line, op_call.op))
        return ()

    def _reshape(self, op_call: OpCall, operator: Operator, args: Any, kwargs: Any, result: torch.Tensor) -> Found:
        def accuse(what: str, details: list[tuple[str, str]]) -> Alarm:
            alarm = Alarm("shape", op_call.place(), what, details, output_shape=result.shape)
            return evidence.attach(alarm, operator, args, kwargs, None)

        source, shape = args[0].shape, result.shape
        key = op_call.parent and op_call.parent.node, op_call.file, op_call.line, op_call.op, op_call.repeat
        source_rank = None if result is args[0] else len(source)  # an in-place op has changed it already
        if (before := self._rules.earlier_rank((key, source_rank), shape)) is not None:
            self._rules.reshape_changed_rank(before, shape, accuse)
            if operator.name == "squeeze" and result.is_floating_point():
                yield from self._rules.node_changed_rank(before, shape, accuse)
        if op_call.parent and self._rules.batch is not None:
            self._rules.reshape(key, self._rules.batch, source, shape, accuse)

    def _broadcast(self, op_call: OpCall, operator: Operator, args: Any, kwargs: Any, shape: torch.Size) -> Found:
        expanded, self._expanded = self._expanded, {}
        operands = [expanded.get(id(arg), arg) for arg in args if isinstance(arg, torch.Tensor) and not arg.is_nested]
        floats = [operand for operand in operands if operand.is_floating_point()]
        if not (operator.is_pointwise or operator.is_loss) or self._rules.has_alarmed:
            return
        if (op_call.file, op_call.line, op_call.op) in self._outer_products:
            return
        for vector in (operand for operand in floats if operand.dim() == 1 and len(operand) > 1):
            for column in (operand for operand in floats if operand.shape == (len(vector), 1)):
                # A vector of the model's own runs along features, whose number may happen to be the batch's.
                if not self._was_put_there(column) and not self.context.state.holds(vector):
                    details = [("shapes", f"{list(column.shape)} meets {list(vector.shape)}"), ("why", _ADVICE)]
                    alarm = Alarm("shape", op_call.place(), "column broadcast against a vector in", details)
                    alarm.output_shape = shape
                    if not self.context.common.alarms.is_known("shape", alarm.place):
                        evidence.attach(alarm, operator, args, kwargs, None)
                    yield Violation(alarm)

    def _is_meant(self, operator: Operator, args: Any, kwargs: Any) -> bool:
        if operator.is_reshape or operator.name == "unsqueeze":
            return True
        if "keepdim" in operator.argument_names:
            at = operator.argument_names.index("keepdim")
            return bool(args[at] if at < len(args) else kwargs.get("keepdim"))
        if operator.name in ("t", "transpose", "permute"):
            return _is_view_of_vector(args[0])
        if operator.name == "gather" or not (operator.is_pointwise or operator.moves or operator.is_view):
            return False
        columns = [tensor for tensor in evidence.tensors_of(args) if tensor.shape[1:] == (1,)]
        return bool(columns) and all(map(self._was_put_there, columns))

    def _was_put_there(self, column: torch.Tensor) -> bool:
        return self._meant.get(id(column)) is column or _is_view_of_vector(column)


def _is_view_of_vector(tensor: torch.Tensor) -> bool:
    return internals.base_of(tensor) is not None and internals.base_of(tensor).dim() == 1
