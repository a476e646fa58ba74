import importlib.util
import json as json_format
from typing import Annotated, Any

import typer

from collector.commands.terminal import DirOption, JsonOption, RunArgument, print_json, say


def replay(
    run: RunArgument = None,
    alarm: Annotated[int | None, typer.Option(help="The alarm's id. [default: the first with an op to run]")] = None,
    rank: Annotated[int | None, typer.Option(help="The alarm's rank.")] = None,
    dir: DirOption = None,
    json: JsonOption = False,
) -> None:
    """Run an alarm's op again, without the program. The op gets the inputs that were stored with the alarm."""
    import analysis

    opened = analysis.open_run(dir, run)
    alarms = opened.alarms(rank=rank).drop_duplicates(["rank", "alarm_id"])
    chosen = alarms if alarm is None else alarms[alarms.alarm_id == alarm]
    if chosen.empty:
        there_are = f": its alarms are {', '.join(map(str, sorted(set(alarms.alarm_id))))}" if len(alarms) else ""
        raise analysis.NotFound(f"run {opened.id} has no alarm{'' if alarm is None else f' {alarm}'}{there_are}")
    row = next(iter(chosen.dropna(subset="replay").to_dict("records") or chosen.to_dict("records")))
    found = _rerun(row, opened.evidence(row["alarm_id"], row["rank"]))
    if json:
        print_json(dict(found, alarm_id=row["alarm_id"], rank=row["rank"], message=row["message"]))
        return
    for line in row["message"].split("\n"):
        if not line.startswith("  next "):
            say(line)
    say()
    if found["op"]:
        say(f"ran {found['op']} again")
    elif row["phase"] == "input":
        say("there is no op to run, because the bad value came in with the batch")
    else:
        say("this alarm has no PyTorch op to run, or its inputs were too large to keep, or lay on a GPU")
    for label, text in found["tensors"].items():
        say(f"  {label:13}  {text}")
    if found["error"]:
        say(f"  {'raises':13}  {found['error']}")
    if found["op"]:
        say("the fault came back" if found["reproduced"] else "the fault did not come back on this machine's CPU")


def _rerun(alarm: dict[Any, Any], evidence: dict[str, Any]) -> dict[str, Any]:
    from tracer.checks.describing import first_bad_index, ranges
    from tracer.core.twin import classify

    def words(array: Any) -> str:
        return ranges(array, first_bad_index(array) if classify(array) else None)

    shown = {name: words(array) for name, array in evidence.items()}
    if not isinstance(alarm["replay"], str):
        return dict(op=None, tensors=shown, error=None, reproduced=False)
    if not importlib.util.find_spec("torch"):
        raise ValueError("replaying an op needs torch: install it here, or read run.evidence() in a notebook")
    from tracer.adapters.torch.replay import rerun

    recipe = json_format.loads(alarm["replay"])
    result = rerun(recipe, evidence)
    shown = {name: text for name, text in shown.items() if name.startswith("input")}
    if isinstance(result, Exception):
        error = f"{type(result).__name__}: {result}"
        return dict(op=recipe["op"], tensors=shown, error=error, reproduced=alarm["kind"] == "error")
    shown |= {f"output {index}": words(array) for index, array in enumerate(result)}
    if alarm["kind"] == "shape":
        reproduced = [list(array.shape) for array in result[:1]] == [recipe.get("output_shape")]
    else:
        reproduced = alarm["kind"] != "error" and any(map(classify, result))
    return dict(op=recipe["op"], tensors=shown, error=None, reproduced=reproduced)
