"""Records the norm of each update's gradients, before and after clipping."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import Optimizer

from tracer.adapters.torch import direct, internals, tensors
from tracer.adapters.torch.device.measuring import when_known
from tracer.adapters.torch.model_state import parameters_in
from tracer.adapters.torch.patch import Patch, Removable
from tracer.adapters.torch.values import Values
from tracer.core.assembly import Core
from tracer.core.later import Later
from tracer.core.scalars import Number
from tracer.core.settings import STATISTICS

FEATURE = "gradient norms"
_MOST_CLIPS = 1000


@dataclass
class _Clip:
    """One call that has clipped some gradients. The update that follows tells whose they were."""

    first_parameter_id: int
    norm: Number | None
    most: float | None
    """The norm that it clips to; None if it clips each element."""
    is_shard: bool


class GradientNorms:
    """A program that clips by norm has computed the norm, so it is free at any level. Otherwise it takes a pass over
    the gradients, which is made only in steps that read them anyway."""

    def __init__(self, core: Core, values: Values, on_norm: Callable[[str, float | None], None]) -> None:
        """`on_norm` gets the optimizer's suffix and the norm before clipping."""
        self._core = core
        self._values = values
        self._on_norm = on_norm
        self._clips: list[_Clip] = []
        self._at_update: tuple[Number | None, bool] = None, False

    def install(self) -> list[Removable]:
        by_norm = partial(self._wrap_clip, self._note_clip_by_norm)
        return [
            Patch(*internals.CLIP_TO_NORM, by_norm),
            Patch(torch.nn.utils, "clip_grads_with_norm_", by_norm),
            Patch(torch.nn.utils, "clip_grad_value_", partial(self._wrap_clip, self._note_clip_by_value)),
        ]

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._is_worth_a_pass():
            return
        parameters = parameters_in(optimizer)
        clips = self._clips_of(parameters)
        if not clips or any(clip.most is None for clip in clips):
            # A GradScaler leaves the unscaling to a fused optimizer.
            self._at_update = self._norm_of(parameters, getattr(optimizer, "grad_scale", None))

    def after_update(self, optimizer: Optimizer, suffix: str) -> None:
        (at_update, is_shard), self._at_update = self._at_update, (None, False)
        if at_update is None and not self._clips:
            return
        clips = self._clips_of(parameters_in(optimizer))
        self._clips = [clip for clip in self._clips if all(clip is not own for own in clips)]
        shard = "_of_shard" * (is_shard or any(clip.is_shard for clip in clips))
        before = _joined([clip.norm for clip in clips]) if clips else at_update
        self._core.scalars.add(f"grad_norm{shard}{suffix}", before)
        if clips and not shard:
            after = _joined(list(map(_clipped, clips))) if at_update is None else at_update
            self._core.scalars.add(f"grad_norm_clipped{suffix}", after)
        when_known(before, partial(self._on_norm, suffix))

    def _is_worth_a_pass(self) -> bool:
        step = self._core.steps.current
        return self._core.features.keeping_batches or (step is not None and step.plan.level >= STATISTICS)

    def _clips_of(self, parameters: list[Tensor]) -> list[_Clip]:
        own = set(map(id, parameters)) if self._clips else ()
        return [clip for clip in self._clips if clip.first_parameter_id in own]

    def _wrap_clip(self, note: Callable[..., None], clip: Callable[..., Any]) -> Callable[..., Any]:
        def traced_clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and not self._core.features.is_capturing:
                parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
                self._core.faults.call(FEATURE, note, parameters, *args, **kwargs)
            return clip(parameters, *args, **kwargs)

        return traced_clip

    def _note_clip_by_norm(
        self, parameters: list[Tensor], max_norm: Any = None, total_norm: Any = None, *_: object, **__: object
    ) -> None:
        if isinstance(total_norm, Tensor) and max_norm is not None:
            is_shard = internals.is_sharded(total_norm)
            self._add(parameters, self._values.number(total_norm), float(max_norm), is_shard)

    def _note_clip_by_value(self, parameters: list[Tensor], *_: object, **__: object) -> None:
        if self._is_worth_a_pass():
            norm, is_shard = self._norm_of(parameters)
            self._add(parameters, norm, None, is_shard)

    def _add(self, parameters: list[Tensor], norm: Number | None, most: float | None, is_shard: bool) -> None:
        """A later clip of the same parameters takes the place of one whose update a GradScaler has skipped."""
        first = next((id(parameter) for parameter in parameters if parameter.grad is not None), None)
        if first is not None and norm is not None:
            others = [clip for clip in self._clips[-_MOST_CLIPS:] if clip.first_parameter_id != first]
            self._clips = [*others, _Clip(first, norm, most, is_shard)]

    def _norm_of(self, parameters: list[Tensor], scale: Tensor | None = None) -> tuple[Number | None, bool]:
        """Also says whether this rank has only its shard of the gradients."""
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if not gradients:
            return None, False
        if scale is None and (norm := direct.norm_of_tensors(gradients)) is not None:
            return norm, internals.is_sharded(parameters[0])
        with internals.unseen():
            norms = [norm if scale is None else norm / scale.to(norm.device) for norm in _norms_by_device(gradients)]
        return _joined(list(map(self._values.number, norms))), any(map(internals.is_sharded, parameters))


def _norms_by_device(gradients: Iterable[Tensor]) -> list[Tensor]:
    groups = defaultdict[tuple[torch.device, torch.dtype], list[Tensor]](list)
    for gradient in map(internals.shard_of, gradients):
        local = internals.sparse_values_of(gradient.coalesce()) if gradient.is_sparse else gradient
        if tensors.readable(local) is not None:
            groups[local.device, local.dtype].append(local)
    return [
        torch.stack(internals.norms_of(group, 2, dtype=torch.promote_types(dtype, torch.float32))).norm()
        for (_, dtype), group in groups.items()
    ]


def _clipped(clip: _Clip) -> Number | None:
    """By the formula of `clip_grad_norm_`."""
    most, result = clip.most or 0.0, Later[float | None]()
    when_known(clip.norm, lambda norm: result.set(None if norm is None else norm * min(most / (norm + 1e-6), 1)))
    return result


def _joined(norms: list[Number | None]) -> Number | None:
    """The norm of several norms, once all of them have arrived."""
    if len(norms) < 2:
        return norms[0] if norms else None
    result, found = Later[float | None](), []

    def take(norm: float | None) -> None:
        found.append(norm)
        if len(found) == len(norms):
            result.set(None if None in found else math.hypot(*filter(None, found)))

    for norm in norms:
        when_known(norm, take)
    return result
