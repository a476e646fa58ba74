import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.commands.terminal import DirOption, JsonOption, print_json, say, size

if TYPE_CHECKING:
    from analysis.source import Source

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_OUT_OF_REACH_FOR_S = 86400
"""For this long, a silent job on another host may be live, and holding its rows for us."""


def prune(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Delete only these runs, by id or name.")
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Delete runs that were last written longer ago than this, such as 12h or 30d."
        ),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Delete the oldest runs until the rest fit in this size, such as 50GB."),
    ] = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="Delete only the runs' full tensors.")] = False,
    graphs: Annotated[
        bool,
        typer.Option(
            "--graphs", help="Also delete the compiler's graphs, which are otherwise kept for `collector audit`."
        ),
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    dir: DirOption = None,
    json: JsonOption = False,
) -> None:
    """Delete old runs, or only their tensors. A live run is never touched."""
    from analysis import catalog
    from analysis.info import last_written, read_info
    from collector.store import removal
    from tracer.core import settings

    if not (runs or older_than or max_size or tensors):
        raise ValueError("say what to delete: RUN, --older-than AGE, --max-size SIZE or --tensors")
    age_s = None if older_than is None else _seconds(older_than)
    limit_bytes = None if max_size is None else settings.checked("tensor_limit", max_size, "--max-size")
    if limit_bytes and max_size and max_size.strip()[-1].isdigit():
        raise ValueError(f"--max-size needs a unit, such as {max_size.strip()}GB")
    store = _store(dir)
    sources = catalog.sources(store)
    if runs and not sources:
        raise ValueError(f"there is no run in {store}")
    is_filtered = age_s is not None or limit_bytes is not None
    named = {run_id for run in runs or () for run_id in _ids(sources, run, is_filtered)}
    if not json:
        say(f"runs in {store}")
    sizes = {}
    for source in sources:
        with catalog.reading_past_damage(source):
            sizes[source] = removal.size_bytes(source.dir, source.id)
    left_bytes = sum(sizes.values())
    report: dict[str, Any] = dict(dir=store, dry_run=dry_run, deleted=[], kept_live=[])
    for source in sizes:
        is_old = age_s is not None and time.time() - last_written(source) > age_s
        is_over = limit_bytes is not None and left_bytes > limit_bytes
        if (named and source.id not in named) or not (is_old or is_over or not is_filtered):
            continue
        name, may_be_live = None, True  # for a run that cannot be read
        with catalog.reading_past_damage(source) as (readable, _):
            name, may_be_live = read_info(readable).name, _may_be_live(readable)
        if may_be_live:
            report["kept_live"].append(source.id)
            continue
        tables = removal.doomed_tables(source.dir, source.id, only_tensors=tensors, keep_graphs=not graphs)
        if freed_bytes := removal.size_bytes(source.dir, source.id, tables):
            what = "tensors" if tensors else "run" if "runs" in tables else "rows"
            report["deleted"].append(dict(id=source.id, name=name, what=what, bytes=freed_bytes))
            left_bytes -= freed_bytes
            if not dry_run:
                removal.remove(source.dir, source.id, tables)
    report["left_bytes"] = left_bytes
    if json:
        print_json(report)
    else:
        _print(report, limit_bytes)


def _store(dir: Path | None) -> Path:
    """Other commands look in two stores, but deleting must not guess."""
    from analysis import catalog

    found = catalog.stores(dir)
    with_runs = [store for store in found if store.is_dir() and catalog.sources(store)]
    if len({store.resolve() for store in with_runs}) > 1:
        raise ValueError(f"there are runs in {' and in '.join(map(str, with_runs))}: choose one with --dir")
    return (with_runs or found)[0]


def _ids(sources: "list[Source]", run: str, may_be_several: bool) -> list[str]:
    from analysis import catalog

    latest = catalog.find(sources, run)
    found = [run] if latest.id == run else [source.id for source in sources if catalog.name_of(source) == run]
    if len(found) > 1 and not may_be_several:
        raise ValueError(
            f"{len(found)} runs in {latest.dir} are named {run!r}: {' '.join(found)}. "
            "Give their ids, or choose among them with --older-than."
        )
    return found


def _may_be_live(source: "Source") -> bool:
    from analysis.info import is_unaccounted_for, last_written, read_info
    from tracer.protocol.control import heard_ranks

    return (
        read_info(source).state == "live"
        or any(rank["run"] == source.id and not rank["has_ended"] for rank in heard_ranks(source.dir))
        or (is_unaccounted_for(source) and time.time() - last_written(source) < _OUT_OF_REACH_FOR_S)
    )


def _seconds(age: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([smhdw])", age.strip())):
        raise ValueError(f"--older-than must be an age such as 90m, 12h or 30d, not {age!r}")
    return float(match[1]) * _UNIT_S[match[2]]


def _print(report: dict[str, Any], limit_bytes: int | None) -> None:
    verb = "would delete" if report["dry_run"] else "deleted"
    parts = dict(run="run", tensors="the tensors of run", rows="all but the graph records of run")
    for run in report["deleted"]:
        name = f" ({run['name']})" if run["name"] else ""
        say(f"{verb} {parts[run['what']]} {run['id']}{name}: {size(run['bytes'])}")
    for run_id in report["kept_live"]:
        say(f"kept run {run_id}, which may be live")
    over = ", which is still over --max-size" if limit_bytes is not None and report["left_bytes"] > limit_bytes else ""
    say(f"{verb} {size(sum(run['bytes'] for run in report['deleted']))}, leaving {size(report['left_bytes'])}{over}")
