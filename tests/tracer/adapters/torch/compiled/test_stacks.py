"""Compiled models as they are really trained."""

import pytest
import torch
from compiled_support import assert_same_values
from support import plain, python, write_script

import tracer

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
DDP = """
import torch
from torch import nn

class Sequential(nn.Sequential):
    def forward(self, x):  # Dynamo begins no region in PyTorch's own code
        return super().forward(x)

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512)) for _ in range(2)))
wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
wrapped = torch.compile(wrapped, backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    wrapped.zero_grad()
    wrapped(torch.ones(4, 512)).square().mean().backward()
    optimizer.step()
"""


def test_ddp_cuts_the_graph_in_the_middle_of_calls(tmp_path):
    launch = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=1",
        "-m",
        "--",
        "tracer",
    )
    python(*launch, "--level", 1000, "--timing", "--checked", write_script(tmp_path, DDP), env=LOOPBACK)
    values, nodes = plain("values").query("step == 2"), plain("nodes").set_index("node")
    modules = ["Sequential", *(f"Sequential.{block}{part}" for block in "01" for part in ("", ".0", ".1", ".2"))]
    assert values.node[values.node.isin(modules)].astype(str).value_counts().to_dict() == dict.fromkeys(modules, 2)
    assert set(nodes.parent[nodes.kind == "region"]) == {"Sequential"} and (nodes.kind == "region").sum() > 1
    assert not (tmp_path / "traces/alarms").exists()


def test_gpt2_with_checkpoints(finished):
    transformers = pytest.importorskip("transformers")

    def run(how):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20, use_cache=False)
        config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0
        model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(20, (2, 6))
        model.gradient_checkpointing_enable(dict(use_reentrant=False))
        model.disable_input_require_grads()
        tracer.set_trace_level(1000)
        how(model)(input_ids=tokens, labels=tokens).loss.backward()
        return finished()

    assert_same_values(run(torch.compile(backend="aot_eager")), run(lambda model: model), rtol=1e-4)
