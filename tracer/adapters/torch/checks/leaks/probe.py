"""Runs a tape twice, side by side, with a part of one source changed, and sees where the change goes."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracer.adapters.torch import tensors
from tracer.adapters.torch.checks.leaks.tape import CannotProbe, Op, Tape, Value
from tracer.adapters.torch.checks.origins import written_by
from tracer.adapters.torch.checks.samples import memory_of

Confinement = Callable[[Tensor], bool]
"""Given the mask of a tensor's changed elements, says whether the change has stayed where it may."""

_SPREADS = ("var", "std", "var_mean", "std_mean", "max", "min", "amax", "amin", "aminmax")
_NORMALIZERS = ("sub", "sqrt", "rsqrt")
_LEAST_CHANGE, _LEAST_CHANGE_IN_HALF_TYPES = 1e-4, 0.05
"""Of a tensor's largest change. Less may be rounding, as from an FFT."""


class Change(NamedTuple):
    """What to change: the elements of `source` at `region`, which belong to one sample of so many."""

    source: Value
    region: tuple[int | slice, ...] | None
    """None changes nothing, which shows whether the ops repeat themselves."""
    sample: int
    samples: int


class Spread(NamedTuple):
    """The way of a change that has left its confinement."""

    origin: int
    """The index of the op at which it left."""
    changed_inputs: list[Value]
    """Of that op."""
    has_weighted: bool = False
    """Whether a matrix product has since applied it to a change that was still confined, as attention does."""
    was_rejoined: bool = False
    """Whether it has since met a change that was still confined."""


