"""Records of graphs and rewrites, their trajectories, and the audit."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import rewrite_graph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor_support import HAS_THE_REAL_BUGS, LOG_SQRT, log_sqrt, scanned, sparse_sum
from support import collector, plain, python, run_command, write_script

import analysis
import tracer

K = np.array([4, 9])
real_bugs = pytest.mark.skipif(not HAS_THE_REAL_BUGS, reason="this PyTensor has mended them")


@pytest.fixture(autouse=True)
def recording(finished):
    tracer.set_graph_recording(True)


def compiled(build, variable=pt.lvector, **options):
    k = variable("k")
    return pytensor.function([k], build(k), **options)


def audit(*arguments, status):
    return json.loads(collector("audit", *arguments, "--json", status=status).stdout)


def own(tmp_path, *lines):
    heading = ["[[advisory]]", 'package = "pytensor"', 'versions = ">=3"', 'link = "docs/bug.md"']
    (tmp_path / "own.toml").write_text("\n".join([*heading, *lines]))
    return "--advisories", tmp_path / "own.toml"


def test_a_record_is_written_at_the_first_call_only_and_beside_the_results(finished):
    used, _unused = compiled(log_sqrt, pt.dvector, name="used"), compiled(log_sqrt, name="unused")
    assert tracer.current_run() is None
    for _ in range(3):
        used(K)
    assert type(used.maker.linker).__name__ == "NumbaLinker" and used.vm.__name__ == "thunk"
    run = finished()
    graphs, rewrites = run.graphs(), run.rewrites()
    assert set(graphs.graph) == {"used"} and run.values().empty
    before = graphs[graphs.stage == "before"]
    assert before[["position", "op"]].to_numpy().tolist() == [[0, "input"], [1, "sqrt"], [2, "log"]]
    assert [list(before[column].iloc[2]) for column in ("inputs", "outputs")] == [["1"], ["float64[?]"]]
    assert f"pytensor=={pytensor.__version__}" in graphs.versions[0] and graphs.linker[0] == "NumbaLinker"
    event = rewrites[rewrites.rewrite == LOG_SQRT].iloc[0]
    assert (event.old, event.scope) == ("log(sqrt(k))", "outer") and event.file.endswith("pytensor_support.py")
    assert (len(plain("graphs")), len(plain("rewrites"))) == (len(graphs), len(rewrites))
    assert analysis.open_run("traces").info.state == "finished"


def test_a_change_of_directory_does_not_move_the_records(tmp_path, monkeypatch):
    tracer.step()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    compiled(pt.exp, name="late", mode="FAST_COMPILE")(K)
    assert tracer.finish() and not list(elsewhere.iterdir())
    assert set(plain("graphs", tmp_path / "traces").graph) == {"late"}


def test_trajectories(finished):
    tracer.set_trace_level(1)
    compiled(lambda k: pt.cumsum(log_sqrt(k)), pt.dvector, name="f")(K)
    run = finished()

    def graph(*flags, **options):
        return collector("graph", run.id, "--dir", run.dir, *flags, **options)

    assert "f/sqrt" in graph("--stage", "before").stdout and "f/sqrt" not in graph("--stage", "after").stdout
    assert f"{LOG_SQRT}: log(sqrt(k)) -> mul(" in graph("--rewrites").stdout
    position = run.graphs(nodes="f/composite").position.item()
    for flags in (["--stage", "after", "--node", position], ["--node", "f/composite"]):
        shown = graph(*flags).stdout
        assert "local_log_sqrt" in shown and "return pt.log(pt.sqrt(k))" in shown
    assert "local_log_sqrt" not in graph("--node", "f/cum_op").stdout
    assert "'before' or 'after'" in graph("--stage", "middle", status=2).stderr
    assert "no record of a function 'g'" in graph("--function", "g", status=2).stderr


def test_a_grouped_rewrite_has_its_own_name_and_a_refused_one_is_no_event(finished):
    @node_rewriter([pt.sin])
    def to_cos(fgraph, node):
        return [pt.cos(node.inputs[0])]

    @node_rewriter([pt.tan])
    def destroys_an_input(fgraph, node):
        return [type(node.op)(node.op.scalar_op, {0: 0})(*node.inputs)] if not node.op.destroy_map else None

    group = in2out(to_cos, destroys_an_input, name="group", failure_callback=lambda *args: None)
    mode = pytensor.compile.Mode("py", "fast_run").excluding("fusion").register((group, 99))
    compiled(lambda k: [pt.sin(k), pt.tan(k)], pt.dvector, mode=mode)(K)
    assert {"to_cos", "destroys_an_input", "group"} & set(finished().rewrites().rewrite) == {"to_cos"}


@real_bugs
@pytest.mark.parametrize(
    ("build", "variable", "advisory"),
    [
        (log_sqrt, pt.lvector, "pytensor-2379"),
        (log_sqrt, pt.dvector, None),
        (lambda k: scanned(lambda k, h: log_sqrt(k + h.astype("int64")), k, pt.zeros(())), pt.lvector, "pytensor-2379"),
        (lambda k: rewrite_graph(log_sqrt(k), include=["specialize"], clone=True) + 1, pt.lvector, "pytensor-2379"),
        (sparse_sum, pt.dvector, "pytensor-2349"),
        (lambda x: x + pt.zeros(2)[0].set(5.0), pt.dvector, None),
        (lambda x: pt.sqrt(pt.sqr(x)), pt.dvector, None),
    ],
    ids=["integers", "floats", "in a scan", "before compiling", "a short write", "a full write", "mended in 3.0.3"],
)
def test_the_real_bugs(finished, build, variable, advisory):
    _never_called = compiled(log_sqrt)
    compiled(build, variable, name="f")(K)
    finished()
    (result,) = audit(".", status=int(bool(advisory)))
    assert result["verdict"] == ("affected" if advisory else "clear")
    assert {(hit["advisory"], hit["function"]) for hit in result["hits"]} == ({(advisory, "f")} if advisory else set())
    assert all(hit["file"].endswith("pytensor_support.py") for hit in result["hits"])


@pytest.mark.parametrize(
    ("version", "build", "advisory", "verdict"),
    [
        ("3.0.2", lambda x: pt.sqrt(pt.sqr(x)), "pytensor-1952", "possibly affected"),
        ("2.26.1", lambda x: pt.switch(x > 5, x, 0) / pt.exp(x), "pytensor-1080", "affected"),
        ("2.26.1", lambda x: pt.switch(x > 5, 0, x) / pt.exp(x), None, "clear"),
    ],
)
def test_the_older_bugs_by_a_record_that_claims_their_version(finished, monkeypatch, version, build, advisory, verdict):
    function = compiled(build, pt.dvector, mode=pytensor.compile.Mode("py", "fast_run"))
    monkeypatch.setattr(pytensor, "__version__", version)
    function(K)
    finished()
    (result,) = audit(".", status=int(bool(advisory)))
    assert result["verdict"] == verdict and [hit["advisory"] for hit in result["hits"]] == [advisory] * bool(advisory)


def test_what_was_not_recorded_is_unknown_and_a_pickle_or_a_copy_keeps_its_history(finished):
    kept = compiled(log_sqrt, pt.dvector)
    data = pickle.dumps(kept)
    pickle.loads(data)(K), kept.copy()(K)
    assert (
        b"tracer" not in data.replace(b"nodetrace", b"").replace(b"tests/tracer", b"")
        and finished().rewrites().graph.nunique() == 2
    )
    early = compiled(log_sqrt, pt.dvector)
    tracer.set_graph_recording(True)
    early(K)
    finished()
    tracer.configure(collector=None, dir="deep/down/traces")
    tracer.set_trace_level(1)
    early(K)
    tracer.finish()
    assert [result["verdict"] for result in audit(".", status=0)] == ["clear", "unknown", "unknown"]
    shown = collector("audit", ".").stdout
    assert "compiled before recording began" in shown and "no graph record" in shown and "2 unknown, 1 clear" in shown


@pytest.mark.parametrize(
    ("lines", "verdict"),
    [
        ([f'rewrite = "{LOG_SQRT}"'], "affected"),
        ([f'rewrite = "{LOG_SQRT}"', 'when = [{ at = "0.0", ndim = 2 }]'], "clear"),
        ([f'rewrite = "{LOG_SQRT}"', 'when = [{ at = "0.0", shape = [2] }]'], "possibly affected"),
        (['op = "Sqrt"', "[[advisory.when]]", 'at = "0"', 'dtype = "float*"'], "affected"),
        (['op = "sqrt"', "[[advisory.when]]", 'dtype = "float32"'], "clear"),
    ],
)
def test_an_advisory_of_the_user_s(finished, tmp_path, lines, verdict):
    compiled(log_sqrt, pt.dvector)(K)
    finished()
    assert audit(".", *own(tmp_path, *lines), status=int(verdict != "clear"))[0]["verdict"] == verdict


def test_the_audit_needs_no_pytensor_and_outlives_pruning_but_not_damage(tmp_path, monkeypatch):
    monkeypatch.delenv("TRACER_COLLECTOR")
    program = "import pytensor, pytensor.tensor as pt\nk = pt.dvector()\npt.log(pt.sqrt(k)).eval({k: [4.0]})"
    python("-m", "tracer", "--record", write_script(tmp_path, program))
    collector("prune", "--older-than", "0s")
    without = "import sys; sys.modules['pytensor'] = None; from collector.commands import main; main()"
    flags = own(tmp_path, f'rewrite = "{LOG_SQRT}"')
    shown = run_command(sys.executable, "-c", without, "audit", ".", *flags, status=1).stdout
    assert "train.py:3  pt.log(pt.sqrt(k))" in shown and "function function, event" in shown
    shutil.rmtree("traces/rewrites")
    assert "events of function are missing" in audit(".", status=0)[0]["unknown"][0]
    next(tmp_path.glob("traces/graphs/*/*")).write_bytes(b"damaged")
    assert "cannot be read" in audit(".", status=0)[0]["unknown"][0]
