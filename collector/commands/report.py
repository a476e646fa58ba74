from pathlib import Path
from typing import Annotated

import typer

from collector.commands.output import check_output
from collector.commands.terminal import DirOption, JsonOption, RunArgument, complain, print_json, say, size


def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")],
    run: RunArgument = None,
    compare: Annotated[
        list[str] | None,
        typer.Option(metavar="RUN", help="Write a comparison of RUN with this other run; may be repeated."),
    ] = None,
    dir: DirOption = None,
    json: JsonOption = False,
) -> None:
    """Write one run's report: an HTML file that needs no network."""
    import analysis
    from analysis.report import contents, pages

    check_output(output)
    opened = analysis.open_run(dir, run)
    others = [analysis.open_run(dir, other) for other in compare or ()]
    page = pages.comparison_page([opened, *others]) if others else pages.report(opened)
    output.write_bytes(page)
    for remark in () if others else contents.remarks(opened):
        complain(f"{remark.what} {remark.advice}")
    if json:
        print_json(dict(run=opened.id, file=output, size_bytes=len(page)))
    else:
        say(f"wrote {output} ({size(len(page))})")
