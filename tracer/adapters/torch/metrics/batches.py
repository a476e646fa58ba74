"""Keeps the batch at which the loss or the gradient norm spikes.

A loss on a GPU arrives some steps late, and the gradient norm only at the update. So each training step's batch is
copied where it lies, and the copy is dropped once both are known.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.metrics import sample_losses
from tracer.core.assembly import Core
from tracer.core.calls import Step
from tracer.core.spikes import SpikeDetector

FEATURE = "keeping batches"
MAX_BATCH_BYTES = 16 << 20
MAX_BATCHES = 10
MAX_SPIKES = 1000
_MAX_TENSORS = 64
_NAMED_SAMPLES = 5


@dataclass(eq=False)
class _Batch:
    step: int
    inputs: dict[str, Tensor] = field(default_factory=dict)
    is_whole: bool = True
    """False if the inputs were too large to copy. Until the backward pass, `inputs` then has the program's tensors."""
    losses: Tensor | None = None
    loss: float = -math.inf
    is_stored: bool = False


class Batches:
    """Writes the tables `spikes` and `batches`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._current: _Batch | None = None
        self._worst: _Batch | None = None
        """Of the micro-batches since the last update, the one with the highest loss."""
        self._detectors = defaultdict[str, SpikeDetector](SpikeDetector)
        self._stored_batches = self._spikes = 0

    def before_model(self, step: Step, inputs: dict[str, Tensor]) -> None:
        """Only a step's first call of a model has the batch. Later ones have what the program made of it."""
        if self._current and self._current.step == step.number:
            return
        plain = {name: tensor for name, tensor in inputs.items() if tensors.readable(tensor) is tensor}
        batch = self._current = _Batch(step.number, dict(list(plain.items())[:_MAX_TENSORS]))
        batch.is_whole = _size_bytes(batch.inputs) <= MAX_BATCH_BYTES
        if batch.is_whole:
            with internals.unseen():
                batch.inputs = {name: tensor.clone() for name, tensor in batch.inputs.items()}

    def before_backward(self, step: Step, graph_nodes: list[internals.GraphNode]) -> None:
        """Comes when the step's loss is known, or is on its way."""
        batch, self._current = self._current, None
        if batch is None or batch.step != step.number:
            batch = _Batch(step.number)
        size = next((len(tensor) for tensor in batch.inputs.values() if tensor.dim()), 0)
        found = sample_losses.find(graph_nodes, size) if size else None
        with internals.unseen():
            batch.losses = found.losses if found else None
            if found and found.target is not None:
                batch.inputs["target"] = found.target
                batch.is_whole &= _size_bytes(batch.inputs) <= MAX_BATCH_BYTES
                if batch.is_whole:
                    batch.inputs["target"] = found.target.clone()
            if not batch.is_whole:
                batch.inputs = _worst_samples(batch, size)
        take = self._core.faults.guard(FEATURE, partial(self._take_loss, step, batch))
        if step.loss_arrival:
            step.loss_arrival.then(take)
        else:
            take()

    def take_norm(self, suffix: str, norm: float | None) -> None:
        batch, self._worst = self._worst, None
        if batch and norm is not None and math.isfinite(norm):  # a GradScaler lets gradients overflow on purpose
            self._judge(f"grad_norm{suffix}", norm, batch)

    def begin_step(self) -> None:
        self._current = None

    def forget(self) -> None:
        self._current = self._worst = None

    def _take_loss(self, step: Step, batch: _Batch, _: object = None) -> None:
        if step.loss is not None:
            batch.loss = step.loss
            if self._worst is None or not batch.loss < self._worst.loss:
                self._worst = batch
            self._judge("loss", batch.loss, batch)

    def _judge(self, signal: str, value: float, batch: _Batch) -> None:
        usual = self._detectors[signal].add(value)
        if usual is None or self._spikes >= MAX_SPIKES:
            return
        self._spikes += 1
        row: dict[str, Any] = dict(step=batch.step, signal=signal, value=value, usual=usual, is_kept=self._store(batch))
        losses = None if batch.losses is None else tensors.array_of(batch.losses)
        if losses is not None:
            worst = np.argsort(-np.nan_to_num(losses, nan=np.inf, posinf=np.inf), kind="stable")[:_NAMED_SAMPLES]
            row |= dict(worst_samples=worst.tolist(), worst_loss=float(losses[worst[0]]))
            row["median_loss"] = float(np.sort(losses)[(len(losses) - 1) // 2])
        self._core.rows.add("spikes", row)

    def _store(self, batch: _Batch) -> bool:
        """Returns whether the store has the batch. The host waits for a device here, but at most MAX_BATCHES times."""
        if batch.is_stored or not batch.inputs:
            return batch.is_stored
        if self._stored_batches >= MAX_BATCHES:
            message = f"the batches of {MAX_BATCHES} spikes are stored. run.spikes() lists later ones without theirs."
            self._core.notes.once("many spikes", message)
            return False
        self._stored_batches += 1
        batch.is_stored = True
        for name, tensor in (batch.inputs | dict(sample_loss=batch.losses)).items():
            array = None if tensor is None else tensors.array_of(tensor)
            if array is not None:
                row = dict(step=batch.step, name=name, shape=array.shape, dtype=array.dtype.name)
                self._core.output.add_tensor("batches", row, array)
        if not batch.is_whole:
            message = (
                f"a batch is over {MAX_BATCH_BYTES >> 20} MB, so only some samples are stored at a spike, the worst "
                "first. Their numbers are under 'sample_index'."
            )
            self._core.notes.once("large batch", message)
        return True


def _size_bytes(inputs: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in inputs.values())


def _worst_samples(batch: _Batch, size: int) -> dict[str, Tensor]:
    """Copies of as many samples as fit. Where their losses are not known, these are the first ones."""
    by_sample = {name: tensor for name, tensor in batch.inputs.items() if tensor.shape[:1] == (size,)}
    count = min(MAX_BATCH_BYTES * size // max(_size_bytes(by_sample), 1), size)
    if not count:
        return {}
    index = torch.arange(count) if batch.losses is None else batch.losses.topk(count).indices
    chosen = {name: x.index_select(0, index.to(x.device, non_blocking=not x.is_cpu)) for name, x in by_sample.items()}
    return chosen | dict(sample_index=index)
