"""Batches that are meant to be random come again."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.silent import SilentRule
from tracer.adapters.torch.op_calls import OpCall
from tracer.adapters.torch.operators import Operator
from tracer.checks.alarms import Place, Violation
from tracer.core.calls import Call

LEAST_ELEMENTS = 16
"""Fewer could be equal by chance."""
MOST_REMEMBERED = 2048
_HASHED_ELEMENTS = 1 << 14
_DRAWS = ("randperm", "randint", "randint_like", "randn", "randn_like", "rand", "rand_like", "normal", "uniform")
_SHUFFLES = {"randperm", "randint", "multinomial", "shuffle", "permutation", "sample", "choice", "choices"}
_SAMPLES = _SHUFFLES | set(_DRAWS) | {"random", "integers", "standard_normal", "randrange", "gauss"}
_SEEDS = {"seed", "manual_seed", "default_rng", "RandomState", "Random"}
_SEED_WORKERS = "Seed each worker's generator from get_worker_info().seed, in a worker_init_fn."


class _Chance(NamedTuple):
    """Something random that went into a batch. It must not come again."""

    digest: int
    place: Place
    what: str
    fix: str = "Seed once, before the loop. Call set_epoch(epoch) on a DistributedSampler in each epoch."


@dataclass
class _Epoch:
    """The first batches of one pass through a DataLoader."""

    digests: list[list[int | None]] = field(default_factory=list)
    samples: int = 0
    is_done: bool = False


class RepeatedData(SilentRule):
    """Equal batches alone prove nothing, since one fixed batch and an unshuffled loader are healthy. So this compares
    what is meant to differ: a loader's workers, the epochs of a shuffling sampler, and draws outside the model."""

    kinds = ("repeated_data",)
    wanted_ops = frozenset(_DRAWS)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._epochs: weakref.WeakKeyDictionary[object, _Epoch] = weakref.WeakKeyDictionary()
        self._seen: weakref.WeakKeyDictionary[Optimizer, dict[int, int]] = weakref.WeakKeyDictionary()
        """The step in which each digest first came. A new optimizer begins a new training, with any seed."""
        self._fetched: list[_Chance | Violation] = []
        self._order: _Chance | None = None
        self._draw: _Chance | None = None
        """These three are from since the last call of a model, which is what tells whether they are for training."""
        self._trained_on: dict[object, _Chance | Violation] = {}

    def after_op(self, op_call: OpCall | None, operator: Operator, args: Any, kwargs: Any, result: Any) -> Found:
        if op_call is None or op_call.parent:
            return ()
        is_order = operator.name == "randperm"
        digest = _digest(result) if is_order or self._draw is None else None
        if digest is not None:
            chance = _Chance(digest, self.place_in_loop("batch", "input"), f"the result of {operator.name}")
            self._order, self._draw = (chance, self._draw) if is_order else (self._order, chance)
        return ()

    def after_fetch(self, iterator: object, batch: object) -> Found:
        epoch = self._epochs.get(iterator) or self._epochs.setdefault(iterator, _Epoch())
        if internals.batches_taken_from(iterator) == 1:  # persistent workers keep their iterator
            epoch = self._epochs[iterator] = _Epoch()
        if epoch.is_done:
            return ()
        parts = [part for _, part in self.context.core.adapters.tensors_in(batch) if isinstance(part, Tensor)][:8]
        epoch.digests.append([_digest(part, least=1) for part in parts])
        had_enough, workers = epoch.samples >= LEAST_ELEMENTS, internals.workers_of(iterator)
        epoch.samples += len(parts[0]) if parts and not parts[0].is_nested and parts[0].dim() else 1
        place = self.place_in_loop("batch", "input")
        has_just_enough = epoch.samples >= LEAST_ELEMENTS and not had_enough
        if has_just_enough and any(map(any, epoch.digests)):
            digest, first = hash(str(epoch.digests)), f"the first {epoch.samples} samples"
            if shuffles(internals.sampler_of(iterator)):
                self._fetched.append(_Chance(digest, place, f"{first} of a shuffled epoch"))
            elif workers and _draws(internals.dataset_of(iterator)):
                self._fetched.append(_Chance(digest, place, f"{first} that the workers drew", _SEED_WORKERS))
        if workers > 1 and len(epoch.digests) == 2 * workers:
            self._fetched += self._compare_workers(epoch.digests, parts, workers, place)
        epoch.is_done = epoch.samples >= LEAST_ELEMENTS and len(epoch.digests) >= 2 * workers
        del self._fetched[:-8]
        return ()

    def before_model(self, call: Call, inputs: list[Tensor]) -> Found:
        found, order, draw = self._fetched, self._order, self._draw
        self._fetched, self._order, self._draw = [], None, None
        module = call.model.ref()
        if not (module is not None and module.training and torch.is_grad_enabled()):
            return ()
        if order and not found:
            found.append(order)
        elif draw and inputs and (batch := _digest(inputs[0])) is not None:
            # A draw may be repeated on purpose, as a fixed projection is. Then the batch is still new.
            found.append(draw._replace(digest=hash((draw.digest, batch)), what=f"{draw.what}, and the batch"))
        for item in found:
            self._trained_on.setdefault(item.place if isinstance(item, _Chance) else None, item)
        return ()

    def after_update(self, optimizer: Optimizer) -> Found:
        found, self._trained_on = self._trained_on, {}
        seen, step = self._seen.setdefault(optimizer, {}), self.context.core.steps.number()
        for item in found.values():
            if seen:
                self.note_checked()
            if isinstance(item, Violation):
                yield item
            elif item.digest in seen:
                details = {
                    "the same": f"{item.what}, as before step {seen[item.digest]}",
                    "fix": item.fix,
                }
                yield self.violation("training data that is meant to be random comes again", item.place, details)
            elif len(seen) < MOST_REMEMBERED:
                seen[item.digest] = step

    def _compare_workers(
        self, digests: list[list[int | None]], parts: list[Tensor], workers: int, place: Place
    ) -> Found:
        """The workers take turns. So with one seed, all batches of a round are equal, and two rounds differ."""
        self.note_checked()
        for part, column in zip(parts, zip(*digests, strict=False), strict=False):
            first, second = set(column[:workers]), set(column[workers:])
            if len(first) == len(second) == 1 and first != second and None not in column and _digest(part):
                details = {
                    "batches": f"the first {workers} hold one {list(part.shape)} tensor, and so do the next {workers}",
                    "fix": f"{_SEED_WORKERS} An IterableDataset must also give each worker its own share.",
                }
                return [self.violation(f"the {workers} workers of a DataLoader give the same data", place, details)]
        return []


