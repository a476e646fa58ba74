"""Small ops and helpers for the PyTensor tests."""

import time

import pytensor
import pytensor.tensor as pt
from packaging.version import Version
from pytensor.graph import Apply, Op

HAS_THE_REAL_BUGS = Version(pytensor.__version__) < Version("3.3.1")
LOG_SQRT = "local_log_sqrt" if hasattr(pt.rewriting.math, "local_log_sqrt") else "local_log_sqrt_sqr"


class Double(Op):
    __props__ = ("pause_s",)

    def __init__(self, pause_s=0.0):
        self.pause_s = pause_s

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        time.sleep(self.pause_s)
        outputs[0][0] = 2 * inputs[0]


def scanned(step, sequence, start=None, mode=None):
    return pytensor.scan(step, sequences=[sequence], outputs_info=[start], return_updates=False, mode=mode)


def log_sqrt(k):
    return pt.log(pt.sqrt(k))


def sparse_sum(x):
    return x + pt.zeros(1)[0].set(5.0)
