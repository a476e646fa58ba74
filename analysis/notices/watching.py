"""Finds what is new in a store: alarms, hangs, and runs that have failed or were killed."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from analysis import outcomes
from analysis.info import read_endings
from analysis.notices.message import Event, Notice
from analysis.source import Source, read_files
from analysis.where import Where, read_where
from tracer.protocol import paths
from tracer.protocol.places import Place

_BAD_ENDS = ("failed", "killed")
_MAX_PLACES = 4
_CAUSE = ("kind", "node", "phase", "op", "file", "line")
"""The same for an alarm's later rows, and for its rows from other ranks."""

Row = dict[str, Any]
Attempt = tuple[int, int]
"""A rank, and when it began. A run that is resumed has the same rank again."""


class StoreWatch:
    def __init__(self, store: Path, began_ns: int, stalls: dict[str, list[Any]], log: Callable[[str], None]) -> None:
        """Files that were written by `began_ns` are not news, nor are the `stalls`: each run's ranks and steps."""
        self._store = store
        self._began_ns = began_ns
        self._stalls = stalls
        self._log = log
        self._runs: dict[str, RunWatch] = {}
        self._logged: set[str] = set()

    def look(self) -> list[Notice]:
        notices: list[Notice] = []
        runs = paths.run_ids(self._store)
        self._runs = {run: self._runs[run] for run in runs if run in self._runs}
        for run in runs:
            try:
                if run not in self._runs:
                    source = Source(self._store, run, on_damage=lambda error: self._log_once(str(error)))
                    self._runs[run] = RunWatch(source, self._began_ns, self._stalls.get(run, []))
                for notice in self._runs[run].look():
                    notices.append(notice)
            except Exception as error:  # no single run may stop the notices of the others
                if paths.table_files(self._store, "runs", run):  # or else it has just been deleted
                    self._log_once(f"cannot look for notices in run {run}: {error}")
        return notices

    def _log_once(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            self._log(text)


class RunWatch:
    def __init__(self, source: Source, began_ns: int, stalls: list[Any]) -> None:
        self._source = source
        self._stalls = _with_next_steps(stalls)
        self._causes = set(map(_cause, _rows_before(source, "alarms", began_ns)))
        self._bad_ends = _stored_bad_ends(_rows_before(source, "runs", began_ns))
        self._seen_live: set[Attempt] = set()
        self._is_live = True
        self._files: dict[str, list[paths.StoreFile]] = {}

    def look(self) -> Iterable[Notice]:
        files = {table: self._source.files(table) for table in ("runs", "alarms")}
        if not files["runs"] or (files == self._files and not self._is_live):
            return
        rows = sorted(self._source.read("runs").to_pylist(), key=lambda row: row["time_ns"])
        name = next(filter(None, (row["name"] for row in rows)), None)
        if files["alarms"] != self._files.get("alarms", []):
            yield from self._new_alarms(name)
        endings = read_endings(self._source)
        outcome_of = {(rank, ending["start_ns"]): ending["outcome"] for rank, ending in endings.items()}
        live = {attempt for attempt, outcome in outcome_of.items() if outcome == "live"}
        # A rank without a last row reads as killed. That is news only if it was alive since the daemon began.
        known = self._seen_live | _stored_bad_ends(rows)
        bad_ends = {attempt for attempt, outcome in outcome_of.items() if outcome in _BAD_ENDS and attempt in known}
        if bad_ends and not bad_ends & self._bad_ends:  # when one rank fails, the others follow
            where = read_where(self._source)
            first = min((endings[rank] for rank, _ in bad_ends), key=lambda ending: ending["time_ns"])
            place = next(place for place in where.places if place["rank"] == first["rank"])
            reason = [row["reason"] for row in rows if row["rank"] == first["rank"]][-1]
            yield self._notice(first["outcome"], name, where, place, reason)
        self._bad_ends = bad_ends
        self._seen_live |= live
        if live:
            yield from self._new_hang(name)
        # A rank that reads as killed may only be out of reach, and sends no row of `runs` when it is back.
        self._is_live = bool(live) or paths.names_in(paths.live_dir(self._source.dir, "system", self._source.id)) != []
        self._files = files

    def _new_alarms(self, name: str | None) -> Iterable[Notice]:
        rows = self._source.read("alarms").to_pylist()
        for row in sorted(rows, key=lambda row: (row["step"] or 0, row["time_ns"] or 0)):
            if _cause(row) not in self._causes:
                self._causes.add(_cause(row))
                yield Notice("alarm", self._source.id, name, row["rank"], row["step"], row["message"] or row["kind"])

    def _new_hang(self, name: str | None) -> Iterable[Notice]:
        where = read_where(self._source)
        stalled = [place for place in where.places if place["state"] == "live" and place["is_stalled"]]
        stalls = {(place["rank"], place["step"] or 0) for place in stalled}
        if stalls and not stalls & self._stalls:  # the ranks report a hang at different times
            yield self._notice("hang", name, where, stalled[0] if where.first is None else where.places[0])
        self._stalls |= _with_next_steps(stalls)

    def _notice(self, event: Event, name: str | None, where: Where, place: Place, reason: str | None = None) -> Notice:
        lines = where.lines(_MAX_PLACES)
        if reason and reason != event and not place["error"]:
            lines.append(f"reason: {reason}")
        lines.append(f"next: collector where {self._source.id}")
        return Notice(event, self._source.id, name, place["rank"], place["step"], "\n".join(lines))


def _with_next_steps(stalls: Iterable[tuple[int, int]]) -> set[tuple[int, int]]:
    """A rank that goes on to wait for data has the next step's number, and is still marked as stalled."""
    return {(rank, (step or 0) + more) for rank, step in stalls for more in (0, 1)}


def _cause(alarm: Row) -> tuple[object, ...]:
    return tuple(alarm[column] for column in _CAUSE)


def _rows_before(source: Source, table: str, time_ns: int) -> list[Row]:
    def read() -> list[Row]:
        files = [file.path for file in source.files(table) if file.path.stat().st_mtime_ns <= time_ns]
        return list(read_files(files, table).to_pylist()) if files else []

    return source.retrying(read)


def _stored_bad_ends(rows: list[Row]) -> set[Attempt]:
    """The ranks whose latest row of `runs` says that they have failed or were killed."""
    rows = sorted(rows, key=lambda row: row["time_ns"])
    starts = {row["rank"]: row["time_ns"] for row in rows if row["state"] == "live"}
    latest = {row["rank"]: row for row in rows}
    return {(rank, starts.get(rank, 0)) for rank, row in latest.items() if outcomes.outcome_of(row) in _BAD_ENDS}
