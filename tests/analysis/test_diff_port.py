"""Diffing a port against its reference. benchmarks/port.py does so with the real distilgpt2."""

import copy
import json

import numpy as np
import pytest
import torch
from port_models import FAULTS, Port, plant, predict, small_gpt2
from support import collector
from torch import nn
from torch.nn import functional as F
from torch_support import Apply

import analysis
import tracer


def diff(a, b, **options):
    return analysis.diff(a, b, **dict(rtol="auto", match="values") | options)


def names(found):
    return found.first and (found.first.node, found.first.node_b)


def partners(found):
    return dict(zip(found.pairs.node, found.pairs.node_b, strict=True))


def tokens(seed=0, steps=1, size=(4, 17)):
    return torch.randint(96, (steps, *size), generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def gpt(finished):
    def record(model, batches=None, nodes="module", include=None, **options):
        tracer.configure(nodes=nodes, include=include)
        predict(model, tokens() if batches is None else batches, **options)
        return finished()

    return record


@pytest.fixture
def train(finished):
    def record(model, x, name=None, steps=1, level=1000, optimizer=torch.optim.SGD, rate=0.05):
        optimizer = optimizer(model.parameters(), lr=rate)
        tracer.watch(model, name or type(model).__name__)
        tracer.set_trace_level(level)
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).float().sub(1).square().mean().backward()
            optimizer.step()
        return finished()

    return record


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))


X = torch.randn(32, 8, generator=torch.Generator().manual_seed(1))


def test_a_right_port_pairs_up_and_lists_the_fused_layer(gpt):
    model = small_gpt2()
    reference, port = gpt(model), gpt(Port(model))
    found = diff(reference, port)
    assert not found.differs and "no difference above rtol=auto (1e-05" in str(found)
    block = "GPT2LMHeadModel.transformer.h.1"
    expected = {"": "", ".attn": ".attention", ".mlp.c_proj": ".down", ".attn.c_proj.weight": ".attention.out.weight"}
    assert all(partners(found)[block + a] == "Port.layers.1" + b for a, b in expected.items())
    assert f"{block}.attn.c_attn" in found.only_a and "no partner, in B" in str(found)
    assert {name.split(".")[4] for name in found.only_b} == set("qkv")
    assert found.pairs.backward.notna().all() and found.pairs.backward.max() < 1e-4
    assert analysis.diff(reference, port).shared == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_at_its_node(gpt, fault):
    model = small_gpt2()
    reference, port = gpt(model), Port(model)
    expected = plant(port, fault, 1)
    found = diff(reference, gpt(port))
    assert names(found) == expected and f"In B it is {expected[1]}." in str(found)
    assert fault == "epsilon" or found.pairs.node[found.pairs.forward_new.idxmax()] == expected[0]
    assert ("another epsilon" in str(found)) == (fault == "epsilon")
    assert ("is transposed" in str(found)) == (fault == "transposed")
    assert partners(found)["GPT2LMHeadModel.transformer.ln_f"] == "Port.norm"
    if fault == "scale":
        assert names(found := diff(reference, gpt(port, bfloat16=True))) == expected, found


def test_another_order_after_the_same_weights_is_no_layout(train):
    """A residual sum hides the effect, and the statistics but for the fingerprint are the right ones."""

    def model(change):
        torch.manual_seed(0)
        return Residual(nn.Sequential(Apply(change), nn.Linear(8, 8)))

    class Residual(nn.Module):
        def __init__(self, branch):
            super().__init__()
            self.fc, self.change = branch[1], branch[0].forward

        def forward(self, x):
            return x + self.fc(self.change(x)) / 100

    a, b = train(model(lambda x: x), X, "A"), train(model(lambda x: x.flip(0)).bfloat16(), X.bfloat16(), "B")
    assert names(diff(a, b)) == ("A.fc", "B.fc")


def test_what_a_map_leaves_out_is_paired_by_values_if_no_names_are_equal(train):
    (port := mlp())[3] = nn.Sigmoid()
    a, b = train(mlp(), X, "A"), train(port, X, "B")
    assert names(analysis.diff(a, b, "auto", name_map={"A.0": "B.0"})) == ("A.3", "B.3")
    with pytest.raises(analysis.NotFound, match="is a node of B"):
        analysis.diff(a, b, name_map={"B.0": "A.0"})


