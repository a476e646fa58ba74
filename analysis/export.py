"""A run in the Trace Event Format, which Perfetto opens: a process for each rank, and its steps, nodes and alarms."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import pandas as pd

from analysis import progress, spans
from analysis.errors import NotFound
from analysis.run import Run
from analysis.selection import Filters, select

MAX_SPANS = 500_000
"""Unless steps are chosen. This makes about 100 MB, which a browser still opens with ease."""
_CHUNK_ROWS = 25_000
_ALARMS, _STEPS, _NODES = 1, 2, 3
"""Tracks. Perfetto would label 0 the main thread."""
_COUNTERS = {"cpu_percent": "CPU", "rss_bytes": "memory", "device_memory_bytes": "device memory"}

Event = dict[str, Any]


class Trace:
    def __init__(self, run: Run, filters: Filters) -> None:
        self._run, self._filters = run, filters
        self._choice = Filters(steps=filters.get("steps"), rank=filters.get("rank"))
        self._origin_ns = run.info.start_ns
        self._steps = run.steps(**self._choice).dropna(subset=["start_ns", "duration_ns"])
        where, parameters = select(run._source, "timings", filters).for_sql()
        query = f"SELECT step, count(*) AS n, min(start_ns) AS start_ns FROM timings WHERE {where} GROUP BY step"
        timed = run.sql(query, parameters).sort_values("step", ascending=False)
        if self._steps.empty and timed.empty and (asked := {k: v for k, v in self._choice.items() if v is not None}):
            raise NotFound(f"run {run.id} has no step with {' and '.join(f'{k}={v}' for k, v in asked.items())}")
        self._origin_ns = min([self._origin_ns, *self._steps.start_ns.nsmallest(1), *timed.start_ns.nsmallest(1)])
        self._timed = timed[(timed.n.cumsum() - timed.n < MAX_SPANS) | (filters.get("steps") is not None)][::-1]
        self.span_count = int(self._timed.n.sum())
        self.first_step = int(self._timed.step.iloc[0]) if len(self._timed) < len(timed) else None
        """Where the nodes begin, if earlier ones had to be left out."""

    def write(self, file: TextIO) -> None:
        facts = dict(run=self._run.id, name=self._run.name, origin_unix_ns=str(self._origin_ns))
        file.write(f'{{"displayTimeUnit":"ns","otherData":{json.dumps(facts)},"traceEvents":[')
        encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
        for count, event in enumerate(self._events()):
            file.write(f"{',' * bool(count)}\n{encode(event)}")
        file.write("\n]}\n")

    def _events(self) -> Iterator[Event]:
        wanted = self._filters.get("rank")
        for rank in self._run.info.ranks:
            if wanted is None or rank in (wanted if isinstance(wanted, Iterable) else [wanted]):
                yield dict(ph="M", name="process_name", pid=_pid(rank), args=dict(name=f"rank {rank}"))
                yield dict(ph="M", name="process_sort_index", pid=_pid(rank), args=dict(sort_index=rank))
                yield from self._step_events(rank, self._steps[self._steps["rank"] == rank])
                yield from self._node_events(rank)
                yield from self._alarm_events(rank)
                yield from self._system_events(rank)

    def _step_events(self, rank: int, steps: pd.DataFrame) -> Iterator[Event]:
        yield _track_name(rank, _STEPS, "steps")
        rows = steps.sort_values("start_ns").to_dict("records")
        for row, next_ns in zip(rows, [*(row["start_ns"] for row in rows[1:]), math.inf], strict=False):
            start_ns, loss = row["start_ns"], row["loss"]
            facts = dict(step=row["step"], loss=loss if math.isfinite(loss) else None)
            yield self._event("B", rank, _STEPS, start_ns, name=f"step {row['step']}", cat="step", args=facts)
            yield self._event("E", rank, _STEPS, int(min(start_ns + row["duration_ns"], next_ns)))
            if math.isfinite(loss):
                yield self._event("C", rank, _STEPS, start_ns, name="training", args=dict(loss=loss))

    def _node_events(self, rank: int) -> Iterator[Event]:
        nodes = self._run.nodes(rank=rank).dropna(subset="parent")
        ancestors, tracks = spans.ancestry(dict(zip(nodes.node, nodes.parent, strict=True))), spans.Tracks()
        chunks = self._timed.groupby(self._timed.n.cumsum() // _CHUNK_ROWS)
        for _, chunk in progress.each(chunks, f"exporting rank {rank}"):
            rows = self._run.timings(steps=list(chunk.step), rank=rank, nodes=self._filters.get("nodes"))
            for span in spans.spans(rows.itertuples(), ancestors):
                yield from (self._edge(rank, *edge) for edge in tracks.add(span))
        yield from (self._edge(rank, *edge) for edge in tracks.close())
        for number in range(len(tracks)):
            yield _track_name(rank, _NODES + number, "overlapping nodes" if number else "nodes")

    def _edge(self, rank: int, track: int, time_ns: int, span: spans.Span | None) -> Event:
        # Not complete events: a start and a duration are rounded apart, and a child can then outlast its parent.
        if span is None:
            return self._event("E", rank, _NODES + track, time_ns)
        row = span.row
        name = row.node if row.phase == "forward" else f"{row.node} ({row.phase})"
        facts = dict(step=row.step, total_ns=row.total_ns, self_ns=row.self_ns)
        return self._event("B", rank, _NODES + track, time_ns, name=name, cat=row.phase, args=facts)

    def _alarm_events(self, rank: int) -> Iterator[Event]:
        alarms = self._run.alarms(steps=self._choice["steps"], rank=rank).sort_values("time_ns")
        if not alarms.empty:
            yield _track_name(rank, _ALARMS, "alarms")
        for row in alarms.to_dict("records"):
            facts = {name: row[name] for name in ("step", "phase", "count", "message")}
            name = f"{row['kind']} in {row['node']}"
            yield self._event("i", rank, _ALARMS, row["time_ns"], name=name, cat="alarm", s="t", args=facts)

    def _system_events(self, rank: int) -> Iterator[Event]:
        for row in self._run.system(steps=self._choice["steps"], rank=rank).to_dict("records"):
            for column, name in _COUNTERS.items():
                if math.isfinite(row[column]):
                    value = {column.rpartition("_")[2]: row[column]}
                    yield self._event("C", rank, _STEPS, row["time_ns"], name=name, args=value)

    def _event(self, kind: str, rank: int, track: int, time_ns: int, **more: Any) -> Event:
        # From the run's start, as a float cannot hold Unix time to the nanosecond.
        return dict(ph=kind, pid=_pid(rank), tid=_pid(rank) + track, ts=max(time_ns - self._origin_ns, 0) / 1e3, **more)


def _pid(rank: int) -> int:
    """Perfetto takes 0 for the idle task, and a thread's number to be unique among all processes."""
    return 1000 * (rank + 1)


def _track_name(rank: int, track: int, name: str) -> Event:
    return dict(ph="M", name="thread_name", pid=_pid(rank), tid=_pid(rank) + track, args=dict(name=name))
