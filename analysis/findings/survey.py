"""The summaries of a run that several findings share. Each is one query, made when it is first needed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from analysis.source import Source

MIN_STEPS = 5
"""Fewer steps cannot show that something never happens."""
_MAX_LISTED = 24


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

    def onset(self, is_faulty: str, nodes: Iterable[str], phase: str = "forward") -> int:
        """The step in which the first of the nodes took on its fault. `is_faulty` is SQL on a row of `values`."""
        query = f"""
            SELECT step, bool_or(is_faulty) AS is_faulty FROM (
                SELECT step, node, bool_and({is_faulty}) AS is_faulty FROM values JOIN nodes_at_fault USING (node)
                WHERE phase = $phase AND output = 0 AND numel > 0 GROUP BY ALL
            ) GROUP BY step
        """
        chosen = self.nodes.loc[list(nodes), ["op"]].rename_axis("node").reset_index()
        return self.onset_of(self.source.sql(query, dict(phase=phase), nodes_at_fault=chosen))

    def onset_of(self, steps: pd.DataFrame) -> int:
        """The `step` that best divides those with `is_faulty` from the earlier ones, so an odd batch moves nothing."""
        backwards = steps[steps.step.isin(self.sound_steps.step)].sort_values("step", ascending=False)
        lead = np.where(backwards.is_faulty.fillna(False), 1, -1).cumsum()
        return int(backwards.step.iloc[lead.argmax()]) if lead.max(initial=0) > 0 else self.late_step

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
    def closing_step(self) -> int:
        """Where the last tenth begins."""
        numbers = self.sound_steps.step
        return int(numbers.iloc[-max(len(numbers) // 10, min(len(numbers), MIN_STEPS))]) if len(numbers) else 0

    @cached_property
    def tensors(self) -> pd.DataFrame:
        """For each node, its first output (`forward`) and that output's gradient (`backward`) over `sound_steps`."""
        query = f"""
            WITH by_rank AS (
                SELECT node, phase, count(*) AS count, avg(position) AS position, max(rms) AS rms,
                    {_movement("true")} AS movement,
                    {_movement("step >= $closing")} AS closing_movement,
                    max(rms) FILTER (step >= $closing) AS closing_rms,
                    max(rms) FILTER (step >= $late) AS late_rms,
                    max("max") FILTER (step >= $late) AS late_max,
                    avg(mean) FILTER (step >= $late) AS late_mean,
                    avg(rms * rms) FILTER (step >= $late) AS late_square,
                    avg(zero_count / numel) FILTER (step >= $late) AS late_zeros
                FROM values
                WHERE output = 0 AND numel > 0 AND isfinite(rms) AND step IN (SELECT unnest($steps))
                GROUP BY node, phase, rank
            )
            SELECT node, phase,
                max(COLUMNS(['count', 'rms', 'movement', 'closing_movement', 'closing_rms', 'late_rms', 'late_max'])),
                avg(COLUMNS(['position', 'late_mean', 'late_square', 'late_zeros']))
            FROM by_rank GROUP BY node, phase
        """
        steps = self.sound_steps.step.tolist()
        rows = self.source.sql(query, dict(late=self.late_step, closing=self.closing_step, steps=steps))
        forward, backward = (
            rows[rows.phase == phase].set_index("node").drop(columns="phase") for phase in ("forward", "backward")
        )
        return forward.join(backward.add_prefix("gradient_")).join(self.nodes, how="inner").sort_values("position")

    @cached_property
    def parameters(self) -> pd.DataFrame:
        return self.tensors[self.tensors.kind == "parameter"]


def _movement(condition: str) -> str:
    """SQL for about how far an element of a tensor has moved, over the rows that meet the condition."""
    fingerprints, sums = (
        f"max({column}) FILTER ({condition}) - min({column}) FILTER ({condition})"
        for column in ("fingerprint", "abs_sum")
    )
    return f"({fingerprints}) / sqrt(max(numel)) + ({sums}) / max(numel)"


def subject(names: Sequence[str], noun: str) -> str:
    """The first name, and a count of the rest."""
    more = len(names) - 1
    return f"{names[0]} and {more:,} more {noun}{'s' * (more > 1)}" if more else names[0]


def listed(names: Sequence[str]) -> str:
    if (more := len(names) - _MAX_LISTED) > 0:
        return f"{', '.join(names[:_MAX_LISTED])} and {more:,} more, up to {names[-1]}"
    return ", ".join(names)
