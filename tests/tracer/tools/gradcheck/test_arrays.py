"""gradcheck on NumPy functions, with gradients that are written by hand."""

import dataclasses

import numpy as np
import pytest
from support import python

import tracer

both = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def dense(x, w, b):
    return np.tanh(x @ w + b)


def dense_backward(x, w, b, upstream):
    inner = upstream * (1 - dense(x, w, b) ** 2)
    return inner @ w.T, x.T @ inner, inner.sum(0)


def dense_inputs(dtype=np.float64):
    return normal(6, 4, dtype=dtype), normal(4, 4, dtype=dtype), normal(4, dtype=dtype)


@both
def test_a_right_backward_pass(dtype):
    report = tracer.gradcheck(dense, *dense_inputs(dtype), grad=dense_backward)
    assert (report.ok, report.node, str(report)) == (True, None, "gradcheck: dense agrees with finite differences")


@both
@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (np.negative, "the sign is flipped"),
        (lambda g: 1.01 * g, "1.01 times the true one"),
        (np.transpose, "last two axes are swapped"),
        (lambda g: g * (np.arange(4) != 2)[:, None], "only row 2 is wrong"),
        (lambda g: g * (np.arange(4) != 1), "only column 1 is wrong"),
        (np.zeros_like, "no gradient"),
    ],
)
def test_names_the_input_and_the_slip(slip, words, dtype):
    def backward(x, w, b, upstream):
        dx, dw, db = dense_backward(x, w, b, upstream)
        return dx, slip(dw), db

    report = tracer.gradcheck(dense, *dense_inputs(dtype), grad=backward)
    assert (report.ok, report.node) == (False, "dense")
    assert words in str(report) and str(report).count("gradient of  ") == 1, report
    assert f"input 1, {np.dtype(dtype)}[4, 4]" in str(report)


def test_the_gradient_of_a_loss_is_shown_as_it_is():
    x = np.array([1.0, 2.0, 3.0])
    report = tracer.gradcheck(lambda x: (x**2).sum(), x, grad=lambda x: np.array([2.0, 5.0, 6.0]))
    assert "worst element  [1] is 5, and finite differences give 4\n" in str(report)


@dataclasses.dataclass
class Point:
    a: np.ndarray
    b: np.ndarray


X, Y = normal(3), normal(3, seed=1)
FORMS = {
    "a ufunc": lambda k: (np.sin, [X], np.cos if k == 1 else np.sin),
    "a float": lambda k: (lambda t: t**3, [1.5], lambda t: k * 3 * t**2),
    "a list of floats": lambda k: (lambda p: p[0] * p[1], [[2.0, 3.0]], lambda p: [p[1], k * p[0]]),
    "an array for a list": lambda k: (lambda p: p[0] * p[1], [[2.0, 3.0]], lambda p: np.array([p[1], k * p[0]])),
    "an array for a list of one": lambda k: (lambda p: p[0] ** 2, [[2.0]], lambda p: np.array([k * 2 * p[0]])),
    "an array for two floats": lambda k: (lambda a, b: a * b, [2.0, 3.0], lambda a, b: np.array([b, k * a])),
    "None in a dataclass": lambda k: (lambda p: p.a @ p.b, [Point(X, Y)], lambda p: Point(None, k * p.a)),
    "a dict for a dataclass": lambda k: (lambda p: p.a @ p.b, [Point(X, Y)], lambda p: dict(b=k * p.a, a=p.b)),
    "the first input only": lambda k: (np.dot, [X, Y], lambda x, y: k * y),
    "None for an input": lambda k: (np.dot, [X, Y], lambda x, y: (None, k * x)),
    "one array twice": lambda k: (np.dot, [X, X], lambda x, y: (y, k * x)),
    "integers between": lambda k: (lambda x, n, y: x**n * y, [X, 2, Y], lambda x, n, y: (n * x * y, k * x**n)),
    "a dict": lambda k: (lambda p: p["a"] @ p["b"], [dict(a=X, b=Y)], lambda p: dict(b=k * p["a"], a=p["b"])),
    "a dataclass": lambda k: (lambda p: p.a @ p.b, [Point(X, Y)], lambda p: Point(p.b, k * p.a)),
    "a list and data": lambda k: (lambda p, n: n * p[0] @ p[1], [[X, Y], 2], lambda p, n: [n * p[1], k * n * p[0]]),
    "two outputs": lambda k: (lambda x: (x**2, x.sum()), [X], lambda x, u: 2 * x * u[0] + k * u[1]),
    "an integer output": lambda k: (lambda x: (x**2, np.argsort(x)), [X], lambda x, u: k * 2 * x * u[0]),
    "complex numbers": lambda k: (np.sin, [X + 1j * Y], lambda z, u: k * u * np.cos(z).conj()),
    "in place": lambda k: (lambda x: np.exp(x, out=x), [X], lambda x, u: np.multiply(u, k * np.exp(x), out=u)),
    "Fortran order": lambda k: (np.sin, [normal(3, 5).T], lambda x: k * np.cos(x)),
    "half precision": lambda k: (np.sin, [X.astype(np.float16)], lambda x: k * np.cos(x)),
    "an empty input": lambda k: (lambda x, y: x.sum() + y, [X[:0], Y], lambda x, y: (x, k * np.ones(3))),
}