def test_full_tensors_find_the_other_gelu_in_bfloat16(gpt):
    model = small_gpt2(depth=1)
    model.transformer.h[0].mlp.c_fc.weight.data *= 2  # the two differ most for inputs near -3, as trained models have
    in_full = dict(level=1_000_000, include=["*.c_fc", "*.act", "*.up", "*.gelu"])
    reference, port = gpt(model, **in_full), Port(model)
    assert not (found := diff(reference, gpt(port, **in_full, bfloat16=True))).differs, found
    expected = plant(port, "gelu", 0)
    assert not (found := diff(reference, gpt(port, bfloat16=True))).differs, found
    found = diff(reference, gpt(port, **in_full, bfloat16=True))
    assert names(found) == expected and found.first.evidence.startswith("For the input -")


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_right_ports_of_other_seeds_and_sizes(gpt, seed):
    model = small_gpt2(seed, width=16 * (1 + seed % 4), depth=1 + seed % 3, heads=2 ** (seed % 3))
    batches, port = tokens(seed, size=(1 + seed % 3, 5 + 4 * seed)), Port(model)
    found = diff(gpt(model, batches), gpt(port, batches, bfloat16=seed % 2 == 1))
    assert not found.differs and found.shared > 20, found


@pytest.mark.slow
def test_training_with_adam_and_a_wrong_rate(gpt):
    def record(model, rate=1e-3, **options):
        return gpt(model, tokens(steps=4), optimizer=torch.optim.Adam(model.parameters(), rate), **options)

    model = small_gpt2(depth=1)
    ports = [Port(model) for _ in range(3)]
    reference = record(model)
    assert not (found := diff(reference, record(ports[0]))).differs, found
    assert not (found := diff(reference, record(ports[1], bfloat16=True))).differs, found
    first = diff(reference, record(ports[2], rate=2e-3)).first
    assert (first.step, first.node_b) == (1, "Port.tokens.weight") and "optimizers" in first.cause


@pytest.mark.slow
def test_ops_as_nodes(gpt):
    model = small_gpt2(depth=1)
    reference, port = gpt(model, nodes="op"), Port(model)
    assert not (found := diff(reference, gpt(port, nodes="op"))).differs, found
    expected = plant(port, "gelu", 0)
    assert names(diff(reference, gpt(port))) == expected
    node, node_b = names(diff(reference, gpt(port, nodes="op")))
    assert node.startswith(expected[0]) and node_b.startswith(expected[1])


@pytest.mark.slow
def test_weights_that_were_not_loaded_beside_and_inside_a_fused_layer(gpt):
    model = small_gpt2(depth=1)
    reference, port = gpt(model), Port(model)
    port.layers[0].attention.out.reset_parameters()
    first = diff(reference, gpt(port)).first
    assert first.node.endswith("attn.c_proj.weight") and "attention.out.weight was not loaded" in first.cause
    port = Port(model)
    port.layers[0].attention.k.reset_parameters()
    first = diff(reference, gpt(port)).first
    assert first.node_b == "Port.layers.0.attention.out"
    assert "differ when taken together" in first.cause and "attention.k" in first.cause


