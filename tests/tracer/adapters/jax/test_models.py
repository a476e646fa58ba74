"""Flax models, trained with Optax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from alarm_support import assert_quiet
from flax_transformer import Transformer, batches, training
from jax_support import code_of, rows, sgd

import tracer

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)


def test_a_transformer_has_the_same_losses_traced_or_not(finished):
    model, data = Transformer(width=16, depth=1), list(batches(12, size=4, length=9))
    start, train_step = training(model, data[0])

    def losses(step):
        state, found = jax.tree.map(jnp.copy, start), []
        for tokens in data:
            state, loss = step(state, tokens)
            found.append(float(loss))
        return found

    expected, traced = losses(jax.jit(train_step)), tracer.jax_jit(train_step, donate_argnums=0)
    tracer.set_trace_level(1000)
    np.testing.assert_allclose(losses(traced), expected, rtol=0, atol=1e-6)
    tracer.set_checked_mode(True)
    np.testing.assert_allclose(losses(traced), expected, rtol=0, atol=1e-6)
    run = finished()
    assert_quiet(run)
    assert run.notes().empty and expected[-1] < expected[0]
    steps = run.steps()
    np.testing.assert_allclose(steps.loss, expected * 2, rtol=0, atol=1e-6)
    assert list(steps.train_step) == list(range(24)) and list(steps.updates) == list(range(1, 25))
    nodes = run.nodes().set_index("node")
    parameters = nodes[nodes.kind == "parameter"]
    assert len(parameters) == len(jax.tree.leaves(start[0])) and parameters.trainable.all()
    assert set(rows(run, "backward", steps=0)) == set(nodes.index) - {"train_step"}
    assert nodes.parent["Transformer.block0.qkv.kernel"] == "Transformer.block0.qkv"
    qkv = nodes.loc["Transformer.block0.qkv"]
    assert (qkv.module, qkv.op, qkv.parent) == ("block0.qkv", "Dense", "Transformer.block0")
    assert list(qkv.inputs) == ["Transformer.block0.norm1"] and code_of(qkv).startswith("qkv = nn.Dense")


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.Dense(3, name="fc")(x)), None


class Net(nn.Module):
    layer: type = Layer

    @nn.compact
    def __call__(self, x):
        shared = self.layer(name="shared")
        return nn.Dense(1, name="head")(shared(shared(x)[0])[0])


@pytest.mark.parametrize("lift", [lambda layer: layer, nn.remat, nn.jit], ids=["plain", "remat", "jit"])
def test_each_call_of_a_module_has_its_own_value_and_gradient(finished, lift):
    model = Net(lift(Layer))
    variables = model.init(jax.random.key(0), X)
    tracer.set_trace_level(1_000_000)
    tracer.jax_jit(sgd(lambda variables, x: model.apply(variables, x).sum()))(variables, X)
    run, params = finished(), jax.tree.map(np.asarray, variables["params"])
    kernel, first = params["shared"]["fc"]["kernel"], np.tanh(X @ params["shared"]["fc"]["kernel"])
    second = np.tanh(first @ kernel)
    to_second = np.ones((4, 1)) @ params["head"]["kernel"].T
    to_first = (to_second * (1 - second**2)) @ kernel.T
    to_kernel = X.T @ (to_first * (1 - first**2)) + first.T @ (to_second * (1 - second**2))
    expected = {"Net.shared": (first, to_first), "Net.shared#2": (second, to_second)}
    for node, tensors in (expected | {"Net.shared.fc.kernel": (kernel, to_kernel)}).items():
        for phase, tensor in zip(("forward", "backward"), tensors, strict=True):
            np.testing.assert_allclose(run.tensor(node, 0, phase), tensor, atol=1e-5)
    assert not run.values().duplicated(["node", "phase", "output"]).any()
    modules = run.nodes().query("kind == 'module'").node
    assert list(modules) == ["Net.shared.fc", "Net.shared", "Net.shared.fc#2", "Net.shared#2", "Net.head", "Net"]


def test_scanned_layers_cast_parameters_and_inference(finished):
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
            return layers(name="layers")(x, None)[0]

    model = Stack()
    params = model.init(jax.random.key(0), X)["params"]

    def loss_of(params, x):
        return model.apply({"params": jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)}, x).sum()

    tracer.set_trace_level(1000)
    tracer.jax_jit(sgd(loss_of))(params, X)
    tracer.jax_jit(loss_of)(params, X)
    run = finished()
    wanted = {"Stack.layers.fc", "Stack.layers.fc#2", "Stack.layers.fc#3", "Stack.layers.fc.kernel"}
    assert wanted <= set(rows(run, "backward", steps=0)) and "Stack.layers.fc.kernel#2" not in rows(run)
    assert rows(run, steps=1)["Stack.layers.fc#3"] == pytest.approx(rows(run, steps=0)["Stack.layers.fc#3"])
    assert wanted <= set(rows(run, steps=1)) and list(run.steps().train_step.isna()) == [False, True]


def test_nnx_modules_and_parameters_have_their_paths(finished):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # that of Flax 0.12.12 cannot load on JAX 0.12.2

    class Mlp(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(3, 5, rngs=rngs), nnx.Linear(5, 1, rngs=rngs)])

        def __call__(self, x):
            return self.layers[1](nnx.relu(self.layers[0](x)))

    model, call = Mlp(nnx.Rngs(0)), nnx.Linear.__call__

    @tracer.jax_jit
    def step(model, x):
        return nnx.value_and_grad(lambda model: model(x).sum())(model)

    tracer.set_trace_level(1000)
    _, gradients = step(model, X)
    run = finished()
    layers = [f"Mlp.layers.{n}{part}" for n in (0, 1) for part in ("", ".kernel", ".bias")]
    assert set(rows(run, "backward")) == {"Mlp", *layers} and nnx.Linear.__call__ is call
    expected = np.abs(gradients["layers"][0]["kernel"][...]).sum()
    assert rows(run, "backward")["Mlp.layers.0.kernel"] == pytest.approx(expected)


@pytest.mark.parametrize("cast", [lambda x: x, lambda x: x.astype(jnp.bfloat16)], ids=["plain", "cast"])
def test_models_of_one_class_are_told_apart(finished, cast):
    model = nn.Dense(3, use_bias=False)
    a, b, constant = ({"params": {"kernel": size * jnp.eye(3)}} for size in (1.0, 2.0, 4.0))

    def chain(*params):
        x = jnp.ones(3)
        for own in params:
            x = model.apply(jax.tree.map(cast, own), x)
        return x.sum()

    tracer.set_trace_level(1000)
    tracer.jax_jit(lambda a, b: jax.grad(lambda a: chain(b, a, constant, b))(a))(a, b)
    tracer.jax_jit(lambda a, b: jax.grad(lambda both: chain(both["b"], both["a"]))(dict(a=a, b=b)))(a, b)
    tracer.jax_jit(lambda a: nn.Dense(3, use_bias=False, name="critic").apply(a, X))(a)
    run = finished()
    found = rows(run, steps=0, nodes="Dense*")
    assert {name: found[name] for name in ("Dense@2", "Dense", "Dense@2#2")} == {
        "Dense@2": 6,
        "Dense": 6,
        "Dense@2#2": 48,
    }
    for step in (0, 1):
        assert rows(run, steps=step, nodes="*.kernel") == {"Dense.kernel": 3, "Dense@2.kernel": 6}
    assert rows(run, "backward", steps=1, nodes="*.kernel") == {"Dense.kernel": 18, "Dense@2.kernel": 9}
    assert "Dense@2 has b['params']['kernel']" in run.notes().message[0] and "critic.kernel" in rows(run, steps=2)


def test_nnx_copies_under_remat_and_scan_keep_their_names(finished):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.fc = nnx.Linear(3, 3, rngs=rngs)

        def __call__(self, x):
            return self.fc(x)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b = Block(rngs), Block(rngs)
            self.stack = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))

        def __call__(self, x):
            again = nnx.remat(lambda block, x: block(x))
            x = again(self.a, again(self.b, x))
            return nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)

    model = Net(nnx.Rngs(0))
    tracer.set_trace_level(1000)
    tracer.jax_jit(lambda model: nnx.grad(lambda model: model(X).sum())(model))(model)
    run = finished()
    found = rows(run, nodes="*.fc")
    assert list(found) == ["Net.b.fc", "Net.a.fc", "Net.stack.fc"] and "Net.stack.fc#2" in rows(run, "backward")
    assert found["Net.b.fc"] == pytest.approx(np.abs(model.b(X)).sum())
    assert run.nodes().set_index("node").module["Net.a.fc"] == "a.fc"
