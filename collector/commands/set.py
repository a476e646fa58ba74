import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.commands.asking import ask
from collector.commands.terminal import CollectorOption, DirOption, complain, say

if TYPE_CHECKING:
    from tracer.protocol.control import RankStatus

_LOOK_FOR_S = 3.0  # a run that has just opened is not listed yet
_Globs = list[str] | None


@dataclass(frozen=True)
class _Store:
    """A store's control files: at a path, or behind a daemon's endpoint."""

    place: Path | str

    def ranks(self) -> "list[RankStatus]":
        from tracer.protocol import control

        return control.heard_ranks(self.place) if isinstance(self.place, Path) else ask(self.place, "ranks")["ranks"]

    def post(self, **order: Any) -> int:
        from tracer.protocol import control

        if isinstance(self.place, Path):
            return control.post_order(self.place, **order)
        return int(ask(self.place, "set", **order)["number"])


def set(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's id or name. [default: the latest live run]")
    ] = None,
    level: Annotated[
        int | None,
        typer.Option(
            help="0 records each step's time and loss; 1 adds shapes, 1000 statistics, and 1000000 full tensors."
        ),
    ] = None,
    timing: Annotated[bool | None, typer.Option("--timing/--no-timing", help="Time each node.")] = None,
    checked: Annotated[
        bool | None, typer.Option("--checked/--no-checked", help="Check for NaN, Inf, wrong shapes and silent bugs.")
    ] = None,
    costs: Annotated[bool | None, typer.Option("--costs/--no-costs", help="Count FLOPs and saved activations.")] = None,
    histograms: Annotated[int | None, typer.Option(help="Store histograms in every n-th step; 0 for never.")] = None,
    include: Annotated[_Globs, typer.Option(metavar="GLOBS", help="Record only these nodes; '' for all.")] = None,
    exclude: Annotated[_Globs, typer.Option(metavar="GLOBS", help="Leave out these nodes.")] = None,
    every: Annotated[int | None, typer.Option(help="Record nodes only in every n-th step.")] = None,
    budget: Annotated[
        float | None, typer.Option(help="The share of step time that tracing may take, such as 0.01; 0 for no limit.")
    ] = None,
    tensor_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The limit on the run's full tensors, such as 20GB.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=1 << 60, help="Undo the change after this many steps.")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="First go back to the program's own settings.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="How many seconds to wait for the ranks.")] = 60,
    dir: DirOption = None,
    collector: CollectorOption = None,
) -> None:
    """Change what a running job records, from its next step."""
    from tracer.core import settings

    globs = {name: ",".join(given) for name, given in dict(include=include, exclude=exclude).items() if given}
    flags = dict(level=level, timing=timing, checked=checked, every=every, tensor_limit=tensor_limit, **globs)
    flags |= dict(costs=costs, histograms=histograms)
    changes = {
        name: settings.checked(name, str(value), "--" + name.replace("_", "-"))
        for name, value in flags.items()
        if value is not None
    }
    if budget is not None:
        changes["budget"] = budget and settings.checked("budget", str(budget), "--budget")
    if not changes and (steps or not reset):
        raise ValueError("say what to change, such as --level 1000 or --timing")
    store, ranks = _find(_stores(collector, dir), run)
    number = store.post(run=ranks[0]["run"], changes=changes, steps=steps or 0, reset=reset)
    say(f"run {ranks[0]['run']}: waiting for {len(ranks)} rank{'s' * (len(ranks) > 1)}")
    _follow(store, ranks, number, steps, timeout)


def _stores(collector: str | None, dir: Path | None) -> list[_Store]:
    from tracer.protocol import endpoints, paths

    if collector:
        return [_Store(collector)]
    if dir := dir or paths.dir_from_variable():
        return [_Store(paths.local_directory(dir))]
    daemon = [_Store(endpoints.daemon_endpoint())] if endpoints.is_daemon_running() else []
    return [*daemon, _Store(Path(paths.DEFAULT_DIR).absolute())]


def _find(stores: list[_Store], run: str | None) -> "tuple[_Store, list[RankStatus]]":
    give_up_at = time.monotonic() + _LOOK_FOR_S
    while True:
        live = [(store, rank) for store in stores for rank in store.ranks() if not rank["has_ended"]]
        if wanted := [(store, rank) for store, rank in live if run in (None, rank["run"], rank["name"])]:
            store, latest = max(wanted, key=lambda found: found[1]["run"])
            return store, [rank for other, rank in live if other is store and rank["run"] == latest["run"]]
        if time.monotonic() > give_up_at:
            others = ", ".join(sorted({rank["name"] or rank["run"] for _, rank in live}))
            raise ValueError(
                f"there is no live run{f' {run!r}' if run else ''} at {' or '.join(str(s.place) for s in stores)}. "
                + (
                    f"These are live: {others}."
                    if others
                    else "A job is live from its first step on. If it writes elsewhere, give that directory with --dir."
                )
            )
        time.sleep(0.1)


def _follow(store: _Store, ranks: "list[RankStatus]", number: int, steps: int | None, timeout_s: float) -> None:
    run, give_up_at = ranks[0]["run"], time.monotonic() + timeout_s
    waiting, answered, ended = {rank["stream"]: rank["rank"] for rank in ranks}, [], []
    doubts: dict[str, None] = {}
    while waiting and time.monotonic() < give_up_at:
        time.sleep(0.1)
        try:
            heard = [rank for rank in store.ranks() if rank["run"] == run and rank["stream"] not in answered]
        except ConnectionError:  # the order is in the store, so it outlasts the daemon's restart
            continue
        for rank in heard:
            taken, step = rank["taken"]
            if taken >= number:
                say(
                    f"rank {rank['rank']} applied the change at step {step}" + (f", for {steps} steps" if steps else "")
                )
                if taken == number and (doubt := rank.get("doubt")):
                    doubts[doubt] = None
            elif not rank["has_ended"]:
                waiting[rank["stream"]] = rank["rank"]
                continue
            elif rank["stream"] in waiting:
                ended.append(rank["rank"])
            answered.append(rank["stream"])
            waiting.pop(rank["stream"], None)
    for doubt in doubts:
        complain(doubt)
    if ended:
        raise ValueError(f"rank {', '.join(map(str, sorted(ended)))} ended before another step began")
    if waiting and timeout_s:
        late = ", ".join(map(str, sorted(waiting.values())))
        raise TimeoutError(
            f"rank {late} began no step in {timeout_s:g} s. The change will apply when its next step begins."
        )
    if doubts:
        raise typer.Exit(1)
