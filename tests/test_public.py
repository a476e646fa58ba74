"""What a release promises to keep: a name may be added here, but never changed or removed. test_api.py has `tracer`."""

import dataclasses
import importlib.metadata
import inspect
import re

import pytest
import typer
from support import ROOT, collector

import analysis
from analysis.comparison.result import Diff, Divergence
from analysis.graph import Graph, Node, Output
from analysis.info import RunInfo
from collector.commands import app
from tracer.core.observers import NodeView
from tracer.tools.gradcheck.report import Report
from tracer.tools.op_hook import OpHook

TABLES = "nodes shapes values tensors timings alarms steps system notes graphs rewrites"
TABLES += " scalars updates costs histograms spikes"
ONE_TENSOR = "node, step, phase='forward', output=0, rank=0"
FUNCTIONS = dict(
    open_run="dir=None, run=None",
    list_runs="dir=None",
    diff="a, b, rtol=1e-05, *, atol=0.0, ranks=None, match='names', name_map=None",
    load_graph="path",
)
METHODS = dict(
    dict.fromkeys(TABLES.split(), "*, engine='pandas', **filters"),
    tensor=ONE_TENSOR,
    evidence="alarm_id, rank=0",
    graph="rank=0",
    sql="query, parameters=None",
    timing_summary="**filters",
    losses="**filters",
    out_of_range="dtype='float16', *, scale=1, **filters",
    batch="step, rank=0",
    findings="",
    fusion_candidates="*, rank=0, min_launch_share=0.5",
    plot_timing="ax=None, *, time='self', top=8, depth=None, by='step', **filters",
    plot_values="ax=None, *, statistic='abs_sum', top=8, depth=None, by='step', **filters",
    plot_flame="ax=None, *, step=None, rank=0, depth=None",
    plot_heatmap="ax=None, *, statistic='rms', relative=False, top=40, depth=None, **filters",
    plot_gradient_flow="ax=None, *, depth=None, **filters",
    plot_histogram=f"{ONE_TENSOR}, *, ax=None",
    plot_image=f"{ONE_TENSOR}, *, ax=None",
    plot_loss="ax=None, *, by='step', **filters",
    plot_scalars="names, ax=None, *, by='step', **filters",
    plot_updates="ax=None, *, top=8, by='update', **filters",
    plot_exponents="ax=None, *, dtype='float16', **filters",
    plot_system="ax=None, **filters",
    plot_ranks="ax=None, **filters",
)
RESULTS = {
    analysis.Run: "id dir name info " + " ".join(METHODS),
    RunInfo: "name state reason start_ns ranks command cwd host versions git_commit kernel format_version"
    " outcome previous_attempt",
    Diff: "labels rtol first growth only_a only_b shared changed slower setup differs plot"
    " match pairs plot_depth save_map",
    Divergence: "step phase node output position rank step_b train_step difference evidence node_b tolerance cause",
    Graph: "title nodes parameters buffers node children walk",
    Node: "name kind op position module parent inputs clients outputs file line",
    Output: "dtype shape",
    Report: "ok node",
    NodeView: "name uid op_name shape dtype output kind module phase step file line",
    OpHook: "remove",
}
COMMANDS = dict(
    serve="--dir --listen --http --notify",
    where="--dir --json",
    runs="--dir --json",
    show="--top --dir --json",
    diff="--rtol --atol --ranks --match --map --save-map --table --dir --dir-b --json",
    report="-o --output --compare --dir --json",
    export="-o --output --to --follow --steps --rank --nodes --dir --json",
    graph="--depth --include --exclude --all --node --dot --stage --rewrites --function --rank --dir --json",
    replay="--alarm --rank --dir --json",
    audit="--advisories --dir --json",
    set="--level --timing --no-timing --checked --no-checked --include --exclude --every --tensor-limit --steps --reset"
    " --costs --no-costs --histograms --budget --timeout --dir --collector",
    status="--collector --json",
    prune="--older-than --max-size --tensors --graphs --dry-run --dir --json",
    deliver="--collector --dir --force",
    check="--steps --ignore --dir --json",
)
NOT_FOR_USERS = {Output: {"count", "index"}, OpHook: {"observe", "wants_inputs"}}


def parameters(function):
    found = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(found))[1:-1]


def public_names(cls):
    names = (
        {*dir(cls), *(field.name for field in dataclasses.fields(cls))} if dataclasses.is_dataclass(cls) else dir(cls)
    )
    assigned = re.findall(r"\bself\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(cls))
    return {name for name in (*names, *assigned) if not name.startswith("_")} - NOT_FOR_USERS.get(cls, set())


def test_the_functions_and_a_run_s_methods():
    assert set(analysis.__all__) == {*FUNCTIONS, "Run", "NotFound"}
    assert {name: parameters(getattr(analysis, name)) for name in FUNCTIONS} == FUNCTIONS
    assert {name: parameters(getattr(analysis.Run, name)) for name in METHODS} == METHODS


@pytest.mark.parametrize("cls", RESULTS)
def test_what_a_call_returns(cls):
    assert public_names(cls) == set(RESULTS[cls].split())


def test_the_commands_and_their_flags():
    found = {
        name: {flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in COMMANDS.items()}


def test_the_manual_spells_each_name():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    spelled = set(re.findall(r"\w+", code))
    for negation, flag in re.findall(r"--(\[no-\])?([\w-]+)", code):
        spelled |= {f"--{flag}", f"--no-{flag}" if negation else ""}
    names = " ".join([*analysis.__all__, *RESULTS.values(), *COMMANDS, *COMMANDS.values()])
    assert set(names.split()) - spelled - {"-o"} == set()


def test_the_version():
    assert collector("--version").stdout == f"nodetrace {importlib.metadata.version('nodetrace')}\n"
