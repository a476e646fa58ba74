import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.commands.terminal import JsonOption, complain, print_json, print_table, records, say
from tracer.protocol.alarms import CHECKED, SILENT_BUGS

if TYPE_CHECKING:
    from analysis import Run

FOUND, FAILED = 1, 2
_WAIT_FOR_RANKS_S = 30
_IN_EVERY_STEP = {
    "nan": "a NaN does harm",
    "inf": "an Inf does harm",
    "shape": "an op or a module has a shape that looks like a mistake",
}
_NOTHING_TO_CHECK = {
    "stale_gradient": "no optimizer made two updates after a backward pass",
    "scaled_gradient": "no loss was scaled",
    "stalled": "no optimizer made more than 10 updates",
    "mode": "no evaluation was seen",
    "loss_input": "no loss takes logits or log-probabilities",
    "sample_leak": "no batch of several samples could be followed to an output",
    "future_leak": "no targets were seen to be the inputs shifted in time",
    "repeated_data": "no updates used workers, a second shuffled epoch, or 16 random numbers at once",
    "replica_drift": "only one rank was traced, or the parameters are sharded",
}


def check(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="(SCRIPT | -m MODULE) [ARGS]...",
            help="Your script and its arguments, as you give them to `python`.",
        ),
    ],
    steps: Annotated[int, typer.Option(min=1, help="Stop the program after this many training steps.")] = 60,
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="Give no alarms of this kind, or at nodes that match this glob; may be repeated."),
    ] = None,
    dir: Annotated[
        Path | None, typer.Option("--dir", help="Keep the run in this directory. [default: discard it]")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Run a program's first steps with all checks on. Exits with 1 on an alarm, and with 2 if the program fails."""
    import analysis

    with tempfile.TemporaryDirectory(prefix="nodetrace-check-") as temporary:
        store, name = (dir or Path(temporary)).absolute(), f"check-{uuid.uuid4().hex[:8]}"
        options = ["--checked", "--dir", str(store), "--run", name, "--stop-after", str(steps)]
        options += [word for pattern in ignore or () for word in ("--ignore", pattern)]
        variables = {key: value for key, value in os.environ.items() if key != "TRACER_COLLECTOR"}
        # The program's output goes to stderr, so that stdout has only the result.
        command = [sys.executable, "-m", "tracer", *options, *program]
        status = subprocess.run(command, env=variables, stdout=sys.stderr.fileno(), check=False).returncode
        listed = analysis.list_runs(store)
        runs = [analysis.open_run(store, run_id) for run_id in listed[listed.name == name].id]
        _wait_for_ranks(runs)
        result = _result(runs, [pattern.lower() for pattern in ignore or ()])
        result["program_status"] = status
    if json:
        print_json(result)
    elif runs:
        _print(result)
    # An alarm of the kind `error` is only the program's own exception.
    if any(alarm["kind"] != "error" or not status for alarm in result["alarms"]):
        raise typer.Exit(FOUND)
    if status or not result["steps"]:
        complain(f"the program exited with status {status}" if status else "the program ran no training step")
        raise typer.Exit(FAILED)


def _wait_for_ranks(runs: list["Run"]) -> None:
    """Ranks that the program has started itself, as Lightning does, can end a moment after it."""
    deadline = time.monotonic() + _WAIT_FOR_RANKS_S
    while any(run.info.outcome == "live" for run in runs) and time.monotonic() < deadline:
        time.sleep(0.2)


def _result(runs: list["Run"], ignored: list[str]) -> dict[str, Any]:
    from analysis.overview import Overview
    from analysis.source import Source

    alarms = []
    for run in runs:
        with_cause_first = Overview(Source(run.dir, run.id)).alarms
        alarms += records(with_cause_first.drop_duplicates(["kind", "node", "file", "line"]))
    notes = {row["topic"]: row["message"] for run in runs for row in records(run.notes())}
    steps = sum(int(run.steps().train_step.nunique()) for run in runs)
    ranks = max((len(run.info.ranks) for run in runs), default=0)
    if ranks < 2:
        notes.pop(CHECKED + "replica_drift", None)  # a rank cannot know whether the others are traced
    if steps and not any(run.steps().updates.any() for run in runs):
        notes["no update"] = (
            "no optimizer's step() was called. Unless you update the parameters by hand, or accumulate gradients "
            f"over more than {steps:,} steps, the model does not train."
        )
    checks = []
    for kind, meaning in (_IN_EVERY_STEP | SILENT_BUGS).items():
        if any(alarm["kind"] == kind for alarm in alarms):
            state, detail = "found", meaning
        elif kind in ignored:
            state, detail = "ignored", ""
        elif CHECKED + kind in notes or (kind in _IN_EVERY_STEP and runs):
            state, detail = "passed", ""
        else:
            state, detail = "not checked", _NOTHING_TO_CHECK.get(kind, "")
        checks.append(dict(kind=kind, state=state, detail=detail))
    others = [message for topic, message in notes.items() if not topic.startswith(CHECKED)]
    return dict(steps=steps, ranks=ranks, checks=checks, alarms=alarms, notes=others)


def _print(result: dict[str, Any]) -> None:
    say()
    for alarm in result["alarms"]:
        on_rank = f" on rank {alarm['rank']}" * (result["ranks"] > 1)
        say(f"alarm{on_rank} ({alarm['kind']})")
        for line in [*alarm["message"].split("\n"), ""]:
            say(line)
    columns = ["check", "result", ""]
    print_table(columns, (list(row.values()) for row in result["checks"]), left=columns)
    for note in result["notes"]:
        say(f"note: {note}")
    count = len(result["alarms"])
    say(f"{count or 'no'} alarm{'s' * (count > 1)} in {result['steps']:,} training steps")
