import functools

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import Mode, optdb
from pytensor.graph.rewriting.basic import graph_rewriter, in2out, node_rewriter
from pytensor_support import HAS_THE_REAL_BUGS, log_sqrt, scanned, sparse_sum

import tracer

K = np.array([4, 9])
real_bugs = pytest.mark.skipif(not HAS_THE_REAL_BUGS, reason="this PyTensor has mended them")


def judge(build, variable, expected, mode=None):
    x = variable("x")
    output = build(x)  # built once, so that its ops are shared among the trials
    return lambda: np.allclose(pytensor.function([x], output, mode=mode)(K), expected)


@node_rewriter([pt.sin])
def sin_to_cos(fgraph, node):
    return [pt.cos(node.inputs[0])]


@node_rewriter([pt.arctan])
def harmless(fgraph, node):
    return [pt.arctan2(node.inputs[0], 1.0)]


@graph_rewriter
def drop_tanh(fgraph):
    for node in fgraph.toposort():
        if node.op == pt.tanh:
            fgraph.replace(node.outputs[0], node.inputs[0])


def planted(*rewriters):
    return Mode("py", "fast_run").register(*((rewriter, 0.7) for rewriter in rewriters))


@real_bugs
@pytest.mark.parametrize(
    ("name", "build", "variable", "expected"),
    [
        ("local_log_sqrt", log_sqrt, pt.lvector, np.log([2, 3])),
        ("local_add_of_sparse_write", sparse_sum, pt.dvector, K + 5),
        pytest.param(
            "local_log_sqrt",
            lambda k: scanned(lambda k, h: log_sqrt(k + 0 * h.astype("int64")), k, pt.zeros(())),
            pt.lvector,
            np.log([2, 3]),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "local_add_of_sparse_write",
            lambda x: scanned(lambda t, h: h + pt.zeros(1)[0].set(t), x, x)[-1],
            pt.dvector,
            K + 13,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["log_sqrt", "sparse_write", "log_sqrt in a scan", "sparse_write in a scan"],
)
def test_the_real_bugs(name, build, variable, expected, capsys):
    assert tracer.bisect_rewrites(judge(build, variable, expected)) == [name]
    assert f"excluding('{name}')" in capsys.readouterr().err


@real_bugs
def test_the_advice_works_and_eval_s_cache_does_not_fool_it(capsys, caplog):
    k = pt.lvector()
    output = log_sqrt(k)
    assert not output.eval({k: K}).any()
    assert tracer.bisect_rewrites(lambda: np.testing.assert_allclose(output.eval({k: K}), np.log([2, 3])) or True)
    advice, scope = next(line for line in capsys.readouterr().err.split("\n") if "mode = " in line), dict(globals())
    assert not caplog.records
    exec(advice.strip(), scope)
    assert judge(log_sqrt, pt.lvector, np.log([2, 3]), scope["mode"])()


def test_a_rewrite_with_no_registered_name(capsys):
    optdb["canonicalize"].register("a_pass", in2out(harmless, sin_to_cos), "planted")
    mode = Mode("py", "fast_run").including("planted")
    try:
        is_right = judge(lambda x: pt.sin(pt.arctan(x) * 1), pt.dvector, np.sin(np.arctan(K)), mode)
        assert tracer.bisect_rewrites(is_right) == ["sin_to_cos"]
    finally:
        optdb["canonicalize"].remove_tags("a_pass", "planted", "canonicalize")
    assert f"sin_to_cos is defined at {__file__}" in capsys.readouterr().err


def test_two_at_once_and_no_rows_in_the_run(finished):
    tracer.set_graph_recording(True)
    mode = planted(in2out(sin_to_cos), drop_tanh)
    is_right = judge(lambda x: pt.sin(x) + pt.tanh(x * 1), pt.dvector, np.sin(K) + np.tanh(K), mode)
    assert sorted(tracer.bisect_rewrites(is_right)) == ["drop_tanh", "sin_to_cos"]
    assert tracer.current_run() is None and not is_right()


@pytest.mark.parametrize(("expected", "words"), [(np.sin(K), "nothing to find"), (K, "rewrites are not to blame")])
def test_no_rewrite_is_guilty(expected, words, capsys):
    assert tracer.bisect_rewrites(judge(lambda x: pt.sin(x * 1), pt.dvector, expected, planted())) == []
    assert words in capsys.readouterr().err


def test_a_judge_that_is_no_judge():
    wrong = judge(pt.sin, pt.dvector, np.sin(K), planted(in2out(sin_to_cos)))
    for is_right, error, words in [
        (functools.cache(wrong), ValueError, "compiled nothing"),
        (lambda: wrong() or None, TypeError, "must return True or False"),
        (lambda: wrong() + {}["typo"], KeyError, "typo"),
        (False, TypeError, "takes a function"),
    ]:
        with pytest.raises(error, match=words):
            tracer.bisect_rewrites(is_right)