class Probe:
    """Call it with our ops unseen. It draws from a generator of its own, and writes only to memory that it has made.

    Statistics over the batch that serve to normalize are held as they were, since those mix samples on purpose.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.spreads: dict[Value, Spread] = {}
        """From the last run that was given a confinement."""
        self._least_change = _LEAST_CHANGE_IN_HALF_TYPES if tape.has_half_types else _LEAST_CHANGE
        self._foreign_memory = set(map(memory_of, tape.constants))
        if any(tensor.numel() and not tensors.storage_of(tensor).nbytes() for tensor in tape.constants):
            raise CannotProbe("the model frees its parameters between passes, as FSDP does")
        self._consumers: dict[Value, list[int]] = defaultdict(list)
        for index, op in enumerate(tape.ops):
            for value in op.inputs:
                self._consumers[value].append(index)

    def run(self, change: Change, wanted: list[Value], confinement: Confinement | None = None) -> list[Tensor]:
        """For each wanted value, how much each element has changed; 0 where that may be rounding."""
        plain: dict[Value, Tensor] = {}
        changed: dict[Value, Tensor] = {}
        tracker = confinement and _SpreadTracker(confinement)
        if change.source.constant is not None:
            plain[change.source] = change.source.constant.clone()
            changed[change.source] = _perturbed(plain[change.source].clone(), change)
            if tracker:
                tracker.confined.add(change.source)
        for index, op in enumerate(self.tape.ops[: max(value.made_by for value in wanted) + 1]):
            for value, first, second in zip(op.outputs, self._run(op, plain), self._run(op, changed), strict=False):
                if value is None:
                    continue
                if value is change.source:
                    second = _perturbed(second, change)
                elif self._normalizes(op) and not stays_in_sample(self._difference(first, second) > 0, change):
                    second = first.clone()
                plain[value], changed[value] = first, second
                if tracker:
                    tracker.add(index, op, value, second, self._difference(first, second) > 0, changed)
            for value in (*op.inputs, *op.outputs):
                if value and value not in wanted and self._consumers.get(value, [index])[-1] == index:
                    plain.pop(value, None)
                    changed.pop(value, None)
        self.spreads = tracker.spreads if tracker else self.spreads
        return [self._difference(_resolved(value, plain), _resolved(value, changed)) for value in wanted]

    def _run(self, op: Op, values: dict[Value, Tensor]) -> list[Any]:
        operator, args = op.operator, _resolved(op.args, values)
        kwargs = {name: _resolved(argument, values) for name, argument in op.kwargs.items()}
        if op.batch_statistics:
            mean, inverse_deviation = op.batch_statistics
            normalized = torch.native_batch_norm(
                args[0], args[1], args[2], mean, inverse_deviation**-2, False, 0, 1e-12
            )
            return [normalized[0], mean, inverse_deviation]
        written = (
            [] if operator.name == "batch_norm" else written_by(operator, args, kwargs)
        )  # that one is in eval mode
        if not self._foreign_memory.isdisjoint(map(memory_of, written)):
            return written  # the program's own memory has the result of the real pass
        args, kwargs = operator.without_dropout(args, kwargs)
        result = operator.run(*args, **kwargs)
        if operator.is_unwritten:
            result.zero_()
        return list(result) if isinstance(result, tuple | list) else [result]

    def _normalizes(self, op: Op) -> bool:
        """A mean does if it, or a running average of it, is subtracted or has its root taken."""
        if op.operator.name not in ("mean", "sum"):
            return op.operator.name in _SPREADS
        values = [value for value in op.outputs if value]
        size = values[0].shape.numel()
        for _ in range(6):
            consumers = [self.tape.ops[index] for value in values for index in self._consumers.get(value, ())]
            consumers = [later for later in consumers if later.operator.name != "log"]  # a log-softmax by hand
            if any(later.operator.name in _NORMALIZERS or _is_root(later) for later in consumers):
                return True
            values = [value for later in consumers for value in later.outputs if value and value.shape.numel() <= size]
        return False

    def _difference(self, first: Tensor, second: Tensor) -> Tensor:
        """What is not finite counts as unchanged, since 0 times NaN would carry it past any mask."""
        if not first.numel():
            return first.real
        difference = (second - first).abs_().nan_to_num_(0.0, 0.0, 0.0)
        least = (first.abs() * (2 * torch.finfo(first.dtype).eps)).clamp_(min=difference.max() * self._least_change)
        return difference.masked_fill_(~(difference > least), 0)


class _SpreadTracker:
    """Finds, for each value, the op at which its change left the confinement for good. A change may leave and come
    back, as when experts gather their tokens, and scatter them again."""

    def __init__(self, confinement: Confinement) -> None:
        self.spreads: dict[Value, Spread] = {}
        self.confined: set[Value] = set()
        self._confinement = confinement
        self._written: dict[int, tuple[Tensor, Spread]] = {}
        """By memory, for a write through a view. The tensor keeps that key from being used again."""

    def add(self, index: int, op: Op, value: Value, tensor: Tensor, mask: Tensor, alive: dict[Value, Tensor]) -> None:
        if not mask.any():
            return
        if self._confinement(mask):
            self.confined.add(value)
            return
        written = (self._written.get(memory_of(alive.get(given))) for given in op.inputs)
        earlier = [self.spreads[given] for given in op.inputs if given in self.spreads]
        earlier = earlier or [entry[1] for entry in written if entry]
        confined = [given for given in op.inputs if given in self.confined]
        spread = Spread(index, confined)
        if earlier:
            spread = min(earlier, key=lambda found: found.origin)._replace(
                has_weighted=(op.operator.is_product and bool(confined))
                or any(found.has_weighted for found in earlier),
                was_rejoined=bool(confined) or any(found.was_rejoined for found in earlier),
            )
        self.spreads[value] = spread
        if op.operator.written:
            self._written[memory_of(tensor)] = tensor, spread


def changed_along(mask: Tensor, axis: int) -> list[int]:
    """The indices on one axis at which any element has changed."""
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1).nonzero().flatten().tolist()


def stays_in_sample(mask: Tensor, change: Change, is_strict: bool = False) -> bool:
    """True if some axis runs along the batch, alone or merged with another, and only the changed sample has changed.

    With `is_strict`, merged axes count only if none has the batch's own size.
    """
    if not mask.any():
        return True
    for axis, size in enumerate(mask.shape):
        if size % change.samples or (is_strict and size != change.samples and change.samples in mask.shape):
            continue
        indices = changed_along(mask, axis)
        as_outer, as_inner = {at // (size // change.samples) for at in indices}, {at % change.samples for at in indices}
        if {change.sample} in (as_outer, as_inner):
            return True
    return False


def _resolved(argument: Any, values: dict[Value, Tensor]) -> Any:
    if isinstance(argument, Value):
        return values.get(argument, argument.constant)
    return [_resolved(item, values) for item in argument] if isinstance(argument, list) else argument


def _perturbed(tensor: Tensor, change: Change) -> Tensor:
    """Shrinking each element keeps it in range, whatever it stands for."""
    if change.region is not None:
        part = tensor[change.region]
        factors = torch.rand(part.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        part *= (0.1 + 0.9 * factors).to(part.device, part.dtype)
    return tensor


def _is_root(op: Op) -> bool:
    return op.operator.name == "pow" and op.args[1] in (0.5, -0.5)
