"""Lays node times out as spans that nest, which is what a trace viewer asks of each track."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False, slots=True)
class Span:
    row: Any
    """Of `timings`."""
    start_ns: int
    end_ns: int
    parent: "Span | None"


Edge = tuple[int, int, Span | None]
"""A track, a time, and the span that begins then; or None where the track's innermost span ends."""


def ancestry(parents: Mapping[str, str]) -> dict[str, list[str]]:
    """Each node's ancestors, nearest first."""
    found = {}
    for node in parents:
        line = {node: None}
        while (parent := parents.get(next(reversed(line)))) is not None and parent not in line:
            line[parent] = None
        found[node] = list(line)[1:]
    return found


def spans(rows: Iterable[Any], ancestors: Mapping[str, list[str]]) -> list[Span]:
    """One rank's rows by their start. A node's time leaves out the tracer's own work between its children, so on the
    clock it would end before they do: its span is stretched to hold them."""
    found: list[Span] = []
    latest: dict[tuple[int, str, str], Span] = {}
    for row in sorted(rows, key=lambda row: (row.start_ns, len(ancestors.get(row.node, ())))):
        above = (latest.get((row.step, row.phase, name)) for name in ancestors.get(row.node, ()))
        found.append(Span(row, row.start_ns, row.start_ns + max(row.total_ns, 0), next(filter(None, above), None)))
        latest[row.step, row.phase, row.node] = found[-1]
    for span in reversed(found):
        if span.parent:
            span.parent.end_ns = max(span.parent.end_ns, span.end_ns)
    return found


@dataclass
class _Track:
    open: list[Span] = field(default_factory=list)
    time_ns: int = 0
    """Of its last edge."""


class Tracks:
    """A span goes inside its parent. One that overlaps a stranger, as threads do, goes on a further track."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []

    def __len__(self) -> int:
        return len(self._tracks)

    def add(self, span: Span) -> Iterator[Edge]:
        inside, free = None, None
        for number, track in enumerate(self._tracks):
            while track.open and track.open[-1].end_ns <= span.start_ns and track.open[-1] is not span.parent:
                track.time_ns = track.open.pop().end_ns
                yield number, track.time_ns, None
            if track.open and track.open[-1] is span.parent:
                inside = number
            elif free is None and not track.open and track.time_ns <= span.start_ns:
                free = number
        if (chosen := free if inside is None else inside) is None:
            chosen = len(self._tracks)
            self._tracks.append(_Track())
        self._tracks[chosen].open.append(span)
        yield chosen, span.start_ns, span

    def close(self) -> Iterator[Edge]:
        for number, track in enumerate(self._tracks):
            while track.open:
                yield number, track.open.pop().end_ns, None