@pytest.mark.parametrize("factor", [1, 1.1])
@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_inputs_and_gradients(form, factor):
    function, inputs, grad = FORMS[form](factor)
    before = repr(inputs)
    report = tracer.gradcheck(function, *inputs, grad=grad)
    assert report.ok is (factor == 1), report
    assert repr(inputs) == before


def test_a_pass_says_which_inputs_it_left_out():
    report = tracer.gradcheck(dense, *dense_inputs(), grad=lambda x, w, b, u: dense_backward(x, w, b, u)[:2])
    assert report.ok and str(report).endswith("\nnot checked, since grad gave no gradient: input 2")


def test_a_misspelt_key_is_not_skipped():
    with pytest.raises(ValueError, match=r"the keys \['db'\], which the input lacks, and nothing for \['b'\]"):
        tracer.gradcheck(lambda p: p["a"] @ p["b"], dict(a=X, b=Y), grad=lambda p: dict(a=p["b"], db=0 * Y))


def test_a_function_that_also_returns_its_gradient_or_a_cache():
    report = tracer.gradcheck(lambda x: (x @ x, 2 * x), X, grad=lambda x: 2 * x)
    assert report.ok is False and "the sum of all 2 outputs" in str(report)
    with pytest.raises(ValueError, match="last argument is a tuple of gradients"):
        tracer.gradcheck(lambda x: (np.sin(x), (x, x)), X, grad=lambda x, u: u * np.cos(x))


def test_integers_alone():
    with pytest.raises(ValueError, match="no input is a float"):
        tracer.gradcheck(np.square, np.arange(3), grad=lambda x: 2 * x)


def test_a_gradient_of_the_wrong_shape():
    report = tracer.gradcheck(np.sin, normal(2, 3), grad=lambda x: np.cos(x).T)
    assert report.ok is False and "[3, 2], and the input's is [2, 3]" in str(report) and "a transpose" in str(report)


def test_the_global_generator_is_replayed_and_put_back():
    def keep(x):
        return np.random.rand(*x.shape) < 0.5

    np.random.seed(0)
    assert tracer.gradcheck(lambda x: x * keep(x), normal(50), grad=lambda x, u: u * keep(x)).ok
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_no_verdict_at_a_kink():
    report = tracer.gradcheck(np.abs, np.array([0.0, 1.0]), grad=np.sign)
    assert report.ok is None and "a kink" in str(report)


def softmax(x):
    shifted = np.exp(x - x.max(-1, keepdims=True))
    return shifted / shifted.sum(-1, keepdims=True)


def slow_softmax(x):
    return np.array([np.exp(row) / np.exp(row).sum() for row in x])


def softmax_backward(x, upstream):
    y = softmax(x)
    return y * (upstream - (upstream * y).sum(-1, keepdims=True))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_against_a_reference(dtype):
    x = normal(5, 7, dtype=dtype)
    assert "agrees with the reference, in its outputs" in str(tracer.gradcheck(softmax, x, reference=slow_softmax))
    assert tracer.gradcheck(softmax, x, reference=slow_softmax, grad=softmax_backward).ok
    report = tracer.gradcheck(lambda x: softmax(x.T).T, x, reference=slow_softmax, grad=softmax_backward)
    assert report.ok is False and "wrong output in <lambda>" in str(report)
    report = tracer.gradcheck(softmax, x, reference=slow_softmax, grad=lambda x, u: u * softmax(x))
    assert report.ok is False and "wrong gradient in softmax" in str(report)


def test_an_output_that_is_nan_where_the_reference_s_is_not():
    x = np.array([[1000.0, 0.0]])
    assert "[0, 0] is nan, and the reference gives 1" in str(tracer.gradcheck(slow_softmax, x, reference=softmax))


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ([X], dict(), TypeError, "give gradcheck.. the gradient as grad="),
        ([X], dict(grad=X), TypeError, "a function as grad, not ndarray"),
        ([X], dict(grad=lambda: 0), TypeError, "must take the 1 input,"),
        ([X], dict(grad=lambda x: None), ValueError, "nothing to check"),
        ([X], dict(grad=lambda x: "cos"), TypeError, "arrays of numbers, not str"),
        ([X], dict(grad=lambda x: (x, x)), ValueError, "2 gradients for 1 floating inputs"),
        ([np.arange(3)], dict(grad=np.cos), ValueError, "nothing to check"),
    ],
)
def test_bad_input(inputs, options, error, message):
    with pytest.raises(error, match=message):
        tracer.gradcheck(np.sin, *inputs, **options)


def test_a_traced_function_leaves_no_rows(finished):
    tracer.set_trace_level(1000)
    layer = tracer.node(dense)
    layer(*dense_inputs())
    assert tracer.gradcheck(layer, *dense_inputs(), grad=dense_backward).ok
    assert list(finished().values().node) == ["dense"]


def test_it_needs_no_torch():
    program = "import sys, numpy as np, tracer; print(tracer.gradcheck(np.sin, 1.0, grad=np.cos).ok, *sys.modules)"
    ok, *modules = python("-c", program).stdout.split()
    assert ok == "True" and "torch" not in modules
