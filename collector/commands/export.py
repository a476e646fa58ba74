import enum
import gzip
import re
from pathlib import Path
from typing import Annotated

import typer

from collector.commands.output import check_output
from collector.commands.terminal import DirOption, JsonOption, RunArgument, complain, print_json, say, size


class TrackerName(enum.StrEnum):
    tensorboard = enum.auto()
    wandb = enum.auto()
    mlflow = enum.auto()


def export(
    run: RunArgument = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE|DIR", help="FILE.json or FILE.json.gz; with --to, a directory."),
    ] = None,
    to: Annotated[
        TrackerName | None, typer.Option(help="Export to this tracker. [default: a file for Perfetto]")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="With --to: keep exporting until the run ends.")] = False,
    dir: DirOption = None,
    steps: Annotated[
        str | None, typer.Option(metavar="N|FIRST:END", help="One step or a range: 100:200 is steps 100 to 199.")
    ] = None,
    rank: Annotated[list[int] | None, typer.Option(min=0, metavar="N", help="Only this rank; may be repeated.")] = None,
    nodes: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Only these nodes; may be repeated.")] = None,
    json: JsonOption = False,
) -> None:
    """Export a run to Perfetto, TensorBoard, W&B or MLflow. Perfetto gets a timeline, and the others get curves."""
    if to:
        from analysis.trackers.choice import Request
        from collector.commands.to_tracker import export_to_tracker

        export_to_tracker(to, output, dir, run, Request(_steps(steps), rank or [], nodes or []), follow, json)
        return
    if follow:
        raise ValueError("--follow needs --to tensorboard, wandb or mlflow: a trace for Perfetto cannot grow")
    if output is None:
        raise ValueError("Missing option '--output' / '-o': give a file for Perfetto's trace, or a tracker with --to")

    import analysis
    from analysis.export import Trace

    check_output(output)
    chosen, opened = _steps(steps), analysis.open_run(dir, run)
    trace = Trace(opened, dict(steps=chosen, rank=rank or None, nodes=nodes or None))
    with gzip.open(output, "wt", compresslevel=3) if output.suffix == ".gz" else output.open("w") as file:
        try:
            trace.write(file)
        except BaseException:
            if output.is_file() and not output.is_symlink():  # Perfetto would open half a trace as if it were whole
                output.unlink()
            raise
    if not trace.span_count:
        complain("the trace has no nodes, as none was timed: tracer.set_node_timing(True), or --timing, times them")
    if trace.first_step is not None:
        complain(f"nodes begin at step {trace.first_step}, to keep the trace small. `--steps 0:` exports every step.")
    size_bytes = output.stat().st_size
    if json:
        print_json(dict(run=opened.id, file=output, size_bytes=size_bytes, spans=trace.span_count))
    else:
        say(f"wrote {output} ({size(size_bytes)}, {trace.span_count:,} node spans): open it at https://ui.perfetto.dev")


def _steps(text: str | None) -> int | slice | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,18})|(\d{0,18}):(\d{0,18})", text)):
        raise ValueError(f"--steps takes a step or a range, such as 7, 100:200 or 100:, not {text!r}")
    return int(match[1]) if match[1] else slice(*(int(bound) if bound else None for bound in match.groups()[1:]))
