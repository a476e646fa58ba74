"""Trains a small Flax transformer with Optax to continue arithmetic sequences, under the tracer."""

import flax.linen as nn
import jax
import numpy as np
import optax

import tracer


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        qkv = nn.Dense(3 * width, name="qkv")(nn.LayerNorm(name="norm1")(x))
        q, k, v = jax.numpy.moveaxis(qkv.reshape(*x.shape[:2], 3, self.heads, -1), 2, 0)
        with jax.named_scope("attention"):
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        x = x + nn.Dense(width, name="proj")(mixed)
        hidden = nn.Dense(4 * width, name="up")(nn.LayerNorm(name="norm2")(x))
        with jax.named_scope("gelu"):
            hidden = nn.gelu(hidden)
        return x + nn.Dense(width, name="down")(hidden)


class Transformer(nn.Module):
    words: int = 32
    width: int = 32
    depth: int = 2
    heads: int = 4

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.words, self.width, name="embed")(tokens)
        for number in range(self.depth):
            x = Block(self.heads, name=f"block{number}")(x)
        return nn.Dense(self.words, name="head")(nn.LayerNorm(name="norm")(x))


def training(model, tokens, rate=3e-3):
    """The first state, and the step, which is not yet compiled."""
    optimizer = optax.adamw(rate)

    def loss_of(params, tokens):
        logits = model.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def train_step(state, tokens):
        params, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(params, tokens)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    params = jax.jit(model.init)(jax.random.key(0), tokens[:, :-1])["params"]
    return (params, optimizer.init(params)), train_step


def batches(count, words=32, size=16, length=17):
    random = np.random.default_rng(0)
    for _ in range(count):
        yield (random.integers(words, size=(size, 1)) + random.integers(1, 4, (size, 1)) * np.arange(length)) % words


if __name__ == "__main__":
    import analysis

    tracer.set_trace_level(1000)
    state, train_step = training(Transformer(), next(batches(1)))
    train_step = tracer.jax_jit(train_step, donate_argnums=0)
    for tokens in batches(200):
        state, loss = train_step(state, tokens)
    tracer.finish()

    run = analysis.open_run()
    print(run.steps().loss.iloc[::40].round(3).to_list())
    print(run.values(steps=199, nodes="Transformer.block0*")[["node", "phase", "rms", "max"]].to_string(index=False))
