"""Finds stores, and the runs in them."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.errors import NotFound, near
from analysis.info import read_info
from analysis.source import Source
from tracer.protocol import endpoints, paths
from tracer.protocol.text import printable

if TYPE_CHECKING:  # `collector where` finds its run here, and should not wait for pandas
    import pandas as pd

    from analysis.run import Run

Directory = str | os.PathLike[str] | None
_COLUMNS = ["id", "name", "state", "start", "steps", "ranks", "size_bytes", "host", "dir", "outcome"]


def open_run(dir: Directory = None, run: str | None = None) -> "Run":
    """Opens the run in the directory `dir` whose id or name is `run`. Without `run`, opens the latest.

    With no `dir`, looks in TRACER_DIR if that is set, or else in ./traces and where your `collector serve` writes.

    Example:

        run = analysis.open_run("traces", run="baseline")
    """
    from analysis.run import Run

    return Run(choose(dir, run))


def choose(dir: Directory, run: str | None) -> Source:
    found = sources(dir, likely_id=run)
    if not found:
        places = " or ".join(map(str, stores(dir)))
        raise NotFound(f"there is no run in {places}. A run opens at the first step after tracer.set_trace_level().")
    source = found[-1] if run is None else find(found, run)
    if dir is None:
        print(printable(f"run {source.id} in {source.dir}"), file=sys.stderr)
    return source


def list_runs(dir: Directory = None) -> "pd.DataFrame":
    """Returns a DataFrame with a row for each run, oldest first. Files that cannot be read are named on stderr.

    Example:

        analysis.list_runs("traces")[["id", "name", "outcome"]]
    """
    import pandas as pd

    rows = []
    for source in sources(dir):
        with reading_past_damage(source) as (readable, damage):
            row = describe(readable)
            rows.append(dict(row, state="damaged") if damage else row)
    return pd.DataFrame(rows, columns=_COLUMNS)


@contextlib.contextmanager
def reading_past_damage(source: Source) -> Iterator[tuple[Source, set[str]]]:
    """For work on every run of a store, which no single run may stop.

    Yields the run without its damaged files, and a set that gets a message for each of them that is met. If the run
    cannot be read at all, the block ends. Both are printed.
    """
    damage: set[str] = set()
    try:
        yield replace(source, on_damage=lambda error: damage.add(str(error))), damage
    except (OSError, ValueError) as error:
        damage.add(f"run {source.id} is left out: {error}")
    for message in sorted(damage):
        print(printable(message), file=sys.stderr)


def stores(dir: Directory) -> list[Path]:
    if dir is None and (chosen := paths.dir_from_variable()):
        return [chosen]
    if dir is None:
        return list(dict.fromkeys(filter(None, [Path(paths.DEFAULT_DIR).absolute(), endpoints.daemon_dir()])))
    store = paths.local_directory(dir)
    if not store.is_dir():
        raise NotFound(f"there is no directory {store}")
    return [store]


def sources(dir: Directory, likely_id: str | None = None) -> list[Source]:
    """If `likely_id` is a run's id, only that run: looking into each run of a large store takes long."""
    places = stores(dir)
    if dir is None and not paths.dir_from_variable() and len(places) == 1 and _is_daemon_suspended():
        print("your `collector serve` does not answer, so its store is left out", file=sys.stderr)
    found = {run: Source(store, run) for store in places for run in paths.run_ids(store)}
    if isinstance(likely_id, str) and likely_id in found and _has_begun(found[likely_id]):
        return [found[likely_id]]
    return [found[run] for run in sorted(found) if _has_begun(found[run])]


def _has_begun(source: Source) -> bool:
    try:
        return bool(source.files("runs"))
    except PermissionError:
        return True  # reading it will say so


def _is_daemon_suspended() -> bool:
    return endpoints.is_held(endpoints.daemon_endpoint()) and not endpoints.is_daemon_running()


def find(found: list[Source], run: str) -> Source:
    if not isinstance(run, str):
        raise TypeError(f"run must be an id or a name, not {run!r}")
    names: list[str] = []
    for source in [source for source in found if source.id == run] or reversed(found):
        if source.id == run or (name := name_of(source)) == run:
            return source
        names += filter(None, [name, source.id])
    raise NotFound(
        f"there is no run {run!r} in {' or '.join({str(source.dir) for source in found})}. {near(run, names)}"
    )


def name_of(source: Source) -> str | None:
    """None too for a run that cannot be read, so that a search goes on."""
    with reading_past_damage(source) as (readable, _):
        return read_info(readable).name
    return None


def describe(source: Source) -> dict[str, object]:
    """A row of `list_runs`."""
    import pandas as pd

    info = read_info(source)
    steps = len(source.read("steps", columns=["step"])["step"].unique())
    start = pd.Timestamp(info.start_ns, tz="UTC") if info.start_ns else pd.NaT
    size_bytes = source.retrying(lambda: sum(file.stat().st_size for file in paths.run_files(source.dir, source.id)))
    row = [source.id, info.name, info.state, start, steps, len(info.ranks), size_bytes, info.host, str(source.dir)]
    return dict(zip(_COLUMNS, [*row, info.outcome], strict=True))
