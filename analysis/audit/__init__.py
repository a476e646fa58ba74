"""Searches the graph records of past runs for known bugs. It needs no framework."""

import fnmatch
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from packaging.version import InvalidVersion, Version

from analysis.audit.advisories import Advisory
from analysis.audit.conditions import Answer, Expression, meets
from analysis.errors import NotFound
from analysis.source import Source
from tracer.protocol import paths
from tracer.protocol.tables import FORMAT_VERSION, TABLES

VERDICTS = ("affected", "possibly affected", "unknown", "clear")
Row = dict[str, Any]


@dataclass(frozen=True)
class Hit:
    verdict: str
    advisory: str
    summary: str
    link: str
    function: str
    rank: int
    event: int | None
    """Its position in `rewrites`; None for an advisory about an op."""
    what: str
    file: str | None
    line: int | None


@dataclass
class Audit:
    id: str
    dir: Path
    name: str | None = None
    hits: list[Hit] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """What keeps the run from being clear."""

    @property
    def verdict(self) -> str:
        verdicts = [hit.verdict for hit in self.hits] + ["unknown"] * bool(self.unknown)
        return min(verdicts, key=VERDICTS.index, default="clear")


def find_runs(directories: Iterable[Path]) -> tuple[list[list[Source]], list[str]]:
    """Each run with all its copies, and the directories that could not be read."""
    copies: dict[str, dict[Path, Source]] = defaultdict(dict)
    errors: list[OSError] = []
    visited = set()
    for directory in directories:
        if not directory.is_dir():
            raise NotFound(f"there is no directory {directory}")
        for folder, children, _ in os.walk(directory, onerror=errors.append, followlinks=True):
            if (store := Path(folder).resolve()) in visited:
                children.clear()
                continue
            visited.add(store)
            if "runs" in children or "graphs" in children or "_live" in children:
                recorded = [name[4:] for name in paths.names_in(store / "graphs") if name.startswith("run=")]
                for run in (runs := {*paths.run_ids(store), *recorded}):
                    copies[run][store] = Source(store, run)
                if runs and "_live" in children:
                    children.remove("_live")
            children[:] = [name for name in children if not name.startswith("run=") and name != ".git"]
    return [list(copies[run].values()) for run in sorted(copies)], [f"{e.filename}: {e.strerror}" for e in errors]


def audit(copies: list[Source], advisories: list[Advisory]) -> Audit:
    """A job keeps its records beside its results and in the daemon's store. A copy that has them speaks for it."""
    audits = [_audit(source, advisories) for source in copies]
    return min(audits, key=lambda found: (not found.hits, bool(found.unknown), VERDICTS.index(found.verdict)))


def _audit(source: Source, advisories: list[Advisory]) -> Audit:
    result = Audit(source.id, source.dir)
    try:
        for row in _read(source, "runs", ["name", "format_version"]):
            result.name = result.name or row["name"]
            if row["format_version"] > FORMAT_VERSION:
                raise ValueError("it has a newer format than this nodetrace reads")
        _search(source, advisories, result)
        if any(row["topic"] == "fault in graph recording" for row in _read(source, "notes", ["topic"])):
            result.unknown.append("an error in the tracer switched its graph recording off")
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        result.unknown.append(f"its record cannot be read: {error}")
    return result


def _search(source: Source, advisories: list[Advisory], result: Audit) -> None:
    about_ops = any(advisory.op for advisory in advisories)
    columns = (
        list(TABLES["graphs"].columns) if about_ops else ["rank", "graph", "stage", "linker", "versions", "events"]
    )
    functions = _by_function(_read(source, "graphs", columns, first_rows_only=not about_ops))
    if not functions:
        result.unknown.append("it has no graph record")
        return
    names = [advisory.rewrite for advisory in advisories if advisory.rewrite]
    counts, events = _events(source, names)
    for (rank, function), rows in functions.items():
        if not any(row["stage"] == "before" for row in rows):
            result.unknown.append(f"{function} was compiled before recording began, so its rewrites are unknown")
        elif not any(row["stage"] == "after" for row in rows):
            result.unknown.append(f"the graph of {function} after {rows[0]['linker']} compiled it is not recorded")
        elif counts[rank, function] < rows[0]["events"]:
            result.unknown.append(f"some rewrite events of {function} are missing")
        versions = dict(version.split("==", 1) for version in rows[0]["versions"])
        for advisory in advisories:
            if not (applies := _applies(advisory, versions)):
                continue
            for expression, event, what, row in _candidates(advisory, rows, events[rank, function]):
                if answer := min(applies, meets(expression, advisory.when), Answer.YES - advisory.depends_on_values):
                    facts = advisory.id, advisory.summary, advisory.link, function, rank, event, what
                    result.hits.append(Hit(VERDICTS[Answer.YES - answer], *facts, row["file"], row["line"]))
    # Worker processes run the same functions.
    unique = {(hit.advisory, hit.function, hit.event, hit.what, hit.line): hit for hit in reversed(result.hits)}
    result.hits, result.unknown = list(unique.values())[::-1], list(dict.fromkeys(result.unknown))