def _digest(tensor: Tensor, least: int = LEAST_ELEMENTS) -> int | None:
    """None for a tensor that is on a device, or is so small or so uniform that it could come again by chance."""
    is_at_hand = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if not is_at_hand or tensor.numel() < least or tensors.on_device(tensor) is not None:
        return None
    array = tensors.array_of(tensor)
    if array is None:
        return None
    elements = array.flat[:: array.size // _HASHED_ELEMENTS + 1]
    is_varied = len(np.unique(elements[:: elements.size // 256 + 1])) >= min(4, elements.size)
    return hash(elements.tobytes()) if is_varied else None


def shuffles(sampler: Any) -> bool:
    """A sampler's draws may be NumPy's or Python's, which no op shows. So this looks at what its code calls."""
    while sampler is not None:
        if getattr(sampler, "shuffle", True) and _SHUFFLES & _names_in(sampler, "__iter__"):
            return True
        inner = getattr(sampler, "sampler", None)
        sampler = getattr(sampler, "batch_sampler", None) if inner is None else inner
    return False


def _draws(dataset: object) -> bool:
    """One that seeds a generator for each sample, or may have its augmentation switched off, is meant to repeat."""
    names = _names_in(dataset, "__getitem__") | _names_in(dataset, "__iter__")
    fields = (inspect.getattr_static(dataset, name, True) for name in names)
    has_switch_off = any(isinstance(value, int | float | None) and not value for value in fields)
    return bool(names & _SAMPLES) and not (names & _SEEDS or has_switch_off)


def _names_in(owner: object, method: str) -> set[str]:
    code = getattr(getattr(type(owner), method, None), "__code__", None)
    return set(code.co_names) if code else set()
