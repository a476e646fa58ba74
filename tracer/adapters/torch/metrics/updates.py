"""Measures how far each update moves each parameter, on a fixed sample of its elements."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import direct, internals, tensors
from tracer.adapters.torch.model_state import parameters_in
from tracer.adapters.torch.parts import Parts
from tracer.core.settings import STATISTICS

RUN = 16
"""A sample consists of runs of so many neighbours, since memory is fetched in pieces of about that size anyway."""
LEAST_RUNS = 1024


@dataclass
class _Layout:
    """Which of an optimizer's parameters are measured, and where their samples lie."""

    key: tuple[object, ...]
    places: list[int]
    nodes: list[int]
    strides: list[int]


class _Before(NamedTuple):
    """What was noted of an optimizer's parameters as its update began."""

    layout: _Layout
    ids: list[int]
    samples: bytes | list[Tensor]


def stride_for(shape: torch.Size) -> int:
    """The distance between the runs of a tensor's sample; 0 if all its elements are taken.

    An update is often large in only a few rows, as in an embedding, or a few columns. So there is a run for each row
    and for each column, and the stride has no factor in common with a row's length, which spreads the runs evenly.
    """
    rows = shape[0] if len(shape) > 1 else 1
    columns = shape.numel() // max(rows, 1)
    multiple = shape.numel() // max(LEAST_RUNS, rows, columns if rows > 1 else 0) // RUN
    while multiple > 1 and math.gcd(multiple, columns) > 1:
        multiple -= 1
    return multiple * RUN if multiple > 1 else 0


class Updates:
    """Writes the `updates` table, in the steps that are recorded at level 1000."""

    def __init__(self, parts: Parts) -> None:
        self._core = parts.core
        self._parts = parts
        self._layouts: weakref.WeakKeyDictionary[Optimizer, _Layout] = weakref.WeakKeyDictionary()
        self._before: _Before | None = None

    def before_update(self, optimizer: Optimizer) -> None:
        step = self._core.steps.current
        self._before = None
        if step is None or step.plan.level < STATISTICS:
            return
        parameters = parameters_in(optimizer)
        layout = self._layout_of(optimizer, parameters)
        chosen = [parameters[place] for place in layout.places]
        if chosen:
            samples = direct.sample_tensors(chosen, layout.strides) or _Samples(chosen, layout).copy()
            self._before = _Before(layout, list(map(id, parameters)), samples)

    def after_update(self, optimizer: Optimizer) -> None:
        if not self._before:
            return
        (layout, ids, before), self._before = self._before, None
        parameters = parameters_in(optimizer)
        if list(map(id, parameters)) != ids:
            return
        chosen, write = [parameters[place] for place in layout.places], partial(self._write, self._core.steps.number())
        if isinstance(before, bytes):  # the kernel declines if the samples' size has changed
            if packed := direct.sample_tensors(chosen, layout.strides, before):
                write(layout.nodes, memoryview(packed).cast("d"))
        elif self._key(parameters) == layout.key:
            for members, sizes in _Samples(chosen, layout).compare(before):
                self._parts.values.numbers(sizes).then(partial(write, [layout.nodes[member] for member in members]))

    def _write(self, step: int, nodes: list[int], sizes: Sequence[float] | None) -> None:
        if sizes is not None:
            self._core.writer.updates(step, nodes, sizes)

    def _key(self, parameters: list[Tensor]) -> tuple[object, ...]:
        settings = self._core.settings
        own = [(id(parameter), parameter.requires_grad, parameter.shape) for parameter in parameters]
        return own, self._core.names.count_sites(), settings.include, settings.exclude

    def _layout_of(self, optimizer: Optimizer, parameters: list[Tensor]) -> _Layout:
        key, known = self._key(parameters), self._layouts.get(optimizer)
        if known and known.places and known.key == key:
            return known
        nodes = self._parts.parameters.nodes_by_id()
        found = [
            (place, node.index, stride_for(local.shape))
            for place, parameter in enumerate(parameters)
            if parameter.requires_grad and parameter.is_floating_point()
            if (node := nodes.get(id(parameter))) and node.selected
            if (local := tensors.readable(parameter)) is not None
        ]
        places, indices, strides = ([entry[column] for entry in found] for column in range(3))
        layout = self._layouts[optimizer] = _Layout(key, places, indices, strides)
        return layout


class _Samples:
    """Views of the samples, for parameters that the C kernel does not take. Those of one kind share each launch."""

    def __init__(self, parameters: list[Tensor], layout: _Layout) -> None:
        self._groups = defaultdict[object, dict[int, Tensor]](dict)
        with internals.unseen():
            for member, (parameter, stride) in enumerate(zip(parameters, layout.strides, strict=True)):
                view = _sample_of(internals.shard_of(parameter), stride)
                self._groups[view.device, view.dtype, view.dim()][member] = view

    def copy(self) -> list[Tensor]:
        with internals.unseen():
            return [torch.cat(list(views.values())).flatten() for views in self._groups.values()]

    def compare(self, earlier: list[Tensor]) -> list[tuple[list[int], Tensor]]:
        """For each kind, its members, and for each of those the norms of the change and of the earlier sample, both
        divided by the root of the sample's size."""
        found = []
        with internals.unseen():
            for views, before, after in zip(self._groups.values(), earlier, self.copy(), strict=True):
                sizes = [view.numel() for view in views.values()]
                before = before.to(torch.promote_types(before.dtype, torch.float32))
                parts = [
                    part
                    for pair in zip((after - before).split(sizes), before.split(sizes), strict=True)
                    for part in pair
                ]
                norms = internals.norms_of(parts)
                internals.divide_each(norms, [math.sqrt(part.numel()) for part in parts])
                found.append((list(views), torch.stack(norms)))
        return found


def _sample_of(tensor: Tensor, stride: int) -> Tensor:
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    flat = in_memory_order.reshape(-1)
    return flat.unfold(0, RUN, stride) if stride else flat
