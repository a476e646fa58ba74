"""A result that the loss does not use gives no gradient rows, as in eager mode, and takes none from those it uses."""

import pandas as pd
import pytest
import torch
from compiled_support import KEY, compile_function, compile_module
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import batch

import tracer


class TwoHeads(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.trunk, self.main, self.extra = (nn.Linear(4, 4) for _ in range(3))
        self.act, self.flat = nn.Tanh(), nn.Flatten(0)
        self.function = function

    def heads(self, hidden):
        return self.main(hidden), self.act(self.extra(hidden))

    def forward(self, x):
        return self.function(self, self.trunk(x))


def overwritten(model, hidden):
    main = model.main(hidden)
    main[:2] = model.extra(hidden)[:2]
    main[2:].add_(model.act(hidden)[2:])
    return main, model.flat(hidden * 2)


def detached(model, hidden):
    extra = model.extra(hidden)
    return model.main(hidden) * extra.detach(), extra


def zero(model, hidden):
    """A gradient that is computed, and is 0, keeps its rows."""
    return model.main(hidden) + 0 * model.extra(hidden), model.act(hidden)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


FUNCTIONS = {
    "custom function": lambda model, hidden: tuple(map(Reversed.apply, model.heads(Reversed.apply(hidden)))),
    "two heads": TwoHeads.heads,
    "views": lambda model, hidden: (model.main(hidden[None])[0], model.flat(model.extra(hidden))),
    "checkpoint": lambda model, hidden: checkpoint(model.heads, hidden, use_reentrant=False),
    "overwritten": overwritten,
    "detached": detached,
    "zero": zero,
}


def gradients(finished, function, how, level=1000):
    """The loss uses the first result in step 0, the second in step 1, and both in step 2."""
    torch.manual_seed(0)
    model = how(TwoHeads(function), backend="aot_eager", fullgraph=True)
    tracer.set_trace_level(level)
    for used in (slice(1), slice(1, 2), slice(2)):
        sum(result.square().sum() for result in model(batch())[used]).backward()
    run = finished()
    rows = run.values(phase="backward") if level == 1000 else run.shapes(phase="backward")
    return rows[~rows.node.str.endswith(("weight", "bias"))].drop(columns="position").set_index(KEY).sort_index()


@pytest.mark.parametrize(
    ("name", "how", "level"),
    [
        ("two heads", compile_module, 1000),
        ("overwritten", compile_module, 1000),
        *(
            pytest.param(name, compile_module, 1000, marks=pytest.mark.slow)
            for name in ("custom function", "views", "checkpoint", "detached", "zero")
        ),
        pytest.param("two heads", compile_function, 1000, marks=pytest.mark.slow),
        pytest.param("two heads", compile_module, 1, marks=pytest.mark.slow),
    ],
)
def test_the_gradient_rows_are_those_of_eager_mode(finished, name, how, level):
    found, expected = (gradients(finished, FUNCTIONS[name], way, level) for way in (how, lambda model, **_: model))
    assert len(expected)
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5, atol=1e-6, check_categorical=False)
