"""Where each rank is, or was when it ended, and what that says about a hang, a kill or a lack of memory."""

import re
import textwrap
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from analysis import units
from analysis.info import read_endings
from analysis.source import Source
from tracer.protocol import control
from tracer.protocol.places import WAITS_AFTER_S, Place, describe, first_rank, listed_ranks, spot_of
from tracer.protocol.tables import TABLES

_NOWHERE: Place = dict.fromkeys(TABLES["places"].columns) | dict(seconds=None)
_ASKED = re.compile(r"(?:[Tt]ried|trying|Unable) to allocate (\d[\d.]*) ?(\w+)")
_OUT_OF_TOUCH_S = 10
_OTHER_COLLECTIVES = (
    "The ranks wait in different collectives, so they have not all made the same calls. "
    "Look for a collective that only some ranks call, as under `if rank == 0`, or for a rank that has had fewer "
    "batches. Which rank is first is only a guess."
)
_HOST_AHEAD = (
    "This is where the Python code is. "
    "A GPU runs its kernels later than Python launches them, so the cause may be an earlier kernel."
)


@dataclass(frozen=True)
class Where:
    first: int | None
    """The rank whose trouble came first, or that the others wait for."""
    places: list[Place]
    """One for each rank, with that rank first."""

    @property
    def has_trouble(self) -> bool:
        return self.first is not None or any(
            place["is_stalled"] or place["state"] in ("failed", "killed", "stopped") for place in self.places
        )

    def as_json(self) -> dict[str, Any]:
        return dict(first=self.first, ranks=list(map(_as_json, self.places)))

    def lines(self, most: int | None = None) -> list[str]:
        """A line for the ranks in each place. Past `most` places, the commonest are left out."""
        groups = defaultdict[object, list[Place]](list)
        for place in self.places:
            is_at_work = place["state"] == "live" and (place["seconds"] or 0) < WAITS_AFTER_S and len(self.places) > 8
            spot = None if is_at_work else (place["state"], *spot_of(place), place["rank"] == self.first)
            groups[spot].append(place)
        first = self.first if len(self.places) > 1 else None
        lines = [_line(places, first) if spot else _at_work(places) for spot, places in groups.items()]
        if most and len(lines) > most:
            rest = [place["rank"] for places in list(groups.values())[most:] for place in places]
            lines[most:] = [f"{listed_ranks(rest)}: in {len(lines) - most:,} other places, which --json lists"]
        waiting = {spot_of(place) for place in self.places if place["in_collective"]}
        if first is not None and len(waiting) > 1 and all(place["in_collective"] for place in self.places):
            lines.append(_OTHER_COLLECTIVES)
        return lines + [_HOST_AHEAD] * any(place["is_host_ahead"] for place in self.places)


def read_where(source: Source) -> Where:
    endings, live = read_endings(source), control.live_places(source.dir, source.id)
    stored = sorted(source.rows("places"), key=lambda row: row["time_ns"] or 0)
    last = {row["rank"]: row for row in stored if row["event"] == "end"}
    places = []
    for rank in sorted({*endings, *live}):
        ending = endings.get(rank, dict(outcome="live", time_ns=0, start_ns=0))
        own = last.get(rank) if (last.get(rank, {}).get("time_ns") or 0) >= ending["start_ns"] else None
        place = _NOWHERE | (own or ending.get("place") or live.get(rank) or {})
        if place["since_ns"]:
            place["seconds"] = max(place["time_ns"] - place["since_ns"], 0) / 1e9
        if ending["outcome"] == "live" and place.get("heard_ns"):
            place["unheard_s"] = time.time() - place["heard_ns"] / 1e9
        if ending["outcome"] == "failed":  # an exit status comes only after the place was stored
            place["error"] = place["error"] or ending.get("reason")
        places.append(place | dict(rank=rank, state=ending["outcome"], ended_ns=ending["time_ns"]))
    first = first_rank(places)
    return Where(first, sorted(places, key=lambda place: place["rank"] != first))


def _as_json(place: Place) -> dict[str, Any]:
    phase = "collective" if place["in_collective"] else place["phase"]
    found = {name: place[name] for name in ("rank", "state", "step", "phase", "node", "file", "line", "seconds")}
    more = {name: place[name] for name in ("is_stalled", "error")}
    return found | dict(phase=phase, during=place["phase"], side="host", **more)


