"""gradcheck on PyTorch functions and models."""

import copy
import io
import random
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import Apply

import tracer

WIDTH = 16
FAULTS = {
    "sign": (lambda g, u, w: -g, "the sign is flipped"),
    "factor": (lambda g, u, w: 1.01 * g, "1.01 times the true one"),
    "transpose": (lambda g, u, w: u + u @ w.T, "a transpose"),
    "missing term": (lambda g, u, w: g - u, "a missing term"),
    "one row": (lambda g, u, w: g * torch.where(torch.arange(len(g)) == 5, 0.9, 1.0)[:, None], "only row 5 is wrong"),
}


class Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, fault):
        ctx.save_for_backward(x, w)
        ctx.fault = fault
        return x + x @ w.T

    @staticmethod
    def backward(ctx, u):
        x, w = ctx.saved_tensors
        g = u + u @ w
        return ctx.fault(g, u, w) if ctx.fault else g, u.T @ x, None


def as_alias(apply):
    """The method itself, bound before gradcheck can step in. For torch 2.16, see Platforms in docs/limits.md."""
    if isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        return apply
    return type("BoundAtEachCall", (), dict(__call__=property(lambda self: apply.__self__.apply)))()


mix = as_alias(Mix.apply)


class Layer(nn.Module):
    def __init__(self, activation, fault):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.activation, self.fault = activation, fault

    def forward(self, x):
        return self.activation(mix(x, self.weight, self.fault))


class Net(nn.Module):
    def __init__(self, fault=None, at=7, activation=torch.tanh):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(activation, fault if n == at else None) for n in range(20)))

    def forward(self, x):
        return self.layers(x)


