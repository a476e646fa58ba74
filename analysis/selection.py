"""The filters `steps`, `updates`, `during`, `nodes`, `phase` and `rank`, for Arrow and for SQL."""

import operator
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypedDict

import pyarrow.dataset as ds

from analysis.errors import NotFound, near
from analysis.info import read_info
from analysis.source import Source
from analysis.training import NUMBERED_STEPS
from tracer.protocol import globs
from tracer.protocol.tables import PHASES, STEP_KINDS, TABLES

_LARGEST = dict(step=(1 << 63) - 1, update=(1 << 63) - 1, rank=(1 << 31) - 1)
"""What the columns can hold."""
_MAX_LISTED = 10_000_000


class Filters(TypedDict, total=False):
    steps: int | slice | Iterable[int] | None
    updates: int | slice | Iterable[int] | None
    during: str | None
    nodes: str | Iterable[str] | None
    phase: str | None
    rank: int | Iterable[int] | None


@dataclass
class Selection:
    bounds: dict[str, tuple[int, int]]
    """Inclusive. Parquet's statistics skip most of a run by these."""
    choices: dict[str, list[Any]]
    steps_of_ranks: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """Some ranks, and the steps that are chosen on them. Where only one rank validates, the ranks' steps differ."""

    def for_arrow(self) -> Any:
        tests = [(ds.field(name) >= low) & (ds.field(name) <= high) for name, (low, high) in self.bounds.items()]
        tests += [ds.field(name).isin(items) if items else ds.scalar(False) for name, items in self.choices.items()]
        groups = [ds.field("rank").isin(ranks) & ds.field("step").isin(steps) for ranks, steps in self.steps_of_ranks]
        tests += [reduce(operator.or_, groups)] if groups else []
        return reduce(operator.and_, tests) if tests else None

    def for_sql(self) -> tuple[str, dict[str, Any]]:
        """A condition, and its parameters."""
        tests = [f'"{name}" BETWEEN {low} AND {high}' for name, (low, high) in self.bounds.items()]
        tests += [f'"{name}" IN (SELECT unnest(${name}))' for name in self.choices]
        groups, parameters = [], dict(self.choices)
        for at, (ranks, steps) in enumerate(self.steps_of_ranks):
            groups.append(f"rank IN (SELECT unnest($ranks_{at})) AND step IN (SELECT unnest($steps_{at}))")
            parameters |= {f"ranks_{at}": ranks, f"steps_{at}": steps}
        tests += [f"({' OR '.join(groups)})"] if groups else []
        return " AND ".join(tests) or "true", parameters


def select(source: Source, table: str, filters: Filters) -> Selection:
    selection, of_steps = Selection({}, {}), Selection({}, {})
    for name, value in dict(filters).items():
        column = dict(steps="step", updates="step", during="step", nodes="node", phase="phase", rank="rank").get(name)
        if column is None:
            raise TypeError(f"{name!r} is not a filter. The filters are steps, nodes, phase, rank, updates and during")
        if value is None:
            continue
        if column not in TABLES[table].columns:
            raise TypeError(f"the table `{table}` has no {column} to filter by")
        if name == "updates":
            _add_numbers(of_steps, "update", name, value)
        elif name == "during":
            if value not in STEP_KINDS:
                raise ValueError(f"during must be {' or '.join(map(repr, STEP_KINDS))}, not {value!r:.100}")
            of_steps.choices["kind"] = [value]
        elif column == "node":
            selection.choices[column] = _node_names(source, table, value)
        elif column == "phase":
            if value not in (phases := (*PHASES, "input", "update") if table == "alarms" else PHASES):
                raise ValueError(f"phase must be {' or '.join(map(repr, phases))}, not {value!r}")
            selection.choices[column] = [value]
        else:
            _add_numbers(selection, column, name, value)
    if of_steps.bounds or of_steps.choices:
        _add_steps(source, selection, of_steps)
    return selection