def _line(places: list[Place], first: int | None) -> str:
    place = places[0]
    text = f"{listed_ranks(own['rank'] for own in places)}{' (first)' * (place['rank'] == first)}: "
    if place["state"] == "completed":
        return f"{text}completed" + f" after step {place['step']}" * (place["step"] is not None)
    text += f"{'stalled' if place['state'] == 'live' and place['is_stalled'] else place['state']} at {describe(place)}"
    seconds = max(own["seconds"] or 0 for own in places)
    waited = f"for {seconds:,.0f} s" if place["state"] == "live" else f"after {seconds:,.0f} s there"
    text += f", {waited}" * (seconds >= 1) + f" ({place['excuse']})" * bool(place["excuse"])
    if place.get("unheard_s", 0) > _OUT_OF_TOUCH_S:
        text += f", as last heard {place['unheard_s']:,.0f} s ago"
    return text + (
        f": {textwrap.shorten(place['error'].splitlines()[0], 150, placeholder=' ...')}" if place["error"] else ""
    )


def _at_work(places: list[Place]) -> str:
    steps = sorted(place["step"] for place in places if place["step"] is not None) or [0]
    span = f"step {steps[0]}" if steps[0] == steps[-1] else f"steps {steps[0]} to {steps[-1]}"
    return f"{listed_ranks(place['rank'] for place in places)}: live and at work, in {span}"


def memory_errors(source: Source) -> list[list[tuple[str, str]]]:
    """For the last out-of-memory error of the first few ranks, a headline and details, each with its label."""
    # An open page asks each second, and a query costs more than all the rest.
    if "out of memory" not in source.read("places", columns=["event"])["event"].to_pylist():
        return []
    query = """
        FROM places WHERE event = 'out of memory'
        QUALIFY row_number() OVER (PARTITION BY rank ORDER BY time_ns DESC) = 1
        ORDER BY time_ns LIMIT 3
    """
    found = []
    rows: Any = source.sql(query).astype(object)
    for place in rows.where(rows.notna(), None).to_dict("records"):
        details = [("out of memory", f"rank {place['rank']} at {describe(place)}")]
        if asked := _ASKED.search(place["error"] or ""):
            size = units.size(float(asked[1])) if asked[2] == "bytes" else f"{asked[1]} {asked[2]}"
            details.append(("asked for", size))
        if place["batch_shape"] is not None:
            shape, usual = (
                None if place[name] is None else list(map(int, place[name]))
                for name in ("batch_shape", "usual_batch_shape")
            )
            details.append(
                (
                    "batch",
                    f"{shape}, "
                    + ("as usual" if usual == shape else f"where {usual} is usual" if usual else "the first"),
                )
            )
        details.append(("held by", _holders(source, place["rank"], place["step"])))
        found.append(details)
    return found


def _holders(source: Source, rank: int, step: int) -> str:
    query = """
        SELECT step, node, saved_bytes FROM costs WHERE rank = $rank AND step <= $step AND saved_bytes > 0
        QUALIFY step = max(step) OVER () ORDER BY saved_bytes DESC LIMIT 5
    """
    rows = source.sql(query, dict(rank=rank, step=step))
    if rows.empty:
        return "not known. That needs --costs or tracer.set_node_costs(True), and an earlier step that had room."
    sizes = ", ".join(f"{node} {units.size(size)}" for node, size in zip(rows.node, rows.saved_bytes, strict=True))
    return f"{sizes}, as saved for the backward pass in step {rows.step[0]}"


def memory_before_kill(source: Source, place: Place) -> str | None:
    """The memory of a killed rank over its life, as a line of text with a small chart."""
    query = "SELECT rss_bytes, host_available_bytes FROM system WHERE rank = ? AND rss_bytes > 0 ORDER BY time_ns"
    rows = source.sql(query, [place["rank"]])
    sizes = [*map(int, rows.rss_bytes), *filter(None, [place["rss_bytes"]])]
    if not sizes:
        return None
    width = -(-len(sizes) // 40)
    peaks = [max(sizes[start : start + width]) for start in range(0, len(sizes), width)]
    chart = "".join("▁▂▃▄▅▆▇█"[7 * peak // max(peaks)] for peak in peaks)
    text = f"memory of rank {place['rank']}: {units.size(sizes[0])} {chart} {units.size(sizes[-1])}"
    free = rows.host_available_bytes.dropna()
    return text + (f", with {units.size(free.iloc[-1])} left on its host" if len(free) else "")
