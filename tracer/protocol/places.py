"""Where each rank is, in words, and which rank the others wait for."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

Place = dict[str, Any]
"""The columns of `places`, and the rank's `state`: an outcome, or "live"."""

OUTCOMES = ("live", "completed", "stopped", "failed", "killed")
WAITS_AFTER_S = 2.0
"""A live rank that has been in one place for less than this is at work."""

_WORDS = {
    "data": "waiting for data",
    "untraced": "in or between forward passes that are not traced",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the optimizer's update",
    "outside": "outside any model",
    "idle": "waiting for the next cell",
}
_MOST_RANGES = 12


def first_rank(places: Sequence[Place]) -> int | None:
    """The rank whose trouble came first, or that the others wait for. None if nothing tells one from the others."""
    broken = [place for place in places if place["state"] in ("failed", "killed")]
    waiting = [place for place in places if place["in_collective"] and _stands_still(place)]
    causes = [place for place in broken if not place["in_collective"]]
    if causes:
        return int(min(causes, key=lambda place: (place["ended_ns"], place["rank"]))["rank"])
    if not (broken or any(place["state"] != "completed" and _has_waited(place) for place in places)):
        return None
    elsewhere = [place for place in places if not place["in_collective"] and _stands_still(place)]
    if waiting and elsewhere:
        return int(min(elsewhere, key=_progress)["rank"])
    still = waiting or [place for place in elsewhere if place["state"] == "live"]
    sizes = Counter(map(spot_of, still))
    if len(still) == len(places) and len(sizes) > 1:
        fewest = [place for place in still if sizes[spot_of(place)] == min(sizes.values())]
        # Where all wait in collectives, the odd one has skipped one, and so is ahead. Otherwise it is behind.
        return int((max if waiting else min)(fewest, key=_progress)["rank"])
    if len(places) == 1 and places[0]["is_stalled"]:
        return int(places[0]["rank"])
    return int(min(broken, key=lambda place: place["ended_ns"])["rank"]) if broken else None


def _stands_still(place: Place) -> bool:
    return place["state"] != "live" or _has_waited(place)


def _has_waited(place: Place) -> bool:
    return bool((place["seconds"] or 0) >= WAITS_AFTER_S)


def _progress(place: Place) -> tuple[int, ...]:
    """Outside a model, a later line of the training loop is taken to come later. The clocks of hosts decide last."""
    line = None if place["node"] else place["line"]
    return tuple(number or 0 for number in (place["step"], place["phase_changes"], line, place["since_ns"]))


def spot_of(place: Place) -> tuple[object, ...]:
    """Equal for ranks that are in the same place."""
    return tuple(place[name] for name in ("step", "phase", "in_collective", "node", "file", "line"))


def describe(place: Place) -> str:
    """Such as "step 6, in the forward pass of Net.block, at train.py:32"."""
    if place["phase"] is None:
        return "a place that is not known"
    words = _WORDS.get(place["phase"], "somewhere") + (f" of {place['node']}" if place["node"] else "")
    words = f"in a collective, {words}" if place["in_collective"] else words
    line = f", at {os.path.basename(place['file'])}:{place['line']}" if place["file"] else ""
    return f"step {place['step']}, {words}{line}"


def describe_stall(place: Place, step_s: float, usual_s: float) -> str:
    usual = f", where {usual_s:.2g} s is usual" if usual_s else ""
    return f"this step has taken {step_s:,.0f} s so far{usual}. Rank {place['rank']} is at {describe(place)}."


def listed_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0, 2-255"."""
    ordered, ranges = sorted(set(ranks)), list[list[int]]()
    for rank in ordered:
        if ranges and ranges[-1][1] == rank - 1:
            ranges[-1][1] = rank
        else:
            ranges.append([rank, rank])
    text = ", ".join(f"{low}-{high}" if high > low else f"{low}" for low, high in ranges[:_MOST_RANGES])
    more = sum(high - low + 1 for low, high in ranges[_MOST_RANGES:])
    return f"rank{'s' * (len(ordered) > 1)} {text}" + f" and {more:,} more" * bool(more)
