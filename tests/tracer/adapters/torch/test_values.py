"""Stored statistics and tensors against ones taken independently."""

import copy
import warnings

import numpy as np
import pytest
import torch
from support import plain
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import Apply, Net, abs_sum, abs_sums, batch, run_case, sgd, steps_of, train

import tracer
from tracer.core.statistics import Statistics
from tracer.core.twin import measure


def reference_sums(model, run_step):
    """Float64 abs-sums by node, from hooks on each module. No in-place op may follow a view."""
    root, forward, backward, handles = type(model).__name__, {}, {}, []

    def hook_for(base):
        def hook(module, args, output):
            calls = sum(name.split("#")[0] == base for name in forward)
            name = f"{base}#{calls + 1}" if calls else base
            first = output if isinstance(output, torch.Tensor) else output[0]
            forward[name] = abs_sum(first)
            if first.requires_grad:
                first.register_hook(lambda gradient: backward.update({name: abs_sum(gradient)}))

        return hook

    for path, module in model.named_modules():
        handles.append(module.register_forward_hook(hook_for(f"{root}.{path}".rstrip("."))))
    run_step()
    for path, parameter in model.named_parameters():
        forward[f"{root}.{path}"], backward[f"{root}.{path}"] = abs_sum(parameter), abs_sum(parameter.grad)
    for handle in handles:
        handle.remove()
    model.zero_grad()
    return forward, backward


@pytest.fixture(scope="module")
def distilgpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()


def language_step(model):
    torch.manual_seed(0)
    tokens = torch.randint(50257, (2, 16))
    output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    return output


def test_every_abs_sum_of_distilgpt2_by_plain_pandas(distilgpt2):
    expected = reference_sums(distilgpt2, lambda: language_step(distilgpt2))
    tracer.set_trace_level(1000)
    language_step(distilgpt2)
    assert tracer.flush()
    values = plain("values").query("output == 0")
    for phase, sums in zip(("forward", "backward"), expected, strict=True):
        rows = values[values.phase == phase]
        assert len(rows) == len(sums) > 150
        assert dict(zip(rows.node, rows.abs_sum, strict=True)) == pytest.approx(sums, rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16])
def test_exact_bits_of_distilgpt2(distilgpt2, finished, dtype):
    model = copy.deepcopy(distilgpt2).to(dtype)
    model.zero_grad()
    tracer.set_trace_level(1_000_000)
    logits = language_step(model).logits
    run = finished()
    expected = {("lm_head", "forward"): logits}
    for path, parameter in model.named_parameters():
        if ".h." not in path or ".h.3." in path:
            expected |= {(path, "forward"): parameter, (path, "backward"): parameter.grad}
    for (path, phase), tensor in expected.items():
        stored = run.tensor(f"GPT2LMHeadModel.{path}", 0, phase)
        assert (stored.dtype.name, stored.shape) == (str(dtype).removeprefix("torch."), tensor.shape)
        assert stored.tobytes() == tensor.detach().contiguous().view(torch.uint8).numpy().tobytes()
    assert run.steps().dropped_rows.sum() == 0


