"""A GPT-2 written from scratch, the faults to plant in it, and how to record it beside the one of transformers."""

import math

import torch
from torch import nn
from torch.nn import functional as F

import tracer


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale = heads, 1 / math.sqrt(width // heads)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        is_future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        weights = (q @ k.mT * self.scale).masked_fill(is_future, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(width), Attention(width, heads), nn.LayerNorm(width)
        self.up, self.gelu, self.down = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.gelu(self.up(self.norm2(x))))


class Port(nn.Module):
    """Takes its sizes and weights from a `GPT2LMHeadModel`."""

    def __init__(self, reference):
        super().__init__()
        config, body, width = reference.config, reference.transformer, reference.config.n_embd
        self.first_position = 0
        self.tokens, self.positions = nn.Embedding(config.vocab_size, width), nn.Embedding(config.n_positions, width)
        self.layers = nn.ModuleList(Layer(width, config.n_head) for _ in body.h)
        self.norm = nn.LayerNorm(width)
        alike = [(self.tokens, body.wte), (self.positions, body.wpe), (self.norm, body.ln_f)]
        for layer, block in zip(self.layers, body.h, strict=True):
            alike += [(layer.norm1, block.ln_1), (layer.norm2, block.ln_2)]
            attention = layer.attention
            _load([attention.q, attention.k, attention.v], block.attn.c_attn)
            _load([attention.out], block.attn.c_proj)
            _load([layer.up], block.mlp.c_fc)
            _load([layer.down], block.mlp.c_proj)
        for ours, theirs in alike:
            ours.load_state_dict(theirs.state_dict())

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]) + self.first_position)
        for layer in self.layers:
            x = layer(x)
        return F.linear(self.norm(x), self.tokens.weight)


def _load(linears, conv1d):
    weights, biases = conv1d.weight.T.chunk(len(linears)), conv1d.bias.chunk(len(linears))
    for linear, weight, bias in zip(linears, weights, biases, strict=True):
        linear.load_state_dict(dict(weight=weight, bias=bias))


FAULTS = dict(
    epsilon=("h.{}.ln_1", "layers.{}.norm1"),
    gelu=("h.{}.mlp.act", "layers.{}.gelu"),
    scale=("h.{}.attn.c_proj", "layers.{}.attention.out"),
    transposed=("h.{}.attn.c_proj", "layers.{}.attention.out"),
    positions=("wpe", "positions"),
)
"""The first node that each fault changes, in the reference and in the port. The attention's scores are no node."""


def plant(port, fault, depth):
    """Plants one of `FAULTS` in the layer `depth`, and returns the names of its node in both models."""
    layer = port.layers[depth]
    if fault == "epsilon":
        layer.norm1.eps = 1e-6
    elif fault == "gelu":
        layer.gelu.approximate = "none"
    elif fault == "scale":
        layer.attention.scale = 1
    elif fault == "transposed":
        layer.attention.out.weight.data = layer.attention.out.weight.data.T.contiguous()
    else:
        port.first_position = 1
    node, node_b = (name.format(depth) for name in FAULTS[fault])
    return f"GPT2LMHeadModel.transformer.{node}", f"Port.{node_b}"


def small_gpt2(seed=0, width=32, depth=2, heads=4):
    """With random weights, large enough for attention to matter, and no dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = dict(vocab_size=96, n_positions=64, n_embd=width, n_layer=depth, n_head=heads)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_projection = parameter.ndim == 2 and ".h." in name
            parameter.add_(torch.randn_like(parameter) * (len(parameter) ** -0.5 if is_projection else 0.1))
    return model


def predict(model, batches, level=1000, bfloat16=False, optimizer=None):
    """Traces one step for each batch of tokens, with its backward pass."""
    tracer.set_trace_level(level)
    for tokens in batches:
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            output = model(tokens[:, :-1])
        logits = getattr(output, "logits", output)
        F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()).backward()
        if optimizer:
            optimizer.step()