def with_backward(forward, backward):
    """A custom function of one tensor; `backward(x, u)` is its gradient."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, u):
            return backward(*ctx.saved_tensors, u)

    return Custom.apply


def only_float32(x):
    assert x.dtype == torch.float32
    return x


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


both = pytest.mark.parametrize("dtype", [torch.float64, torch.float32])


@both
@pytest.mark.parametrize("fault", FAULTS)
def test_names_the_node_with_the_planted_fault(fault, dtype):
    plant, pattern = FAULTS[fault]
    report = tracer.gradcheck(Net(plant).to(dtype), torch.randn(8, WIDTH, dtype=dtype))
    assert (report.ok, report.node) == (False, "Net.layers.7/Mix"), report
    assert pattern in str(report) and "input 0, float" in str(report) and "nodes: 19 right, 1 wrong" in str(report)
    assert "mix(x, self.weight, self.fault)" in str(report)


@both
@pytest.mark.parametrize("activation", [torch.tanh, torch.relu, torch.sigmoid])
def test_passes_the_correct_model(activation, dtype):
    report = tracer.gradcheck(Net(activation=activation).to(dtype), torch.randn(8, WIDTH, dtype=dtype))
    assert (report.ok, report.node, bool(report)) == (True, None, True), report


@pytest.mark.parametrize("at", [0, 19])
def test_finds_a_fault_that_vanishes_on_its_way_to_the_output(at):
    model = Net(FAULTS["factor"][0], at, torch.sigmoid)
    x = torch.randn(8, WIDTH)
    assert tracer.gradcheck(lambda x: model(x).square().mean(), x).node == f"Net.layers.{at}/Mix"


@pytest.mark.parametrize("factor", [1.0, 1.01])
@pytest.mark.parametrize(("forward", "slope"), [(torch.sin, torch.cos), (torch.relu, lambda x: x > 0)])
def test_a_function_that_cannot_run_in_float64(forward, slope, factor):
    function = with_backward(lambda x: forward(only_float32(x)), lambda x, u: factor * u * slope(x))
    report = tracer.gradcheck(function, torch.randn(100, 50))
    assert report.ok is (factor == 1), report


def test_a_fault_only_in_float32():
    function = with_backward(torch.sin, lambda x, u: u * x.cos() * (1.01 if x.dtype == torch.float32 else 1))
    assert "1.01 times" in str(tracer.gradcheck(function, torch.randn(50)))


@pytest.mark.parametrize("size", [6, 300])
def test_the_worst_element(size):
    def backward(x, u):
        gradient = u * x.cos()
        gradient[4, 2] += 3
        return gradient

    report = tracer.gradcheck(with_backward(torch.sin, backward), torch.randn(size, size, dtype=torch.float64))
    assert report.node == "/Custom"
    assert "worst element  [4, 2] is" in str(report) and "only this element is wrong" in str(report)


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (torch.sin, lambda x, u: (u * x.cos()).T, "last two axes are swapped"),
        (torch.sin, lambda x, u: None, "no gradient"),
        (lambda x: x.sin().sum(), lambda x, u: x.cos(), "ignores the gradient that it is given"),
        (torch.sin, lambda x, u: u * x.cos() * x.sqrt() / x.sqrt(), "NaN or Inf in"),
        (torch.sin, lambda x, u: u[:2], "returned an invalid gradient"),
        (torch.floor, lambda x, u: u, "the true gradient is 0"),
    ],
)
def test_other_slips(forward, backward, words):
    report = tracer.gradcheck(with_backward(forward, backward), torch.randn(5, 5))
    assert report.ok is False and words in str(report), report


def test_complex_numbers():
    z = torch.randn(4, 3, dtype=torch.complex128)
    assert tracer.gradcheck(with_backward(torch.sin, lambda x, u: u * x.cos().conj()), z).ok
    report = tracer.gradcheck(with_backward(torch.sin, lambda x, u: u * x.cos()), z)
    assert report.ok is False and " part) is " in str(report)


unseeded = np.random.default_rng(0)


@both
@pytest.mark.parametrize(
    ("function", "values", "reason"),
    [
        (torch.relu, [0.0, 1.0, -2.0], "a kink"),
        (torch.abs, [0.0], "a kink"),
        (torch.amax, [1.0, 1.0, 0.0], "a kink"),
        (torch.median, [1.0, 1.0, 1.0], "a kink"),
        (torch.floor, [1.0, 2.0], "a kink"),
        (torch.sqrt, [0.0, 1.0], "a kink at the edge"),
        (lambda x: x * torch.tensor(unseeded.random(3)), [1.0, 2.0, 3.0], "randomness"),
        (lambda x: x.sin() + 1e15, [1.0, 2.0, 3.0], "rounding"),
        (lambda x: x + x.bfloat16().sin().to(x.dtype), [0.3, 0.7, 1.1, 2.3], "rounding"),
    ],
)
def test_says_what_prevents_a_verdict(function, values, reason, dtype):
    report = tracer.gradcheck(function, torch.tensor(values, dtype=dtype))
    assert (report.ok, report.node, bool(report)) == (None, None, False), report
    assert f"because of     {reason}" in str(report)


def test_a_fault_shows_beside_kinks():
    x = torch.randn(200).relu()
    assert tracer.gradcheck(with_backward(torch.abs, lambda x, u: 1.01 * u * x.sign()), x).ok is False


@both
@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1, 1e4])
@pytest.mark.parametrize("factor", [1.0, 1.01])
@pytest.mark.parametrize(
    ("forward", "slope"),
    [(torch.sin, torch.cos), (torch.log, torch.reciprocal), (lambda x: (1 + x).log(), lambda x: 1 / (1 + x))],
)
def test_inputs_of_any_scale(forward, slope, factor, scale, dtype):
    x = torch.rand(40, dtype=dtype) * scale
    report = tracer.gradcheck(with_backward(forward, lambda x, u: factor * u * slope(x)), x)
    assert report.ok is (factor == 1), report


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 4, sparse=True), nn.LSTM(4, 4, batch_first=True)

    def forward(self, tokens):
        states, (last, _) = self.lstm(self.embed(tokens))
        return dict(states=states, last=last, tokens=tokens)


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 3))


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (convolutional, lambda: torch.randn(4, 2, 8, 8)),
        (Recurrent, lambda: torch.randint(9, (3, 5))),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), lambda: torch.randn(2, 5, 8)),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3), nn.BatchNorm1d(3)), lambda: torch.randn(6, 3)),
        (lambda: nn.Linear(4, 4).bfloat16(), lambda: torch.randn(3, 4).bfloat16()),
    ],
)
def test_leaves_everything_as_it_was(make, inputs):
    model, x = make(), inputs()
    next(model.parameters()).grad = torch.ones_like(next(model.parameters()))

    def state():
        tensors = [x, *model.state_dict().values(), *(p.grad for p in model.parameters() if p.grad is not None)]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return [(t.dtype, t.tolist()) for t in tensors], list(map(id, model.parameters())), generators

    before = state()
    report = tracer.gradcheck(lambda x: (model(x), random.random(), np.random.rand()), x)
    assert report.ok, report
    assert state() == before and not x.requires_grad
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def test_blames_the_innermost_module_that_cuts_its_gradient():
    shared = Apply(lambda x: x * x.detach().sigmoid())
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Tanh(), shared), nn.Linear(3, 3), shared)
    report = tracer.gradcheck(tracer.watch(model, "gate"), torch.randn(4, 3))
    assert report.node == "gate.1.1" and "wrong gradient in gate.1.1#2" in str(report)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fault", [None, FAULTS["sign"][0]])
def test_under_a_checkpoint(reentrant, fault):
    layer = Layer(torch.tanh, fault)
    report = tracer.gradcheck(lambda x: checkpoint(layer, x, use_reentrant=reentrant), torch.randn(3, WIDTH))
    assert (report.ok, report.node) == ((False, "Layer/Mix") if fault else (True, None))
    assert layer.weight.grad is None


def test_an_op_from_torch_library():
    @torch.library.custom_op("tests::cube_it", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    def setup(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    cube.register_autograd(lambda ctx, u: 2 * u * ctx.saved_tensors[0] ** 2, setup_context=setup)
    report = tracer.gradcheck(nn.Sequential(nn.Linear(3, 3), Apply(cube)), torch.randn(4, 3))
    assert report.node == "Sequential.1/cube_it" and "0.667 times" in str(report)


def test_an_output_without_a_gradient_beside_others():
    x = torch.randn(4, 3)
    assert tracer.gradcheck(lambda x: (x.sin(), x.detach().mean()), x).ok
    assert tracer.gradcheck(lambda x: torch.native_layer_norm(x, [3], None, None, 1e-5), x).ok
    assert tracer.gradcheck(lambda x: x.detach().mean(), x).ok is False


class Cache:
    def __init__(self):
        self.states = []


class Attend(nn.Module):
    def forward(self, x, cache):
        cache.states.append(x)
        return torch.stack(cache.states).sum(0).sin()


def test_a_cache_among_the_arguments_starts_as_it_was_in_each_call():
    first, last, cache = Attend(), Apply(lambda x: x * x.detach()), Cache()
    report = tracer.gradcheck(lambda x, cache: last(first(first(x, cache), cache)), torch.randn(3), cache)
    assert report.node == "Apply" and "nodes: 2 right, 1 wrong" in str(report), report
    assert cache.states == []


def test_a_transformer_with_its_cache():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20, n_positions=8)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(20, (2, 6))
    assert tracer.gradcheck(model, tokens).ok
    model.transformer.h[0].mlp.act = Apply(lambda x: x * x.detach().sigmoid())
    report = tracer.gradcheck(model, tokens)
    assert report.node == "GPT2LMHeadModel.transformer.h.0.mlp.act" and "undecided" not in str(report), report


def test_a_step_function_with_outputs_of_many_sizes():
    x = torch.logspace(0, 3, 200, dtype=torch.float64).floor() + 0.5
    assert tracer.gradcheck(lambda x: x.floor() ** 2, x).ok


def test_op_hooks_and_the_debugger_see_nothing_of_it():
    seen, shown, x = [], io.StringIO(), torch.randn(2, WIDTH)
    model = tracer.debug_model(Layer(torch.tanh, FAULTS["sign"][0]), io.StringIO(), shown)
    with tracer.register_op_hook(lambda node, phase, value: seen.append(node.name)):
        assert tracer.gradcheck(model, x).node == "Layer/Mix"
        tracer.save_graph(model, "layer.graph", x)
        assert (seen, shown.getvalue()) == ([], "")
        model(x)
    assert "Layer" in seen and "Layer" in shown.getvalue()


def test_a_target_needs_no_gradient():
    model, x, target = nn.Linear(3, 1), torch.randn(4, 3), torch.rand(4, 1)
    assert tracer.gradcheck(lambda x, target: (model(x) - target.detach()).square(), x, target).ok
    assert tracer.gradcheck(lambda x, target: x - target.detach(), x.requires_grad_(), target).ok


def test_says_how_to_leave_out_a_target():
    x, target, hint = torch.rand(4), torch.tensor([0.0, 1, 1, 0]), "call requires_grad_() on the others"
    assert hint in str(tracer.gradcheck(nn.BCELoss(), x, target))
    assert hint in str(tracer.gradcheck(lambda x, target: x - target.detach(), x, target))
    assert hint not in str(tracer.gradcheck(lambda x, y: x * x.detach() + y, x, target))
    assert tracer.gradcheck(nn.BCELoss(), x.requires_grad_(), target).ok


@both
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_embedding_s_padding_row_needs_no_gradient(is_tied, dtype):
    model = nn.Sequential(nn.Embedding(6, 4, padding_idx=-2), nn.Tanh(), nn.Linear(4, 6)).to(dtype)
    if is_tied:
        model[2].weight = model[0].weight
    tokens = torch.tensor([[1, 2, 4, 4]])
    assert tracer.gradcheck(model, tokens).ok
    assert tracer.gradcheck(lambda tokens: model(tokens).sum(), tokens).ok
    model[0].scale_grad_by_freq = True
    assert tracer.gradcheck(model, torch.tensor([[1, 1, 2, 4]])).node == "Sequential.0"


@both
def test_no_gradient_is_sent_to_a_masked_output(dtype):
    x, mask = torch.randn(4, 4, dtype=dtype), torch.eye(4, dtype=torch.bool)

    def log_policy(x):
        return x.masked_fill(mask, -torch.inf).log_softmax(-1)

    assert tracer.gradcheck(log_policy, x).ok
    assert tracer.gradcheck(log_policy, x, reference=lambda x: log_policy(x).masked_fill(mask, -torch.inf)).ok
    assert tracer.gradcheck(lambda x: log_policy(x + 0.01 * x.detach()), x).ok is False


def test_a_pole_is_no_masked_output():
    report = tracer.gradcheck(torch.log, torch.tensor([0.0, 1.0]))
    assert report.ok is None and "the edge of the function's domain" in str(report), report


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize(
    ("backward", "around"),
    [
        (lambda x, u: u.mul_(2), lambda f, x: f(x) + x),
        (lambda x, u: 2 * u.view(-1).view(u.shape), lambda f, x: f(x).T),
        (lambda x, u: 2 * u.as_strided(u.shape, (3, 1)), lambda f, x: f(x).T),
    ],
    ids=["overwrites", "views", "assumes strides"],
)
def test_blames_a_function_that_needs_a_gradient_of_its_own(backward, around, has_reference):
    def model(double):
        innocent = with_backward(torch.sin, lambda x, u: u * x.cos())
        return nn.Sequential(Apply(innocent), Apply(lambda x: around(double, x)))

    reference = model(lambda x: 2 * x) if has_reference else None
    double = as_alias(with_backward(lambda x: 2 * x, backward))
    report = tracer.gradcheck(model(double), torch.randn(4, 3), reference=reference)
    assert report.node == "Sequential.1/Custom" and "a contiguous copy of the gradient" in str(report), report
    assert "Sequential.0" not in str(report)


def test_a_straight_through_estimator_is_the_last_suspect():
    def model(factor):
        sine = as_alias(with_backward(torch.sin, lambda x, u: factor * u * x.cos()))
        return nn.Sequential(Apply(as_alias(with_backward(torch.round, lambda x, u: u))), Apply(sine))

    assert tracer.gradcheck(model(2), torch.randn(5), reference=model(1)).node == "Sequential.1/Custom"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_against_a_reference(dtype):
    x = torch.randn(20, 30).to(dtype)

    def check(forward, backward):
        return tracer.gradcheck(with_backward(forward, backward), x, reference=lambda x: x * x.sigmoid())

    def slope(x, u):
        return u * x.sigmoid() * (1 + x * (1 - x.sigmoid()))

    assert check(nn.functional.silu, slope).ok
    assert "wrong output in /Custom" in str(check(nn.functional.gelu, slope))
    assert "the reference's are [[20, 30]]" in str(check(lambda x: x[0], slope))
    report = check(nn.functional.silu, lambda x, u: 1.1 * slope(x, u))
    assert (report.ok, report.node) == (False, "/Custom")
    assert "the reference gives" in str(report) and re.search(r"is 1\.(1|099)\d* times", str(report))


def test_a_model_against_a_reference_model():
    trusted, x = Net(), torch.randn(8, WIDTH)
    model = copy.deepcopy(trusted)
    assert tracer.gradcheck(model, x, reference=trusted).ok
    model.layers[3].fault = FAULTS["factor"][0]
    assert tracer.gradcheck(model, x, reference=trusted).node == "Net.layers.3/Mix"


def test_where_gradients_are_off():
    with torch.inference_mode():
        assert tracer.gradcheck(with_backward(torch.sin, lambda x, u: u * x.cos()), torch.randn(3)).ok


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tracer.gradcheck(torch.ones(2)), TypeError, "takes a function as fn, not Tensor"),
        (lambda: tracer.gradcheck(torch.sin, torch.ones(2), reference=1), TypeError, "a function as reference"),
        (lambda: tracer.gradcheck(torch.sin, torch.ones(2), grad=torch.cos), TypeError, "grad= is for NumPy"),
        (lambda: tracer.gradcheck(torch.sin, torch.arange(2)), ValueError, "nothing to check"),
        (lambda: tracer.gradcheck(Mix, torch.ones(2)), TypeError, "takes Mix.apply, not the class"),
        (lambda: tracer.gradcheck(torch.mul, (torch.ones(2), torch.ones(2))), TypeError, "the tuple as one input"),
        (lambda: tracer.gradcheck(lambda x: x.item(), torch.ones(1)), ValueError, "got float"),
        (lambda: tracer.gradcheck(torch.argmax, torch.ones(2)), ValueError, "argmax returned none"),
        (lambda: tracer.gradcheck(torch.sin, torch.ones(2, device="meta")), ValueError, "the meta device has none"),
        (lambda: tracer.gradcheck(nn.LazyLinear(2), torch.ones(2)), ValueError, "call the model once first"),
        (lambda: tracer.gradcheck(nn.Linear(3, 2), torch.ones(1, 2)), RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("nodes", ["module", "op"])
def test_adds_nothing_to_the_program_s_run(finished, nodes):
    zeros = torch.zeros(2)

    def train(tools):
        torch.manual_seed(0)
        tracer.configure(nodes=nodes)
        tracer.set_trace_level(1000)
        tracer.set_checked_mode(True, on_alarm="raise")
        model, x = convolutional(), torch.randn(4, 2, 8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        tools(model, x)
        assert tracer.current_run() is None
        for _ in range(2):
            loss = model(x).square().mean()
            tools(model, x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        run = finished()
        assert run.alarms().empty and run.notes().empty
        return run.values(), run.nodes(), run.shapes(), run.steps()[["step", "loss", "updates"]]

    def tools(model, x):
        assert tracer.gradcheck(model, x).ok
        assert tracer.gradcheck(lambda x: (tracer.step(), x.sqrt()), zeros).ok is None
        tracer.save_graph(model, "model.graph", x)

    for plain, checked in zip(train(lambda model, x: None), train(tools), strict=True):
        assert checked.to_csv().splitlines() == plain.to_csv().splitlines()
