"""The control files of a store: the orders of `collector set`, and the ranks that each collector hears, with
their places.

They are files so that an order outlasts a restart, and reaches every collector that shares the store.
"""

import contextlib
import json
import time
from pathlib import Path
from typing import Any, TypedDict

from tracer.protocol import files, paths
from tracer.protocol.messages import RUN_ID, Order, encode, is_order
from tracer.protocol.places import Place

FRESH_FOR_S = 15


class RankStatus(TypedDict):
    run: str
    name: str | None
    rank: int
    stream: str
    has_ended: bool
    taken: list[int]
    """The last order that it took, and the first step under it."""
    doubt: str | None
    """What looks wrong with that order."""


def post_order(root: Path, run: str, changes: dict[str, Any], steps: int, reset: bool) -> int:
    """Returns the order's number. That is a time, so that it needs no lock."""
    earlier = [order["number"] + 1 for order in read_orders(root, run, 0)]
    order = Order(number=max([time.time_ns(), *earlier]), changes=changes, steps=steps, reset=reset)
    _write(paths.control_dir(root) / run / f"order-{order['number']}.json", order)
    return order["number"]


def read_orders(root: Path, run: str, after: int) -> list[Order]:
    directory = paths.control_dir(root) / run
    names = [name for name in paths.names_in(directory) if name.startswith("order-") and name > f"order-{after}.json"]
    return [order for name in sorted(names) if is_order(order := _read(directory / name))]


def list_ranks(root: Path, run: str, writer: int, ranks: list[RankStatus]) -> None:
    _write(paths.control_dir(root) / run / f"ranks-w{writer}.json", ranks)


def unlist_ranks(root: Path, run: str, writer: int) -> None:
    with contextlib.suppress(OSError):  # the directory stays while it has other files
        (paths.control_dir(root) / run / f"ranks-w{writer}.json").unlink(missing_ok=True)
        (paths.control_dir(root) / run).rmdir()


def heard_ranks(root: Path) -> list[RankStatus]:
    """Of all runs, in the last moments."""
    found: dict[str, RankStatus] = {}
    for path in paths.control_dir(root).glob("*/ranks-w*.json"):
        with contextlib.suppress(FileNotFoundError):
            if RUN_ID.fullmatch(path.parent.name) and time.time() - path.stat().st_mtime < FRESH_FOR_S:
                for rank in _read(path) or []:
                    # A stream whose collector was replaced is on two lists for a while.
                    found[rank["stream"]] = max(rank, found.get(rank["stream"], rank), key=_progress)
    return sorted(found.values(), key=lambda rank: (rank["run"], rank["rank"]))


def write_places(root: Path, run: str, writer: int, places: list[Place]) -> None:
    path = paths.control_dir(root) / run / f"places-w{writer}.json"
    if places:
        _write(path, places)
    else:
        path.unlink(missing_ok=True)
        path.parent.rmdir()  # it stays while it has other files


def read_places(root: Path, run: str, writer: int) -> list[Place]:
    return list(_read(paths.control_dir(root) / run / f"places-w{writer}.json") or [])


def live_places(root: Path, run: str) -> dict[int, Place]:
    """The latest that any collector has heard of each rank that has not ended. `seconds` are as of that moment."""
    listed = (place for path in (paths.control_dir(root) / run).glob("places-w*.json") for place in _read(path) or [])
    return {
        place["rank"]: place | dict(state="live", ended_ns=None, seconds=(place["time_ns"] - place["since_ns"]) / 1e9)
        for place in sorted(listed, key=lambda place: place["heard_ns"])
    }


def _progress(rank: RankStatus) -> tuple[bool, list[int]]:
    return rank["has_ended"], rank["taken"]


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as draft:
        draft.write_bytes(encode(content))


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):  # these files are not synced, so a power cut can leave one empty
        return None
