"""What one call of a model does besides computing: dropout, other use of the random generator, changes to buffers."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.evidence import tensors_of
from tracer.adapters.torch.checks.samples import sample_of
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.adapters.torch.tensors import readable

_UNIFORM = ("rand", "rand_like", "uniform")
_THRESHOLDS = ("gt", "ge", "lt", "le", "floor")


class Effects:
    """Make one as the call begins, give it each op, and call `finish` as the call ends."""

    def __init__(self, model: Module) -> None:
        self.dropouts: list[OpCall] = []
        self.changed_buffers: dict[str, tuple[Module, float]] = {}
        """By name, each one's owner and the size of its change. Only floats that a checkpoint has are looked at."""
        self.is_random = False
        """Whether the default generator has moved on. Unlike the ops, this shows in compiled code too."""
        self._model = weakref.ref(model)
        self._device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        self._random_state = _random_state(self._device)
        self._buffers = {name: (buffer.shape, sample_of(buffer)) for name, _, buffer in _kept_buffers(model)}
        self._random_memory: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """Memory that holds uniform draws, or what was computed from them alone. True once they are a mask."""

    def after_op(self, op_call: OpCall, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        if operator.dropout_rate(args, kwargs):
            self.dropouts.append(op_call)
        elif operator.name == "bernoulli" or operator.name in _UNIFORM:
            self._mark(result, operator.name == "bernoulli")
        elif self._random_memory and operator.is_pointwise:
            inputs = [tensor for tensor in tensors_of(args) if tensor.dim()]
            marks = [self._random_memory.get(tensors.storage_of(tensor) or self) for tensor in inputs]
            if marks and None not in marks:
                self._mark(result, any(marks) or operator.name in _THRESHOLDS)
            elif any(marks) and operator.name == "mul" and isinstance(result, Tensor) and result.is_floating_point():
                self.dropouts.append(op_call)

    def finish(self, batch_size: int | None) -> None:
        before, self._buffers = self._buffers, {}
        self.is_random = _random_state(self._device) != self._random_state
        model = self._model()
        for name, owner, buffer in _kept_buffers(model) if model is not None else ():
            shape, earlier = before.get(name, (None, None))
            now = sample_of(buffer)
            is_per_sample = buffer.dim() > 1 and batch_size in buffer.shape[:2]  # a cache, or a recurrent state
            if earlier is None or now is None or shape != buffer.shape or is_per_sample or now.device != earlier.device:
                continue
            with internals.unseen():
                change = float((now.float() - earlier.float()).nan_to_num().abs().max())
                if change > 0:
                    self.changed_buffers[name] = owner, change

    def _mark(self, result: object, is_mask: bool) -> None:
        storage = tensors.storage_of(result) if isinstance(result, Tensor) else None
        if storage is not None:
            self._random_memory[storage] = is_mask


def _kept_buffers(model: Module) -> list[tuple[str, Module, Tensor]]:
    return [
        (f"{path}.{name}".removeprefix("."), module, buffer)
        for path, module in model.named_modules()
        for name, buffer in internals.persistent_buffers_of(module)
        if buffer.is_floating_point() and readable(buffer) is not None
    ]


def _random_state(device: torch.device) -> bytes:
    with internals.unseen():
        state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        return state.numpy().tobytes()