DENSE = torch.tensor([[0.0, -2.0, 0.0, 4.0], [1.0, 0.0, 0.0, -8.0]])
IMAGES = torch.arange(2 * 3 * 20 * 20.0).reshape(2, 3, 20, 20) - 700
KINDS = {
    "transposed": lambda: (DENSE.T, DENSE.T),
    "offset": lambda: (IMAGES[1, :, 3::2, 5:], IMAGES[1, :, 3::2, 5:]),
    "expanded": lambda: (DENSE[:1].expand(3, 4), DENSE[:1].expand(3, 4)),
    "channels last": lambda: (IMAGES.to(memory_format=torch.channels_last), IMAGES),
    "scalar": lambda: (torch.tensor(-3.0), torch.tensor(-3.0)),
    "empty": lambda: (torch.zeros(0, 3), torch.zeros(0, 3)),
    "int64": lambda: (DENSE.long(), DENSE),
    "bool": lambda: (DENSE > 0, DENSE > 0),
    "float16": lambda: (DENSE.half(), DENSE),
    "float8": lambda: (DENSE.to(torch.float8_e4m3fn), DENSE),
    "complex": lambda: (DENSE * (1 + 2j), DENSE * (1 + 2j)),
    "conjugated": lambda: ((DENSE * 1j).conj(), DENSE * -1j),
    "negated view": lambda: ((DENSE * 1j).conj().imag, -DENSE),
    "sparse": lambda: (DENSE.to_sparse(), DENSE),
    "sparse rows": lambda: (DENSE.to_sparse(1), DENSE),
    "sparse, not coalesced": lambda: (torch.sparse_coo_tensor([[1, 1]], [3.0, -1.0], (3,)), torch.tensor([0, 2.0, 0])),
    "sparse, empty": lambda: (torch.zeros(2, 2).to_sparse(), torch.zeros(2, 2)),
    "csr": lambda: (DENSE.to_sparse_csr(), DENSE),
    "mkldnn": lambda: (DENSE.to_mkldnn(), DENSE),
    "quantized": lambda: (torch.quantize_per_tensor(DENSE, 0.5, 0, torch.qint8), DENSE),
    "nested": lambda: (torch.nested.nested_tensor([DENSE[0], DENSE[1, :2]]), DENSE.flatten()[:6]),
    "jagged": lambda: (torch.nested.nested_tensor([DENSE[0], DENSE[1, :2]], layout=torch.jagged), DENSE.flatten()[:6]),
    "subclass": lambda: (DENSE.as_subclass(type("Mine", (torch.Tensor,), {})), DENSE),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_tensor(finished, kind):
    tensor, dense = KINDS[kind]()
    tracer.set_trace_level(1_000_000)
    Apply(lambda: tensor)()
    run = finished()
    row = run.values().iloc[0]
    expected = Statistics.unpack(measure(dense.contiguous().numpy()))
    assert tuple(row[list(Statistics._fields)]) == pytest.approx(expected, rel=1e-6, nan_ok=True)
    assert row.abs_sum == pytest.approx(abs(dense.numpy()).sum(), rel=1e-6)
    np.testing.assert_array_equal(run.tensor("Apply", 0).astype(dense.numpy().dtype), dense.numpy())


def freed():
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(4)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("meta", lambda module: module(torch.ones(4, device="meta"))),
        ("vmapped", lambda module: torch.vmap(module)(torch.ones(3, 4))),
        ("freed", lambda module: module(freed())),
        ("FakeTensor", lambda module: module(fake())),
    ],
)
def test_a_tensor_without_values_is_skipped_and_counted(finished, kind, call, capsys):
    tracer.set_trace_level(1000)
    for _ in range(2):
        call(nn.Identity())
    run = finished()
    assert run.values().empty
    assert run.steps().skipped_tensors.sum() == 2
    assert list(run.shapes()["shape"][0]) == [4]
    assert list(run.notes().topic) == [f"{kind} tensors"]
    assert capsys.readouterr().err.count("no values to read") == 1


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4)])
def test_an_output_that_is_overwritten_in_place(finished, shape):
    """On three axes a Linear returns a view, which the in-place op takes out of the graph."""
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(shape)
    expected = reference_sums(model, lambda: model(x).square().sum().backward())
    model[1].inplace = True
    tracer.set_trace_level(1000)
    model(x).square().sum().backward()
    run = finished()
    assert (abs_sums(run, "forward"), abs_sums(run, "backward")) == tuple(map(pytest.approx, expected))


def test_a_gradient_is_this_step_s_own(finished):
    model, inputs = Net(), [batch(), batch()]
    expected = [abs_sum(torch.autograd.grad(model(x).sum(), model.fc.weight)[0]) for x in inputs]
    tracer.set_trace_level(1000)
    for x in inputs:
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    assert list(finished().values(nodes="Net.fc.weight", phase="backward").abs_sum) == pytest.approx(expected)


