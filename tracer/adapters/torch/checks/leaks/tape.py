"""Records the ops of a forward pass, so that they can be run again without any of the program's code."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.evidence import tensors_of
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator

MAX_OPS = 50_000
MAX_KEPT_BYTES = 1 << 30
"""Of the tensors that no recorded op computes, apart from parameters."""
_KEPT_COMPARISONS = 8


class CannotProbe(Exception):
    """Its message says why, as the end of a sentence."""


@dataclass(eq=False)
class Value:
    """Stands for one tensor."""

    shape: torch.Size
    requires_grad: bool
    constant: Tensor | None = None
    """The tensor itself, if no recorded op makes it."""
    made_by: int = -1
    """The index of its op."""


class Op(NamedTuple):
    operator: Operator
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value | None]
    call: OpCall | None
    batch_statistics: tuple[Tensor, Tensor] | None
    """The mean and the inverse deviation that a batch norm has found."""


class Source(NamedTuple):
    """A place where data first becomes floats: an input of the model, an embedding, or converted integers."""

    value: Value
    data: Tensor
    """What the floats stand for. It has their leading axes."""
    is_converted: bool = False


class Comparison(NamedTuple):
    """An op at which a prediction meets its targets."""

    prediction: Value
    targets: Tensor
    class_axis: int | None
    weights: Tensor | None = None
    """What each target's loss was multiplied by."""


