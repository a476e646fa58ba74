"""Shape rules that need a memory of earlier steps. A size may change freely; a rank and the batch axis may not."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tracer.checks.alarms import Alarm, Alarms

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
    def __init__(self, alarms: Alarms) -> None:
        self._alarms = alarms
        self._model: HasShapeHistory | None = None
        self._before_any_model = ShapeHistory()
        self._changed_rank: Alarm | None = None
        self._lost_batch: Alarm | None = None
        self.has_alarmed = False
        """One wrong shape makes many, so after a step's first the rest are not reported."""

    def begin_step(self) -> None:
        self._changed_rank = self._lost_batch = None
        self.has_alarmed = False

    def enter_model(self, model: HasShapeHistory) -> None:
        """Until another model is called, shapes are compared with this one's, also in the code around it."""
        if self._model is None:  # the code so far has prepared this model's first batch
            model.shape_history.first_shapes |= self._before_any_model.first_shapes
        self._model = model

    @property
    def _history(self) -> ShapeHistory:
        return self._model.shape_history if self._model else self._before_any_model

    def earlier_rank(self, key: Hashable, shape: Shape) -> Shape | None:
        """The shape that `key` first had, if it had another rank."""
        first = self._history.first_shapes.setdefault(key, shape)
        return first if len(first) != len(shape) else None

    def node_changed_rank(self, before: Shape, now: Shape, accuse: Accuse) -> None:
        """Blames the reshape that began it, if one did."""
        if not self.has_alarmed:
            self._report(self._changed_rank or accuse("rank changed in", _then_and_now(before, now)))

    def reshape_changed_rank(self, before: Shape, now: Shape, accuse: Accuse) -> None:
        if not self._changed_rank and not self.has_alarmed:
            self._changed_rank = accuse("rank changed in", _then_and_now(before, now))

    def reshape(self, key: Hashable, batch: int, source: Shape, result: Shape, accuse: Accuse) -> None:
        before = self._loses_batch(key, batch, result)
        if before is not None and batch in source and not self._lost_batch:
            self._lost_batch = accuse("batch axis lost in", [*_then_and_now(before, result), ("batch", str(batch))])

    def model_output(self, key: Hashable, batch: int, shape: Shape) -> None:
        if self._loses_batch(key, batch, shape) is not None and self._lost_batch and not self.has_alarmed:
            self._report(self._lost_batch, f"the model's output, which has shape {list(shape)}")

    def _loses_batch(self, key: Hashable, batch: int, shape: Shape) -> Shape | None:
        keeps = bool(shape) and shape[0] == batch
        before = self._history.kept_batch.setdefault(key, shape if keeps else None)
        return None if keeps else before

    def _report(self, alarm: Alarm, reached: str | None = None) -> None:
        self.has_alarmed = True
        self._alarms.report(alarm, reached)


def _then_and_now(before: Shape, now: Shape) -> list[tuple[str, str]]:
    return [("shape", f"{list(now)}, and earlier {list(before)}")]