def test_loss_scale_divides_statistics_and_not_tensors(finished):
    model, x = Net(), batch()
    expected = reference_sums(model, lambda: model(x).sum().backward())[1]
    tracer.set_trace_level(1_000_000)
    loss = model(x).sum()
    torch.amp.GradScaler("cpu", init_scale=1024).scale(loss).backward()
    run = finished()
    assert abs_sums(run, "backward") == pytest.approx(expected)
    assert (run.steps().loss.item(), run.steps().loss_scale.item()) == (loss.item(), 1024)
    assert (run.tensor("Net", 0, "backward") == 1024).all()


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_gives_the_same_rows(finished, reentrant):
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.block, self.checkpointed = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), False

        def forward(self, x):
            x = self.stem(x)
            for _ in range(2):
                x = checkpoint(self.block, x, use_reentrant=reentrant) if self.checkpointed else self.block(x)
            return self.block(x)

    model, x = Deep(), batch()
    expected = reference_sums(model, lambda: model(x).square().sum().backward())
    model.checkpointed = True
    tracer.set_trace_level(1000)
    model(x).square().sum().backward()
    run = finished()
    assert (abs_sums(run, "forward"), abs_sums(run, "backward")) == tuple(map(pytest.approx, expected))
    assert len(run.steps()) == 1 and run.notes().empty


def test_backward_s_gradient_wins_over_autograd_grad_s(finished):
    model, x = Net(), batch().requires_grad_()
    tracer.set_trace_level(1000)
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (3 * output.sum() + slope.square().sum()).backward()
    assert abs_sums(finished(), "backward")["Net"] == 3 * output.numel()

    tracer.set_trace_level(1000)
    (gradient,) = torch.autograd.grad(model(x).sum(), model.fc.weight)
    assert abs_sums(finished(), "backward")["Net.fc.weight"] == pytest.approx(abs_sum(gradient))


def test_parameters_under_torch_func_are_read_at_the_update(finished):
    tracer.set_trace_level(1000)
    run_case("func_vmap_grad")
    run = finished()
    assert steps_of(run, "Network.head.weight") == steps_of(run, "Network.head.weight", "backward") == [0, 1, 2, 3]


def test_structured_outputs_are_flattened(finished):
    tracer.set_trace_level(1)
    run_case("structured_outputs")
    shapes = finished().shapes(phase="forward", nodes=["Agent", "Agent.trunk"])
    found = [(row.node, row.output, list(row.shape)) for row in shapes.itertuples()]
    assert found == [("Agent.trunk", 0, [6, 8]), ("Agent.trunk", 1, [0]), ("Agent", 0, [6, 3])]


def test_parameters_of_modules_that_are_never_called(finished):
    tracer.set_trace_level(1000)
    attention, x = nn.MultiheadAttention(4, 2), batch()
    attention(x, x, x)[0].square().sum().backward()
    gradient = abs_sums(finished(), "backward")["MultiheadAttention.out_proj.weight"]
    assert gradient == pytest.approx(abs_sum(attention.out_proj.weight.grad))


def test_lazy_frozen_and_replaced_parameters(finished):
    tracer.set_trace_level(1000)
    model = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 1).requires_grad_(False))
    model(batch()).sum().backward()
    model[1].requires_grad_(True)
    model[0].weight = nn.Parameter(torch.ones(3, 4))
    train(model)
    run = finished()
    assert steps_of(run, "Sequential.0.weight") == steps_of(run, "Sequential.0.weight", "backward") == [0, 1]
    assert steps_of(run, "Sequential.1.weight", "backward") == [1]


def test_a_sparse_gradient(finished):
    tracer.set_trace_level(1000)
    table = nn.Embedding(1000, 3, sparse=True)
    table(torch.tensor([5, 5, 9])).sum().backward()
    row = finished().values(nodes="Embedding.weight", phase="backward").iloc[0]
    assert (row.numel, row.abs_sum, row.zero_count, row["min"], row["max"]) == (3000, 9, 2994, 0, 2)


def test_an_output_that_is_a_leaf(finished):
    tracer.set_trace_level(1000)
    model = Net()
    model.act = Apply(lambda x: model.fc.weight.new_ones(8).requires_grad_())
    with warnings.catch_warnings(action="error"):
        train(model, 2, sgd(model))
    assert steps_of(finished(), "Net.act", "backward") == [0, 1]