def _add_steps(source: Source, selection: Selection, of_steps: Selection) -> None:
    where, parameters = of_steps.for_sql()
    query = f"""
        SELECT list(rank) AS ranks, steps FROM (
            SELECT rank, list(step ORDER BY step) AS steps FROM {NUMBERED_STEPS} WHERE {where} GROUP BY rank
        ) GROUP BY steps
    """
    groups = source.sql(query, parameters).itertuples(index=False)
    selection.steps_of_ranks = [(list(map(int, ranks)), list(map(int, steps))) for ranks, steps in groups]
    if not selection.steps_of_ranks:
        selection.choices["step"] = []


def _add_numbers(selection: Selection, column: str, name: str, value: Any) -> None:
    given, largest = value, _LARGEST[column]
    if isinstance(value, slice) and value.step is None:
        start, stop = value.start or 0, largest + 1 if value.stop is None else value.stop
        value = range(*_whole_numbers(name, [start, stop], given))
    if isinstance(value, range) and value.step == 1:
        low, high = value.start, min(value.stop - 1, largest)
        highest_named = low
    else:
        numbers = _whole_numbers(name, value if isinstance(value, Iterable) else [value], given)
        selection.choices[column] = numbers
        low, high = min(numbers, default=0), max(numbers, default=0)
        highest_named = high
    if low < 0 or high < -1:
        raise ValueError(f"{name} count from 0, so they cannot be negative: {given!r:.200}")
    if highest_named > largest:
        raise ValueError(f"{name} cannot be above {largest}: {given!r:.200}")
    selection.bounds[column] = low, high


def _whole_numbers(name: str, values: Iterable[Any], given: Any) -> list[int]:
    if isinstance(values, range) and values[_MAX_LISTED:]:
        raise ValueError(f"{name} can list up to {_MAX_LISTED:,} numbers, and {values} has more")
    try:
        items = list(values.tolist() if hasattr(values, "tolist") else values)
        if not any(isinstance(item, bool) or "bool" in str(getattr(item, "dtype", "")) for item in items):
            return list(map(operator.index, items))
    except TypeError:
        raise TypeError(f"{name} must be an integer, a range or a list of integers, not {given!r:.200}") from None
    column = name.removesuffix("s")
    raise TypeError(f"{name} takes numbers, not True and False. To select by a mask, pass frame[{column!r}][mask].")


def node_names(source: Source) -> list[str]:
    return list(dict.fromkeys(source.read("nodes", columns=["node"])["node"].to_pylist()))


def _node_names(source: Source, table: str, value: Any) -> list[str]:
    patterns = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    known = node_names(source)
    if table in ("alarms", "graphs", "costs"):  # they also name what is not traced as a node
        known += source.read(table, columns=["node"])["node"].to_pylist()
    return matching_names(source, patterns, known, "nodes", "node")


def matching_names(source: Source, patterns: Iterable[object], known: list[str], argument: str, noun: str) -> list[str]:
    """The known names that each name or glob matches. `argument` and `noun` are for the errors."""
    exact, found = set(known), []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must be a name, a glob or a list of them, not {pattern!r:.100}")
        matching = [pattern] if pattern in exact else [name for name in known if globs.matches(name, [pattern])]
        if not matching:
            raise NotFound(f"run {source.id} has no {noun} {pattern!r}. {near(pattern, known)}")
        found += matching
    return found


def check_rank(source: Source, rank: int) -> None:
    if rank not in (ranks := read_info(source).ranks):
        raise NotFound(f"run {source.id} has no rank {rank!r}: it has {', '.join(map(str, ranks))}")


def nearest_node(name: Any, known: Container[str]) -> str | None:
    """The node, or else the closest around it: an alarm's op may be no node, and an owner may never be called."""
    name = name if isinstance(name, str) else ""
    while name and name not in known:
        name = re.sub(r"[./#]?[^./#]*\Z", "", name, count=1)
    return name or None