def _applies(advisory: Advisory, versions: dict[str, str]) -> Answer:
    if advisory.package not in versions:
        return Answer.NO
    try:
        version = Version(versions[advisory.package])
    except InvalidVersion:
        return Answer.MAYBE
    if version.release[:1] == (0,) and version.local:  # a checkout without tags
        return Answer.MAYBE
    return Answer.YES if version in advisory.versions else Answer.NO


def _candidates(advisory: Advisory, rows: list[Row], events: list[Row]) -> Iterator[tuple[Expression, Any, str, Row]]:
    for event in events:
        if advisory.rewrite and _is_named(event["rewrite"], advisory.rewrite):
            what = f"{event['rewrite']}: {event['old']} -> {event['new']}"
            yield json.loads(event["replaced"]), event["position"], what, event
    nodes = {(row["stage"], str(row["position"])): row for row in rows} if advisory.op else {}

    def expression(stage: str, place: str, depth: int) -> Expression:
        position, _, output = place.partition(".")
        row = nodes[stage, position]
        inputs = [expression(stage, part, depth - 1) for part in row["inputs"]] if depth else []
        kind = row["outputs"][int(output or 0)] if row["outputs"] else ""
        return dict(op=row["op"], type=kind, value=row["value"], signature=row["signature"], inputs=inputs)

    for (stage, position), row in nodes.items():
        if advisory.op and row["op"].replace("_", "") == advisory.op.lower().replace("_", ""):
            yield expression(stage, position, 3), None, f"{row['signature']} at {position} {stage} rewriting", row


def _events(source: Source, names: list[str]) -> tuple[dict[Any, int], dict[Any, list[Row]]]:
    """How many each function has, and those of the named rewrites."""
    counts: dict[Any, int] = defaultdict(int)
    found: list[Row] = []
    for table in _tables(source, "rewrites", None):
        keys = zip(table["rank"].to_pylist(), table["graph"].to_pylist(), strict=True)
        for key in keys:
            counts[key] += 1
        fired = pc.unique(table["rewrite"]).to_pylist()
        wanted = [rewrite for rewrite in fired if any(_is_named(rewrite, name) for name in names)]
        found += table.filter(pc.is_in(table["rewrite"], pa.array(wanted, pa.string()))).to_pylist()
    return counts, _by_function(found)


def _is_named(rewrite: str, glob: str) -> bool:
    return rewrite == glob or fnmatch.fnmatchcase(rewrite, glob)  # a name may have brackets of its own


def _by_function(rows: list[Row]) -> dict[Any, list[Row]]:
    functions = defaultdict(list)
    for row in rows:
        functions[row["rank"], row["graph"]].append(row)
    return functions


def _read(source: Source, table: str, columns: list[str], first_rows_only: bool = False) -> list[Row]:
    rows = []
    for part in _tables(source, table, [*columns, "position"] if first_rows_only else columns):
        rows += (part.filter(pc.equal(part["position"], 0)) if first_rows_only else part).to_pylist()
    return rows


def _tables(source: Source, table: str, columns: list[str] | None) -> list[pa.Table]:
    """The files are small and many, so Arrow's datasets and threads would cost more than they save."""

    def read(path: Path) -> pa.Table:
        with pq.ParquetFile(path) as file:
            return file.read(columns, use_threads=False)

    return source.retrying(lambda: [read(file.path) for file in source.files(table)])