class Tape:
    """Keeps no activations. Only ops that compute floats are recorded; all else stays as it was in the real pass:
    indices, masks, random draws, the choice of experts, and whatever other ranks or custom kernels have delivered."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.ops: list[Op] = []
        self.outputs: list[Value] = []
        """What the models have returned, or given to a loss of their own."""
        self.comparisons: list[Comparison] = []
        self.inputs = inputs
        self.constants: list[Tensor] = []
        self.has_half_types = False
        self._values: dict[int, tuple[Callable[[], Tensor | None], Value]] = {}
        self._kept_bytes = 0
        self.sources = [Source(self._value_of(tensor), tensor) for tensor in inputs if tensor.is_floating_point()]

    def add_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        if len(self.ops) > MAX_OPS:
            raise CannotProbe(f"a forward pass has more than {MAX_OPS:,} ops")
        self._note_weights(operator, args)
        self._note_comparison(op_call, operator, args)
        results = list(result) if isinstance(result, tuple | list) else [result]
        if not _is_recorded(operator, results):
            for tensor in tensors_of(results):
                self._values.pop(id(tensor), None)
            return
        inputs: list[Value] = []
        recorded_args = self._with_values(args, inputs)
        recorded_kwargs = {name: self._with_values(argument, inputs) for name, argument in kwargs.items()}
        outputs = [self._add_output(tensor) if _is_float(tensor) else None for tensor in results]
        is_batch_norm = operator.name == "batch_norm" and len(results) > 2 and results[1].numel()
        statistics = (results[1], results[2]) if is_batch_norm else None
        self.ops.append(Op(operator, recorded_args, recorded_kwargs, inputs, outputs, op_call, statistics))
        if outputs[0] and op_call and op_call.parent:
            self._note_source(operator, args, outputs[0])

    def add_outputs(self, outputs: list[Tensor]) -> None:
        self.outputs += [self._value_of(output) for output in outputs if output.requires_grad and output.dim()]

    def is_features(self, value: Value) -> bool:
        """True if only ops of its own shape lie between it and an input, or a product with a parameter."""
        if value.made_by < 0:
            return True
        op = self.ops[value.made_by]
        if op.operator.is_product or op.operator.name == "embedding":
            return any(self._is_parameter(given) for given in op.inputs)
        alike = [given for given in op.inputs if given.shape.numel() == value.shape.numel() and given.requires_grad]
        alike = alike or [given for given in op.inputs[:1] if given.shape == value.shape]
        return bool(alike) and self.is_features(alike[0])

    def _is_parameter(self, value: Value) -> bool:
        while value.made_by >= 0 and len(self.ops[value.made_by].inputs) == 1:
            value = self.ops[value.made_by].inputs[0]
        return type(value.constant) is Parameter

    def _with_values(self, argument: Any, found: list[Value]) -> Any:
        if isinstance(argument, Tensor):
            found.append(self._value_of(argument))
            return found[-1]
        return [self._with_values(item, found) for item in argument] if isinstance(argument, tuple | list) else argument

    def _value_of(self, tensor: Tensor) -> Value:
        reference, value = self._values.get(id(tensor), (lambda: None, None))
        if value and reference() is tensor:
            value.requires_grad = tensor.requires_grad  # autograd sets it only after the op has returned to it
            return value
        if (
            type(tensor) not in tensors.PLAIN
            or tensor.is_sparse
            or tensors.storage_of(tensor) is None
            or tensor.is_meta
        ):
            raise CannotProbe("the model computes with sharded, sparse, nested or other special tensors")
        self._kept_bytes += 0 if type(tensor) is Parameter else tensor.nbytes
        if self._kept_bytes > MAX_KEPT_BYTES:
            raise CannotProbe(f"it would have to keep over {MAX_KEPT_BYTES >> 30} GB of masks and other constants")
        with internals.unseen():  # an index that is overwritten later could be out of range, which ends a GPU job
            kept = tensor if _is_float(tensor) else tensor.clone()
        value = Value(tensor.shape, tensor.requires_grad, kept)
        self._values[id(tensor)] = lambda: tensor, value  # `swap_tensors` forbids weak references to parameters
        self.constants.append(kept)
        return value

    def _add_output(self, tensor: Tensor) -> Value:
        if type(tensor) not in tensors.PLAIN or tensor.is_nested or tensor.layout != torch.strided:
            raise CannotProbe("the model computes with sharded, sparse, nested or other special tensors")
        self.has_half_types |= tensor.element_size() < 4
        value = Value(tensor.shape, False, made_by=len(self.ops))
        self._values[id(tensor)] = (lambda: tensor) if type(tensor) is Parameter else weakref.ref(tensor), value
        return value

    def _note_source(self, operator: Operator, args: Any, output: Value) -> None:
        if operator.name == "embedding":
            self.sources.append(Source(output, args[1]))
        elif operator.name == "index" and type(args[0]) is Parameter and len(args[1]) == 1:
            self.sources += [Source(output, args[1][0])] if args[1][0].dtype != torch.bool else []
        elif operator.name == "to" and not _is_float(args[0]) and args[0].dtype != torch.bool:
            self.sources.append(Source(output, args[0], is_converted=True))

    def _note_weights(self, operator: Operator, args: Any) -> None:
        """The losses may be multiplied by a mask, or picked by one."""
        if not self.comparisons or operator.name not in ("mul", "index"):
            return
        operands = tensors_of(args)
        if len(operands) != 2 or any(type(operand) is not Tensor for operand in operands):
            return
        weights, losses = sorted(operands, key=lambda tensor: tensor.requires_grad)
        is_for_each = losses.numel() == self.comparisons[-1].targets.numel() and 0 < weights.dim() <= losses.dim()
        is_mask = operator.name == "mul" or (weights.dtype == torch.bool and weights.shape == losses.shape)
        fits = all(size in (1, full) for size, full in zip(weights.shape[::-1], losses.shape[::-1], strict=False))
        if is_for_each and is_mask and fits and not weights.requires_grad:
            with internals.unseen():
                self.comparisons[-1] = self.comparisons[-1]._replace(weights=weights.expand_as(losses))

    def _one_hot_loss(self, args: Any) -> tuple[Tensor, Tensor] | None:
        """The log-probabilities and the labels, if this multiplies a log-softmax by targets of its own shape."""
        for prediction, targets in (args[:2], args[1::-1]):
            is_alike = type(prediction) is type(targets) is Tensor and prediction.shape == targets.shape
            maker = self._value_of(prediction).made_by if is_alike and not targets.requires_grad else -1
            if maker >= 0 and self.ops[maker].operator.name == "log_softmax":
                with internals.unseen():
                    return prediction, targets.float().argmax(self.ops[maker].args[1])
        return None

    def _note_comparison(self, op_call: OpCall | None, operator: Operator, args: Any) -> None:
        class_axis = None
        pair: Any
        if operator.name == "nll_loss":
            pair, class_axis = args[:2], min(args[0].dim() - 1, 1)
        elif operator.is_loss or operator.name == "sub":
            pair = args[:2]
        elif operator.name == "mul" and (pair := self._one_hot_loss(args)):
            class_axis = self.ops[self._value_of(pair[0]).made_by].args[1]
        elif operator.name == "gather":
            pair, class_axis = (args[0], args[2]), args[1]
        elif operator.name == "index" and len(args[1]) == args[0].dim() > 1:
            pair, class_axis = (args[0], args[1][-1]), -1
        else:
            return
        if not all(type(tensor) is Tensor for tensor in pair):
            return
        targets, prediction = sorted(pair, key=lambda tensor: tensor.requires_grad)
        if prediction.requires_grad and not targets.requires_grad and targets.numel() > 1:
            is_in_model = bool(op_call and op_call.parent and op_call.parent.model.has_parameters)
            self.comparisons.append(Comparison(self._value_of(prediction), targets, class_axis))
            del self.comparisons[:-_KEPT_COMPARISONS]
            if is_in_model and operator.is_loss:
                self.add_outputs([prediction])


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _is_recorded(operator: Operator, results: list[Any]) -> bool:
    """A loss may assert on its values, which on a GPU would end the process. Dropout can be run with a rate of 0."""
    draws = operator.is_random and operator.dropout_argument is None
    resizes = operator.is_unwritten and bool(operator.written)
    keeps_state = len(operator.written) > 1 and operator.name != "batch_norm"  # as the observers of quantization do
    is_plain = operator.func.namespace == "aten" and not (draws or resizes or keeps_state or operator.is_loss)
    return is_plain and any(map(_is_float, results))
