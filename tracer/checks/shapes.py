"""Shape rules that need a memory of earlier steps. A size may change freely; a rank and the batch axis may not."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tracer.checks.alarms import Alarm, Violation

Shape = Sequence[int]
Accuse = Callable[[str, list[tuple[str, str]]], Alarm]
"""Makes an alarm at a node, from the start of its headline and its details."""


@dataclass
class ShapeHistory:
    """The shapes seen with one model. Another model may have the same names, and run through the same lines."""

    first_shapes: dict[Hashable, Shape] = field(default_factory=dict)
    kept_batch: dict[Hashable, Shape | None] = field(default_factory=dict)
    """For each reshape and model output that has always had the batch as its leading axis, an example."""


class HasShapeHistory(Protocol):
    shape_history: ShapeHistory


class ShapeRules:
    """Compares the shapes of nodes, reshapes and model outputs with those that they had before."""

    def __init__(self) -> None:
        self._model: HasShapeHistory | None = None
        self._before_any_model = ShapeHistory()
        self._changed_rank: Alarm | None = None
        self._lost_batch: Alarm | None = None
        self.batch: int | None = None
        """The leading size of the running model's first input."""
        self.has_alarmed = False
        """One wrong shape makes many, so after a step's first the rest are not reported."""

    def begin_step(self) -> None:
        self._changed_rank = self._lost_batch = None
        self.has_alarmed = False

    def enter_model(self, model: HasShapeHistory, batch: int | None) -> None:
        """Until another model is called, shapes are compared with this one's, also in the code around it."""
        if self._model is None:  # the code so far has prepared this model's first batch
            model.shape_history.first_shapes |= self._before_any_model.first_shapes
        self._model, self.batch = model, batch

    @property
    def _history(self) -> ShapeHistory:
        return self._model.shape_history if self._model else self._before_any_model

    def earlier_rank(self, key: Hashable, shape: Shape) -> Shape | None:
        """The shape that `key` first had, if it had another rank."""
        first = self._history.first_shapes.setdefault(key, shape)
        return first if len(first) != len(shape) else None

    def node_changed_rank(self, before: Shape, now: Shape, accuse: Accuse) -> Iterator[Violation]:
        """Blames the reshape that began it, if one did."""
        if not self.has_alarmed:
            self.has_alarmed = True
            yield Violation(self._changed_rank or accuse("rank changed in", _then_and_now(before, now)))

    def reshape_changed_rank(self, before: Shape, now: Shape, accuse: Accuse) -> None:
        if not self._changed_rank and not self.has_alarmed:
            self._changed_rank = accuse("rank changed in", _then_and_now(before, now))

    def reshape(self, key: Hashable, batch: int, source: Shape, result: Shape, accuse: Accuse) -> None:
        before = self._loses_batch(key, batch, result)
        if before is not None and batch in source and not self._lost_batch:
            self._lost_batch = accuse("batch axis lost in", [*_then_and_now(before, result), ("batch", str(batch))])

    def leave_model(self, key: Hashable, shapes: list[Shape]) -> Iterator[Violation]:
        """Reports the reshape that has lost the batch axis, if an output of the model lacks it too."""
        batch, self.batch = self.batch, None
        if batch is None:
            return
        for index, shape in enumerate(shapes):
            has_lost_it = self._loses_batch((key, len(shapes), index), batch, shape) is not None
            if has_lost_it and self._lost_batch and not self.has_alarmed:
                self.has_alarmed = True
                yield Violation(self._lost_batch, f"the model's output, which has shape {list(shape)}")

    def _loses_batch(self, key: Hashable, batch: int, shape: Shape) -> Shape | None:
        keeps = bool(shape) and shape[0] == batch
        before = self._history.kept_batch.setdefault(key, shape if keeps else None)
        return None if keeps else before


def _then_and_now(before: Shape, now: Shape) -> list[tuple[str, str]]:
    return [("shape", f"{list(now)}, and earlier {list(before)}")]
