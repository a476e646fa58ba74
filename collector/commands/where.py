from collector.commands.terminal import DirOption, JsonOption, RunArgument, print_json, say

_MOST_LINES = 30


def where(run: RunArgument = None, dir: DirOption = None, json: JsonOption = False) -> None:
    """Show where each rank is now, or was when it ended. The rank that the others wait for comes first."""
    from analysis import catalog
    from analysis.where import read_where

    source = catalog.choose(dir, run)
    found = read_where(source)
    if json:
        print_json(found.as_json())
        return
    say(f"run {source.id}")
    for line in found.lines(_MOST_LINES):
        say(f"  {line}")
