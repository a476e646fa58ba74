"""In NumPy code, the alarm names the function that made the value which did the harm."""

import runpy

import numpy as np
import pytest
from alarm_support import assert_quiet, only_alarm
from torch_support import CASES

import tracer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = np.array([1.0, -1.0, 1.0])
MASK = np.array([0, -np.inf, 0])
HIDDEN = -np.inf


def node(name, function):
    return tracer.node(function, name=name)


root = node("root", lambda x, *unused: np.sqrt(x))
root_in_place = node("root", lambda x: np.sqrt(x, out=x))
mask = node("mask", lambda: MASK.copy())
hide = node("hide", lambda x: np.where(x > 0, x, -np.inf))
hide_with_a_constant = node("hide", lambda x: np.where(x > 0, x, HIDDEN))
softmax = node("softmax", lambda x: np.exp(x) / np.exp(x).sum())
exp = node("exp", lambda x: np.exp(1000 * x))
log = node("log", lambda x: np.log(x + 1))
normalize = node("normalize", lambda x: x / x.sum())
scale = node("scale", lambda x: 2 * x)
clean = node("clean", np.nan_to_num)
pad = node("pad", lambda x: np.append(x, np.nan))
count = node("count", lambda x: np.isnan(x).sum())
block = node("block", lambda x: scale(x))

ORIGINS = {
    "a mask before": (lambda x: np.exp(mask()) * root(x), "nan", "root"),
    "a mask beside the input": (lambda x: root(x, mask()), "nan", "root"),
    "masked scores after": (lambda x: root(x) * softmax(hide(x)), "nan", "root"),
    "a mask, and the caller's own code": (lambda x: np.exp(mask()) * np.sqrt(x), "nan", "net"),
    "masked scores, and the caller's own code": (lambda x: np.exp(scale(hide(x))) * np.sqrt(x), "nan", "net"),
    "a constant": (lambda x: np.exp(hide_with_a_constant(x)) * np.sqrt(x), "nan", "net"),
    "a row that is all masked": (lambda x: softmax(hide(-abs(x))), "nan", "softmax"),
    "a harmless overflow after": (lambda x: root(x) / (1 + exp(x)), "nan", "root"),
    "an overflow that does the harm": (lambda x: normalize(scale(exp(x))), "inf", "exp"),
    "an overflow, and a mask after": (lambda x: normalize(exp(x) + np.exp(mask())), "inf", "exp"),
    "the logarithm of 0": (lambda x: log(x) * 0, "inf", "log"),
    "a NaN that is mended": (lambda x: clean(scale(root(x))) + np.sqrt(x), "nan", "net"),
    "a NaN that is only counted": (lambda x: (count(y := root(x)), y), "nan", "root"),
    "padding after": (lambda x: root(x) + pad(x)[:3], "nan", "root"),
    "a NaN that is passed down": (lambda x: block(np.sqrt(x)), "nan", "net"),
    "an overwritten argument": (lambda x: root_in_place(x), "nan", "root"),
}


@pytest.mark.parametrize("case", ORIGINS)
def test_the_origin(finished, case):
    function, kind, name = ORIGINS[case]
    node("net", function)(X.copy())
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.node, alarm.phase) == (kind, name, "forward")


def test_the_sample(finished):
    runpy.run_path(str(CASES / "numpy_mask_blamed.py"))
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.node) == ("nan", "root")


def test_a_mask_that_is_given_to_the_program(finished):
    node("net", lambda x, mask: root(x, mask))(X, MASK)
    assert only_alarm(finished()).node == "root"


def test_an_inf_in_the_input_is_called_an_inf(finished):
    node("net", lambda x: normalize(x))(np.array([1, np.inf]))
    alarm = only_alarm(finished())
    assert (alarm.kind, alarm.node, alarm.phase, list(alarm["index"])) == ("inf", "net", "input", [1])


def test_values_that_do_no_harm(finished):
    node("net", lambda x: softmax(hide(x)) + clean(root(x)))(X)
    assert_quiet(finished())


def test_two_functions_of_one_name_have_their_own_ranks(finished):
    node("net", lambda x: x)(X)
    node("net", lambda x: x[None])(X)
    assert_quiet(finished())
