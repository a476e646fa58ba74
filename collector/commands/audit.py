import dataclasses
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from collector.commands.terminal import JsonOption, complain, print_json, say

if TYPE_CHECKING:
    from analysis.audit import Audit

_MAX_HITS = 10


def audit(
    directories: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[DIR]...", help="Directories to search for runs, at any depth. [default: as for --dir]"
        ),
    ] = None,
    advisories: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A TOML file of more bugs to look for, beside the built-in ones."),
    ] = None,
    dir: Annotated[
        Path | None, typer.Option("--dir", help="One more DIR. [default: ./traces and that of your `collector serve`]")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Search past runs for known compiler bugs. Lists the rewrites that are known to give wrong numbers."""
    from analysis import audit as audits
    from analysis import catalog
    from analysis.audit.advisories import SHIPPED, read_advisories
    from analysis.errors import NotFound
    from analysis.progress import each

    known = [advisory for path in (SHIPPED, *(advisories or ())) for advisory in read_advisories(path)]
    places = [*(directories or ()), *([dir] if dir else ())] or [s for s in catalog.stores(None) if s.is_dir()]
    runs, unreadable = audits.find_runs(places)
    for problem in unreadable:
        complain(f"could not search {problem}")
    if not runs:
        raise NotFound(f"there is no run under {' or '.join(map(str, places or catalog.stores(None)))}")
    results = [audits.audit(copies, known) for copies in each(runs, "audit")]
    counts = Counter(result.verdict for result in results)
    if json:
        print_json([dict(verdict=result.verdict, **dataclasses.asdict(result)) for result in results])
    else:
        for result in sorted(results, key=lambda result: -audits.VERDICTS.index(result.verdict)):
            _print(result)
        say(", ".join(f"{counts[verdict]:,} {verdict}" for verdict in audits.VERDICTS if counts[verdict]))
    raise typer.Exit(1 if counts["affected"] or counts["possibly affected"] else 2 if unreadable else 0)


def _print(result: "Audit") -> None:
    from analysis.graph_text import code_at

    say(f"{result.verdict}: run {result.id}{f' ({result.name})' if result.name else ''} in {result.dir}")
    for hit in result.hits[:_MAX_HITS]:
        say(f"  {hit.advisory}{(': ' + hit.summary) * bool(hit.summary)}{' (possibly)' * (hit.verdict != 'affected')}")
        say(f"    function {hit.function}{'' if hit.event is None else f', event {hit.event}'}: {hit.what}")
        if hit.file:
            say(f"    {hit.file}:{hit.line}  {code_at(hit.file, hit.line)}".rstrip())
        say(f"    {hit.link}")
    if len(result.hits) > _MAX_HITS:
        say(f"  and {len(result.hits) - _MAX_HITS:,} more; --json lists all")
    for reason in result.unknown[:_MAX_HITS]:
        say(f"  {reason}")