def test_flax_and_its_twin(train, finished):
    pytest.importorskip("flax")
    from port_support import Twin, train_flax

    images = np.random.default_rng(0).normal(size=(4, 5, 7, 3)).astype("float32")
    params, reference = train_flax(images), finished()

    def against(twin):
        tracer.set_trace_level(1000)
        optimizer = torch.optim.SGD(twin.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            twin(torch.tensor(images)).square().mean().backward()
            optimizer.step()
        return diff(reference, finished())

    found = against(Twin(params))
    assert not found.differs and found.growth.compared.min() > 30, found
    assert partners(found)["FlaxNet.Conv_0.kernel"] == "Twin.conv.weight"
    assert partners(found)["FlaxNet.LayerNorm_0.scale"] == "Twin.norm.weight"
    twins = [Twin(params) for _ in range(3)]
    twins[0].gelu.approximate, twins[1].norm.eps = "none", 1e-5
    twins[2].up.weight.data = twins[2].up.weight.data.T.contiguous()
    found = [against(twin) for twin in twins]
    assert [names(one) for one in found] == [
        ("FlaxNet.gelu", "Twin.gelu"),
        ("FlaxNet.LayerNorm_0", "Twin.norm"),
        ("FlaxNet.Dense_1", "Twin.up"),
    ]
    assert "Twin.up.weight is transposed" in found[2].first.cause


class Gated(nn.Module):
    def __init__(self, is_port=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.gate, self.up = nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(8, 16)
        self.act, self.down, self.is_port = nn.SiLU(), nn.Linear(16, 4), is_port

    def forward(self, x):
        x = self.first(x)
        return self.down(self.up(x) * self.act(self.gate(x)) if self.is_port else self.act(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow
def test_modules_in_another_order_pair_up_even_after_a_fault(train, dtype):
    reference, port = train(Gated(), X, "A"), Gated(is_port=True).to(dtype)
    right = diff(reference, train(copy.deepcopy(port), X.to(dtype), "B"))
    port.first.reset_parameters()
    wrong = diff(reference, train(port, X.to(dtype), "B"))
    assert not right.differs and wrong.first.node.startswith("A.first") and "not loaded" in wrong.first.cause
    for found in (right, wrong):
        assert found.shared == 14 and all(a[1:] == b[1:] for a, b in partners(found).items())


@pytest.mark.slow
def test_layers_that_have_each_other_s_weights(train):
    port = Gated()
    port.gate.weight, port.gate.bias, port.up.weight, port.up.bias = *port.up.parameters(), *port.gate.parameters()
    first = diff(train(Gated(), X, "A"), train(port, X, "B")).first
    assert first.cause == "B.up and B.gate have each other's weights."


@pytest.mark.slow
def test_swapped_axes_of_one_length_are_a_layout(train):
    class SequenceFirst(nn.Sequential):
        def forward(self, x):
            return super().forward(x.transpose(0, 1)).transpose(0, 1)

    x, port = X[:25].view(5, 5, 8), SequenceFirst(*mlp())
    reference = train(mlp(), x, "A", rate=0)
    assert not diff(reference, train(port, x, "B", rate=0)).differs
    port[3] = nn.Sigmoid()
    assert names(diff(reference, train(port, x, "B"))) == ("A.3", "B.3")


@pytest.mark.slow
def test_a_folded_batch_norm_in_channels_last(train):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)]
    model, images = nn.Sequential(*layers).eval(), torch.randn(2, 3, 9, 9)
    layers[1].running_var.uniform_(0.5, 2)
    folded = [nn.utils.fuse_conv_bn_eval(*layers[:2]), nn.ReLU(inplace=True), copy.deepcopy(layers[3])]
    port = nn.Sequential(*folded).to(memory_format=torch.channels_last)
    reference = train(model, images, "A", rate=0)
    found = diff(reference, train(port, images, "B", rate=0))
    assert not found.differs and partners(found)["A.1"] == "B.0" and "A.0" in found.only_a
    port[2].stride = 2, 2
    first = diff(reference, train(port, images, "B", rate=0)).first
    assert first.node_b == "B.2" and "shape" in first.evidence


@pytest.mark.slow
def test_a_difference_that_reaches_no_later_node_is_no_fault(train):
    model, port = mlp(), mlp()
    model[1], port[1] = nn.Identity(), Apply(lambda x: x * 4)
    port[0].weight.data /= 4
    port[0].bias.data /= 4
    reference = train(model, X, "A", rate=0)
    assert not (found := diff(reference, train(port, X, "B", rate=0))).differs, found
    port[3] = nn.Sigmoid()
    assert names(diff(reference, train(port, X, "B", rate=0))) == ("A.3", "B.3")


def set_weight(change):
    return lambda model: setattr(model[2].weight, "data", change(model[2].weight.data).contiguous())


def set_activation(function):
    return lambda model: model.__setitem__(3, Apply(function))


CAUSES = {
    "0.25 times A's, or 1/4": (set_activation(lambda x: x.tanh() / 4), "3"),
    "a flipped sign": (set_activation(lambda x: -x.tanh()), "3"),
    "same values in another order": (set_activation(lambda x: x.tanh().flip(0)), "3"),
    "2.weight was not loaded": (lambda model: model[2].reset_parameters(), "2"),
    "2.weight is transposed": (set_weight(torch.t), "2"),
    None: (set_activation(F.gelu), "3"),
}


@pytest.mark.parametrize("is_port", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cause", CAUSES)
def test_likely_causes(train, cause, is_port):
    change, node = CAUSES[cause]
    reference, port = train(mlp(), X, "Net"), mlp()
    change(port)
    if is_port:
        found = diff(reference, train(port.bfloat16(), X.bfloat16(), "Port"))
    else:
        found = analysis.diff(reference, train(port, X, "Net"))
    assert found.first.node.startswith(f"Net.{node}")
    if cause:
        assert cause in found.first.cause and f"Likely cause: {found.first.cause}" in str(found)
    else:
        assert found.first.cause is None


@pytest.mark.slow
def test_faults_of_the_backward_pass(train):
    reference, halved, cut = train(mlp(), X, "A"), mlp(), mlp()
    halved[3] = Apply(lambda x: (x.tanh() + x.tanh().detach()) / 2)
    cut[3] = Apply(lambda x: x.tanh().detach())
    first = diff(reference, train(halved, X, "B")).first
    assert (first.phase, first.node_b) == ("backward", "B.2") and "0.5 times" in first.cause
    first = diff(reference, train(cut, X, "B")).first
    assert first.node_b.startswith("B.2.") and first.evidence == "It has a gradient in A, and none in B."


@pytest.mark.slow
def test_auto_reports_the_jump_and_follows_the_dtype(train):
    reference, port = train(mlp(), X, "Net"), mlp()
    port[1] = Apply(lambda x: x.tanh() * (1 + 2e-5))
    assert diff(reference, train(copy.deepcopy(port), X, "B")).first.node == "Net.1"
    port[3] = nn.Sigmoid()
    first = diff(reference, train(port, X, "B")).first
    assert first.node == "Net.3" and "Net.1 is a little off" in first.evidence
    half = train(mlp().bfloat16(), X.bfloat16(), "Net")
    assert 'rtol="auto"' in analysis.diff(reference, half).first.cause
    assert not analysis.diff(reference, half, "auto").differs
    double = mlp().double()
    double[1] = Apply(lambda x: x.tanh() * (1 + 1e-8))
    assert diff(train(mlp().double(), X.double(), "A"), train(double, X.double(), "B")).first.node == "A.1"


def test_the_plots(train):
    port = mlp()
    port[3] = nn.Sigmoid()
    found = diff(train(mlp(), X, "A"), train(port, X, "$B$"))
    lines = {line.get_label(): line for line in found.plot_depth().lines}
    assert list(lines["forward"].get_ydata()) == list(found.pairs.forward[found.pairs.kind == "module"])
    assert lines["first difference"].get_xdata()[0] == 3
    assert "A.3" in found.plot().get_title("left")


@pytest.mark.slow
def test_runs_without_values(train):
    a, b = train(mlp(), X, "A", level=1), train(mlp(), X, "B", level=1)
    assert "level 1000" in str(diff(a, b)) and diff(a, b).pairs.empty
    assert not (found := diff(train(mlp(), X, level=0), train(mlp(), X, level=0))).differs, found
    with pytest.raises(analysis.NotFound, match="level 1000"):
        diff(a, b).plot_depth()


def test_a_name_map(train, tmp_path):
    port = mlp()
    port[3] = nn.Sigmoid()
    odd = 'B "2" \\ = [x]\x1b\x7fé'
    a, b = train(mlp(), X, "A"), train(port, X, odd)
    assert names(analysis.diff(a, b, name_map={"A*": f"{odd}*"})) == ("A.3", f"{odd}.3")
    assert analysis.diff(a, b, name_map={"*.*": "*.*", "A.3": None}).first.node == "A.4"
    assert names(diff(a, b, name_map={"A.1": f"{odd}.3"})) == ("A.1", f"{odd}.3")
    found = diff(a, b)
    assert "\x1b" not in str(found)
    found.save_map(path := tmp_path / "names.toml")
    lines = path.read_text(encoding="utf-8").splitlines()
    path.write_bytes(("\ufeff" + "".join(f"  {line}  # mine \r\n\r\n" for line in lines)).encode())
    assert analysis.diff(a, b, "auto", name_map=path).pairs.equals(found.pairs)


def test_bad_name_maps_and_options(train, tmp_path):
    a, b = train(mlp(), X, "A"), train(mlp(), X, "B")
    for name_map, words in [
        ({"A.2.wieght": "B.2.weight"}, "matches no node of A. Did you mean 'A.2.weight'"),
        ({"A.*.bias": "B.*.bais"}, "matches no node of B. Did you mean 'B.*bias'"),
        ({"A.*": "B.*.*"}, "pair no nodes"),
        ({"A.*.bias": "B*.bias"}, "the same text on both sides"),
        ({"A.1": "B.1", "A.3": "B.1"}, "to both 'A.1' and 'A.3'"),
        ({"A.1": 1}, "names to names"),
        (["A.1"], "a dict or the path"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            analysis.diff(a, b, name_map=name_map)
    for text, words in [
        (b"\nA.1 B.1", "line 2"),
        (b'A.1 = "B.1"', "in quotes"),
        (b"\xff\xfe", "not UTF-8"),
        (b"", "no entry"),
    ]:
        (path := tmp_path / "map.toml").write_bytes(text)
        with pytest.raises(ValueError, match=words):
            analysis.diff(a, b, name_map=path)
    for options, words in [(dict(match="value"), "'names' or 'values'"), (dict(rtol="tight"), "a number or 'auto'")]:
        with pytest.raises(ValueError, match=words):
            analysis.diff(a, b, **options)


def test_the_command(train):
    port = mlp()
    port[3] = nn.Sigmoid()
    a, b = train(mlp(), X, "A"), train(port, X, "B")
    runs = "diff", a.id, b.id, "--dir", a.dir
    shown = collector(*runs, "--match", "values", "--rtol", "auto", "--save-map", "m", "--table", status=1).stdout
    assert "forward, A.3\n  In B it is B.3." in shown and "A.4.bias, B.4.bias" in shown
    found = json.loads(collector(*runs, "--map", "m", "--json", status=1).stdout)
    assert (found["first"]["node_b"], found["match"], len(found["pairs"])) == ("B.3", "map", 12)
    assert "a number or auto" in collector(*runs, "--rtol", "tight", status=2).stderr


def test_full_tensors_of_one_number(finished):
    runs = []
    for factor in (1, 2):
        tracer.set_trace_level(1_000_000)
        torch.manual_seed(0)
        nn.Sequential(nn.Linear(4, 4), Apply(lambda x, factor=factor: factor * x.sum()))(torch.ones(4))
        runs.append(finished())
    assert names(diff(*runs, match="names")) == ("Sequential.1", "Sequential.1")
    assert names(diff(*runs, match="names", name_map={"Sequential.1": "Sequential.1"}))[0] == "Sequential.1"


def test_attention_is_not_paired_with_the_projection_that_has_its_weights(train):
    class ByHand(nn.Module):
        def __init__(self, attention):
            super().__init__()
            self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
            self.qkv.load_state_dict(dict(weight=attention.in_proj_weight, bias=attention.in_proj_bias))
            self.out.load_state_dict(attention.out_proj.state_dict())

        def forward(self, x):
            q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
            return self.out(F.scaled_dot_product_attention(q, k, v, scale=1 / 4).transpose(1, 2).flatten(2))

    class Port(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.attn, self.n1, self.n2 = ByHand(layer.self_attn), layer.norm1, layer.norm2
            self.mlp = nn.Sequential(layer.linear1, nn.ReLU(), layer.linear2)

        def forward(self, x):
            x = self.n1(x + self.attn(x))
            return self.n2(x + self.mlp(x))

    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), torch.randn(4, 10, 16)
    port = Port(copy.deepcopy(layer))
    assert names(diff(train(layer, x, "Layer"), train(port, x))) == ("Layer.self_attn", "Port.attn.out")
