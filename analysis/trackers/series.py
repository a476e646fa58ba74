"""Turns rows of the store into named series, which are the same for each tracker."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from numpy.typing import NDArray

from analysis.source import Source
from analysis.trackers.choice import Choice, Defaults
from analysis.trackers.keys import Keys
from analysis.trackers.tracker import Batch, Histogram, Text
from analysis.training import LOSSES

TURNS = "turns"
"""The table `steps` once more, for a run whose optimizers take turns. That shows only after their first steps."""
_TENSOR = ["step", "rank", "node", "phase", "output"]
FEEDS = {
    "steps": ("steps", ["step", "rank", "loss", "duration_ns", "trains"]),
    TURNS: ("steps", ["step", "rank"]),
    "scalars": ("scalars", ["step", "rank", "name", "value"]),
    "values": ("values", [*_TENSOR, "rms", "nan_count", "inf_count"]),
    "timings": ("timings", ["step", "rank", "node", "phase", "total_ns"]),
    "updates": ("updates", ["step", "rank", "node", "ratio"]),
    "histograms": ("histograms", [*_TENSOR, "lowest", "counts"]),
    "alarms": ("alarms", ["step", "rank", "alarm_id", "kind", "count", "message"]),
}
"""What an export reads: for each feed, its table and columns."""
_OWN, _LOGGED = "own", "logged"


class Series:
    def __init__(self, source: Source, choice: Choice, defaults: Defaults, keys: Keys) -> None:
        self._source = source
        self._choice = choice
        self._defaults = defaults
        self._keys = keys
        for name in ("loss", "step_ms"):  # before a scalar of the program's can take them
            keys.of(_OWN, name)

    def batch(self, rows: dict[str, pa.Table], number: int, is_repeat: bool) -> Batch:
        """`rows` has the new rows of each feed."""
        scalars = pd.concat([*self._of_run(rows), *self._of_nodes(rows)]).sort_values("step", kind="stable")
        histograms = self._nodes_rows(rows["histograms"])
        histograms = histograms[histograms.counts.map(len) > 0]  # a tensor of zeros has no exponents
        histograms = histograms.assign(key=self._keys_of(histograms, _tensor_names(histograms, "log2_abs")))
        alarms = rows["alarms"].filter(self._choice.of_alarms()).to_pandas()
        names = [f"alarms/{kind}_{alarm_id}" for kind, alarm_id in zip(alarms.kind, alarms.alarm_id, strict=True)]
        alarms = alarms.assign(key=self._keys_of(alarms, names))
        scalars, histograms, alarms = self._with_times(scalars, histograms, alarms)
        return Batch(
            number,
            scalars[["key", "step", "time_ns", "value"]],
            [
                Histogram(key, step, time_ns, list(range(lowest, lowest + len(counts) + 1)), counts.tolist())
                for key, step, time_ns, lowest, counts in _columns(histograms, "lowest", "counts")
            ],
            [
                Text(key, step, time_ns, message + f"\n  Seen in {count:,} steps so far." * (count > 1))
                for key, step, time_ns, message, count in _columns(alarms.fillna(dict(message="")), "message", "count")
            ],
            is_repeat,
        )

    def _of_run(self, rows: dict[str, pa.Table]) -> Iterator[pd.DataFrame]:
        chosen = self._choice.of_scalars()
        # In pandas, a step without a loss would look like one whose loss is NaN.
        losses = rows["steps"].filter(chosen & ds.field("loss").is_valid()).to_pandas()
        yield self._points(losses, ["loss"] * len(losses), losses.loss)
        steps = rows["steps"].filter(chosen & ds.field("duration_ns").is_valid()).to_pandas()
        yield self._points(steps, ["step_ms"] * len(steps), steps.duration_ns / 1e6)
        if len(turns := rows[TURNS].filter(chosen)):
            query = f"""
                SELECT step, rank, trains, loss FROM {LOSSES} SEMI JOIN turns USING (step, rank)
                WHERE trains IS NOT NULL AND loss IS NOT NULL ORDER BY step, rank
            """
            updates = self._source.sql(query, turns=turns.to_pandas())
            yield self._points(updates, [f"losses/{name}" for name in updates.trains], updates.loss)
        logged = rows["scalars"].filter(chosen).to_pandas()
        yield self._points(logged, list(logged.name), logged.value, _LOGGED)

    def _of_nodes(self, rows: dict[str, pa.Table]) -> Iterator[pd.DataFrame]:
        values = self._nodes_rows(rows["values"])
        sizes = self._thinned(values)
        yield self._points(sizes, _tensor_names(sizes, "rms"), sizes.rms)
        faults = values[values.nan_count + values.inf_count > 0]  # `rms` covers only the finite elements
        yield self._points(faults, _tensor_names(faults, "not_finite"), faults.nan_count + faults.inf_count)
        times = self._thinned(self._nodes_rows(rows["timings"]))
        names = [f"{node}/{phase}_ms" for node, phase in zip(times.node, times.phase, strict=True)]
        yield self._points(times, names, times.total_ns / 1e6)
        updates = self._thinned(self._nodes_rows(rows["updates"]))
        yield self._points(updates, [f"{node}/update_ratio" for node in updates.node], updates.ratio)

    def _nodes_rows(self, rows: pa.Table) -> pd.DataFrame:
        return pd.DataFrame(rows.filter(self._choice.of_nodes(rows["node"].unique().to_pylist())).to_pandas())

    def _thinned(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[(rows.step % self._defaults.stride == 0) | (rows.step > self._defaults.thinned_until)]

    def _points(self, rows: pd.DataFrame, names: list[str], values: pd.Series, origin: str = _OWN) -> pd.DataFrame:
        keys = np.array(self._keys_of(rows, names, origin), object)
        return pd.DataFrame(dict(key=keys, step=rows.step.to_numpy(np.int64), value=values.to_numpy(float)))

    def _keys_of(self, rows: pd.DataFrame, names: list[str], origin: str = _OWN) -> list[str]:
        series = list(zip(rows["rank"].tolist(), names, strict=True))
        keys = {}
        # A name that the tracker takes as it is has the first claim to it.
        for rank, name in sorted(set(series), key=lambda own: (self._keys.clean(own[1]) != own[1], own)):
            if rank == self._defaults.main_rank:
                keys[rank, name] = self._keys.of(origin, name)
            else:
                keys[rank, name] = self._keys.of(f"{origin} of rank {rank}", f"rank{rank}/{name}")
        return [keys[own] for own in series]

    def _with_times(self, *frames: pd.DataFrame) -> list[pd.DataFrame]:
        """Adds `time_ns`, when each row's step began. A step whose own row has not come yet counts as beginning now."""
        steps: NDArray[np.int64] = np.concatenate([frame.step.to_numpy(np.int64) for frame in frames])
        starts: dict[int, int] = {}
        if len(steps):
            within = (ds.field("step") >= steps.min()) & (ds.field("step") <= steps.max())
            rows = self._source.read("steps", within & ds.field("start_ns").is_valid(), ["step", "start_ns"])
            starts = rows.to_pandas().groupby("step").start_ns.min().to_dict()
        now_ns = time.time_ns()
        return [frame.assign(time_ns=[starts.get(step, now_ns) for step in frame.step.tolist()]) for frame in frames]


def _tensor_names(rows: pd.DataFrame, statistic: str) -> list[str]:
    """Such as `Net.head/rms`, or `Net.lstm/grad_rms.1` for the gradient of a second output."""
    return [
        f"{node}/{'grad_' * (phase == 'backward')}{statistic}{f'.{output}' if output else ''}"
        for node, phase, output in zip(rows.node.tolist(), rows.phase.tolist(), rows.output.tolist(), strict=True)
    ]


def _columns(rows: pd.DataFrame, *names: str) -> Iterator[tuple[Any, ...]]:
    """Each row's key, step, time and these columns, in the order of the steps."""
    rows = rows.sort_values("step", kind="stable")
    return zip(*(rows[name].tolist() for name in ("key", "step", "time_ns", *names)), strict=True)
