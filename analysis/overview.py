"""The facts about a whole run that `collector show`, the report and a notebook all give, in the same words."""

import math
from functools import cached_property
from typing import Any

import pandas as pd

from analysis import causes, costs, timing, training, units
from analysis.info import RunInfo
from analysis.selection import Filters
from analysis.source import Source
from analysis.where import Where, memory_before_kill, memory_errors, read_where
from tracer.protocol.places import listed_ranks

_STEPS = """
    SELECT count(DISTINCT step) AS count, median(duration_ns) AS median_ns,
        arg_min(loss, step) AS first_loss, arg_max(loss, step) AS last_loss,
        count(DISTINCT step) FILTER (level > 0) AS recorded,
        coalesce(sum(dropped_rows), 0)::BIGINT AS dropped_rows,
        coalesce(sum(skipped_tensors), 0)::BIGINT AS skipped_tensors
    FROM steps
"""
_MOST_PLACES = 8
_STEP_PARTS = dict(
    data_ns="waiting for data",
    forward_ns="forward pass",
    between_passes_ns="between the passes (the loss)",
    backward_ns="backward pass",
    after_backward_ns="after backward (the optimizer)",
    tracing_ns="tracing",
)
_MEMORY = dict(
    parameter_bytes="parameters",
    gradient_bytes="gradients",
    optimizer_state_bytes="optimizer state",
    saved_bytes="saved for the backward pass",
)


class Overview:
    """Each part is read when it is first needed."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def steps(self) -> pd.DataFrame:
        """One row. Its losses are those of single steps."""
        return self._source.sql(_STEPS)

    @cached_property
    def losses(self) -> pd.DataFrame:
        return training.summary(self._source)

    @cached_property
    def kinds(self) -> pd.DataFrame:
        return training.kinds(self._source)

    @cached_property
    def scalars(self) -> pd.DataFrame:
        return training.last_scalars(self._source)

    @cached_property
    def costs(self) -> pd.DataFrame:
        return costs.by_node(self._source)

    @cached_property
    def cost_totals(self) -> dict[str, Any] | None:
        return costs.totals(self._source, self.costs)

    @cached_property
    def timings(self) -> dict[str, pd.DataFrame]:
        """A timing summary for each kind of step that has one, with `flops_per_s` if the run has costs."""
        found = {}
        for kind in self.kinds.kind if len(self.kinds) > 1 else [None]:
            times = timing.timing_summary(self._source, Filters(during=kind), without_warm_up=True)
            name = kind or next(iter(self.kinds.kind), "training")
            if len(times):
                found[name] = times.merge(costs.rates(self._source, name), how="left") if len(self.costs) else times
        return found

    @cached_property
    def step_parts(self) -> dict[str, float]:
        return timing.step_parts(self._source)

    @cached_property
    def where(self) -> Where:
        return read_where(self._source)

    @cached_property
    def alarms(self) -> pd.DataFrame:
        return causes.alarms(self._source, self.where.first)

    @cached_property
    def notes(self) -> pd.DataFrame:
        return causes.notes(self._source)

    @cached_property
    def memory_errors(self) -> list[list[tuple[str, str]]]:
        return memory_errors(self._source)

    def trouble_lines(self) -> list[str]:
        """Where the ranks are or were, if the run hangs or has not completed, and the memory of a killed rank."""
        if not self.where.has_trouble or all(place["phase"] is None for place in self.where.places):
            return []
        killed = [place for place in self.where.places if place["state"] == "killed"][:1]
        memory = (memory_before_kill(self._source, place) for place in killed)
        return [*self.where.lines(_MOST_PLACES), *filter(None, memory)]

    def on_ranks(self, ranks: Any) -> str:
        """Such as " on rank 1", for a rank or a list of them. It is empty in a run of one rank."""
        listed = [ranks] if pd.api.types.is_scalar(ranks) else list(ranks)
        known = [int(rank) for rank in listed if not pd.isna(rank)]
        return "" if len(self.where.places) < 2 else f" on {listed_ranks(known)}" if known else " over all ranks"

    def loss_lines(self) -> list[str]:
        """Such as "10 updates of 3 steps: loss 5.9 to 5.04, and 1.97 to 1.68 for one step". There is none where each
        step is an update of the only model, since the steps then say all."""
        steps, lines = self.steps.iloc[0], []
        for row in self.losses.to_dict("records"):
            is_named = isinstance(row["trains"], str)
            if not is_named and row["updates"] == steps["count"]:
                continue
            line = f"{row['trains']}: " * is_named + f"{row['updates']:,} update{'s' * (row['updates'] > 1)}"
            line += f" of {row['micro_batches']:,} steps" * (row["micro_batches"] > 1)
            if loss := loss_range(row):
                line += f", {loss}"
                if row["micro_batches"] > 1 and not is_named:
                    line += f" for a whole update, and {steps.first_loss:.4g} to {steps.last_loss:.4g} for one step"
            lines.append(line)
        return lines

    def scaler_lines(self) -> list[str]:
        skipped = training.skipped_updates(self._source)
        text = f"the GradScaler skipped {skipped:,} update{'s' * (skipped > 1)}, whose gradients had an Inf or a NaN"
        return [text] if skipped else []

    def step_part_rows(self) -> list[tuple[str, float, float]]:
        """Each part of a training step in words, with its share of the step and its mean time in nanoseconds."""
        whole_ns = sum(self.step_parts.values())
        return [(_STEP_PARTS[part], time_ns / whole_ns, time_ns) for part, time_ns in self.step_parts.items()]

    def cost_lines(self) -> list[str]:
        totals = self.cost_totals
        if totals is None:
            return []
        sizes = [f"{words} {units.size(totals[name])}" for name, words in _MEMORY.items() if name in totals]
        lines = [f"memory: {', '.join(sizes)}"]
        if "step_flops" in totals:
            lines.append(
                f"a step has {units.flops(totals['step_flops'])}, done at {units.flops(totals['flops_per_s'])}/s"
            )
        return lines


def ending_of(info: RunInfo) -> str:
    """Such as "crashed (ValueError), outcome: failed"."""
    reason = f" ({info.reason})" if info.reason not in (None, "", info.outcome) else ""
    return f"{info.state}{reason}" + f", outcome: {info.outcome}" * (info.outcome != "live")


def loss_range(row: Any) -> str:
    """Empty if there is no loss."""
    first, last = row["first_loss"], row["last_loss"]
    return "" if math.isnan(first) and math.isnan(last) else f"loss {first:.4g} to {last:.4g}"
