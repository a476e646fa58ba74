"""The summaries of a run that several findings share. Each is one query, made when it is first needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from analysis.source import Source

MIN_STEPS = 5
"""Fewer steps cannot show that something never happens."""


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    evidence: str
    next_step: str
    node: str | None = None
    step: int | None = None
    rank: int | None = None


class Survey:
    def __init__(self, source: Source) -> None:
        self.source = source

    def rows(self, query: str, **parameters: Any) -> list[Any]:
        return list(self.source.sql(query, parameters).itertuples())

    @cached_property
    def nodes(self) -> pd.DataFrame:
        query = """
            SELECT node, any_value(kind) AS kind, lower(any_value(op)) AS op, any_value(parent) AS parent,
                coalesce(bool_or(trainable), false) AS trainable, any_value(module) AS module
            FROM nodes GROUP BY node
        """
        nodes = self.source.sql(query).set_index("node")
        paths = zip(nodes.parent.where(nodes.kind == "parameter"), nodes.module, strict=True)
        models = [owner.removesuffix(f".{module}") if isinstance(owner, str) else None for owner, module in paths]
        return nodes.assign(model=pd.Series(models, nodes.index, object))

    @cached_property
    def steps(self) -> pd.DataFrame:
        """For each training step and rank: the loss, the largest parameter gradient, and whether all is finite."""
        query = """
            WITH gradients AS (
                SELECT step, rank, max(rms) FILTER (isfinite(rms)) AS gradient, sum(nan_count + inf_count) AS bad
                FROM values
                WHERE phase = 'backward' AND node IN (SELECT node FROM nodes WHERE kind = 'parameter') GROUP BY ALL
            )
            SELECT step, rank, train_step, loss, gradient, updates, level >= 1000 AS has_values,
                coalesce(NOT isfinite(loss), false) AS bad_loss,
                coalesce(bad > 0 AND loss_scale IS NULL, false) AS bad_gradient  -- a scaler overflows on purpose
            FROM steps LEFT JOIN gradients USING (step, rank) WHERE train_step IS NOT NULL ORDER BY step, rank
        """
        return self.source.sql(query)

    @cached_property
    def sound_steps(self) -> pd.DataFrame:
        """The training steps with values, but for those that a NaN has ruined."""
        steps = self.steps
        return steps[steps.has_values & ~steps.bad_loss & ~steps.bad_gradient].drop_duplicates("step")

    @cached_property
    def late_step(self) -> int:
        """Where the last quarter begins. What has cured itself by then, as after a warm-up, is no finding."""
        numbers = self.sound_steps.step
        return int(numbers.iloc[-max(len(numbers) // 4, min(len(numbers), 3))]) if len(numbers) else 0

    @cached_property
    def tensors(self) -> pd.DataFrame:
        """For each node, its first output (`forward`) and that output's gradient (`backward`) over `sound_steps`."""
        query = """
            WITH by_rank AS (
                SELECT node, phase, count(*) AS count, avg(position) AS position, max(rms) AS rms,
                    (max(fingerprint) - min(fingerprint)) / sqrt(max(numel))
                        + (max(abs_sum) - min(abs_sum)) / max(numel) AS movement,
                    max(rms) FILTER (step >= $late) AS late_rms,
                    max("max") FILTER (step >= $late) AS late_max,
                    avg(mean) FILTER (step >= $late) AS late_mean,
                    avg(rms * rms) FILTER (step >= $late) AS late_square,
                    avg(zero_count / numel) FILTER (step >= $late) AS late_zeros
                FROM values
                WHERE output = 0 AND numel > 0 AND isfinite(rms) AND step IN (SELECT unnest($steps))
                GROUP BY node, phase, rank
            )
            SELECT node, phase, max(COLUMNS(['count', 'rms', 'movement', 'late_rms', 'late_max'])),
                avg(COLUMNS(['position', 'late_mean', 'late_square', 'late_zeros']))
            FROM by_rank GROUP BY node, phase
        """
        rows = self.source.sql(query, dict(late=self.late_step, steps=self.sound_steps.step.tolist()))
        forward, backward = (
            rows[rows.phase == phase].set_index("node").drop(columns="phase") for phase in ("forward", "backward")
        )
        return forward.join(backward.add_prefix("gradient_")).join(self.nodes, how="inner").sort_values("position")

    @cached_property
    def parameters(self) -> pd.DataFrame:
        return self.tensors[self.tensors.kind == "parameter"]


def subject(names: Sequence[str], noun: str) -> str:
    """The first name, and a count of the rest."""
    more = len(names) - 1
    return f"{names[0]} and {more:,} more {noun}{'s' * (more > 1)}" if more else names[0]


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + f" and {len(names) - 6:,} more" * (len(names) > 6)
