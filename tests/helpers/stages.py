"""What each page of the manual takes for granted. A page with no function here gets the names of `Stage`."""

import contextlib
import importlib
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_support
from port_models import Port, plant, predict, small_gpt2
from support import NUMPY_PROGRAM, ROOT, start_python, write_script
from torch import nn
from torch_support import batch, train

import tracer

MODULES = dict(
    {name: name for name in ("analysis", "tracer", "torch", "pytensor", "jax", "optax")},
    np="numpy",
    nn="torch.nn",
    pt="pytensor.tensor",
    jnp="jax.numpy",
    nnx="flax.nnx",
)
PROGRAM = NUMPY_PROGRAM + "layer(np.ones(2)); layer(np.ones(2))\n"
SETUPS = {}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.encoder(x))


class Stage:
    """Has the usual imports, `model`, `x`, `train(model)` and train.py; and, if the code reads one, a stored run."""

    def __init__(self, page, code, cleanup):
        torch.manual_seed(0)
        self.cleanup = cleanup
        self.names = {
            name: importlib.import_module(MODULES[name]) for name in MODULES if re.search(rf"\b{name}\.", code)
        }
        self.names |= dict(__name__="__main__", model=Net(), x=batch(), train=lambda model: train(model, 3))
        self._trained = self.names["model"]
        write_script(".", PROGRAM)
        self.has_job = False
        self.uses_forks = page.stem in ("README", "tutorial") or page.parent.name == "guides"
        if self.uses_forks:
            write_script(".", from_tutorial("python"))
            Path("examples").symlink_to(ROOT / "examples")
        if page.stem.lower() in SETUPS:
            SETUPS[page.stem.lower()](self)
        elif not self.uses_forks and re.search(r"open_run|collector ", code):
            store_a_run()

    def go_on(self):
        """Trains under whatever the page has switched on."""
        train(self._trained, 2)


def from_tutorial(language):
    """Its first Python block is the train.py that each guide starts from, and its first diff plants a bug there."""
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)[1]


def edit_script(diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] or "\n" for line in lines if line[0] != mark) for mark in "+-")
    script = Path("train.py")
    assert script.read_text().count(old) == 1, f"train.py must have these lines once:\n{old}"
    script.write_text(script.read_text().replace(old, new))


def setup(function):
    SETUPS[function.__name__.removesuffix("_page").replace("_", "-")] = function
    return function


@contextlib.contextmanager
def recording(name, level=1000):
    tracer.configure(run=name, dir="traces")
    tracer.set_trace_level(level)
    tracer.set_node_timing(True)
    yield
    assert tracer.finish()


def store_a_run():
    with recording("baseline"):
        train(Net(), 5)


@setup
def readme_page(stage):
    edit_script(from_tutorial("diff"))


@setup
def trainers_and_clusters_page(stage):
    write_script(".", PROGRAM)  # or each of torchrun's ranks would import torch


@setup
def tracing_page(stage):
    stage.names["iteration"] = 501
    Path("my_package").mkdir()
    write_script("my_package", PROGRAM)


@setup
def checked_page(stage):
    stage.names |= dict(x=torch.randn(2, 5, 256), lengths=torch.tensor([5, 3]))


@setup
def silent_bugs_page(stage):
    imports = "import torch\nmodel = torch.nn.Linear(4, 2)\n"
    write_script(".", imports + "model(torch.ones(3, 4)).sum().backward()\n")


@setup
def debugger_page(stage):
    stage.go_on = lambda: train(stage.names["model"], 2)  # with no input, the debugger runs on


@setup
def findings_page(stage):
    stage.names["model"] = nn.Sequential(nn.Linear(4, 8), torch_support.Apply(lambda x: x * (1 + x.tanh()) / 2))


@setup
def report_page(stage):
    with recording("faster"):
        train(Net(), 2)
    store_a_run()
    Path.home().mkdir()
    (Path.home() / "traces").symlink_to(Path("traces").absolute())


@setup
def graph_page(stage):
    stage.names["model"] = torch_support.Net()
    with recording("baseline", level=1):
        train(stage.names["model"])


@setup
def diff_page(stage):
    Layers = type("Net", (nn.Sequential,), {})
    for name, nudge in dict(a=0, b=1e-4).items():
        torch.manual_seed(0)
        with recording(name):
            model = train(Layers(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), 3)
            with torch.no_grad():
                model[2].weight *= 1 + nudge
            train(model, 3)
    reference, tokens = small_gpt2(depth=1), torch.randint(96, (1, 2, 9))
    plant(port := Port(reference), "transposed", 0)
    for name, model in dict(reference=reference, port=port).items():
        with recording(name):
            predict(model, tokens, bfloat16=model is port)


@setup
def collector_page(stage):
    """A job of two ranks that is running."""
    code = """
    tracer.set_trace_level(1000)
    encoder = tracer.node(np.ones, name="Net.encoder.0")
    encoder(2)
    print(tracer.flush(), flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        encoder(2)
    """
    program = f"{NUMPY_PROGRAM}import select\n{textwrap.dedent(code)}"
    ranks = [start_python("-c", program, env=dict(TRACER_RUN_ID="baseline"), stdin=-1) for _ in range(2)]
    for rank in ranks:
        stage.cleanup.callback(rank.communicate, timeout=60)
    assert all(rank.stdout.readline() == "True\n" for rank in ranks)


@setup
def gradcheck_page(stage):
    def plain_attention(q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    random, float32_model = np.random.default_rng(0), Net()
    (half_model := Net().half()).load_state_dict(float32_model.half().float().state_dict())
    stage.names |= dict(zip("qkv", torch.randn(3, 2, 2, 5, 8), strict=True)) | dict(
        plain_attention=plain_attention,
        fused_attention=nn.functional.scaled_dot_product_attention,
        half_model=half_model,
        float32_model=float32_model,
        w=random.standard_normal((4, 2)),
        data=random.standard_normal((5, 4)),
        loss=lambda w, data: ((data @ w) ** 2).sum(),
        loss_gradient=lambda w, data: 2 * data.T @ data @ w,
        layer=lambda data, w: data @ w,
        layer_backward=lambda data, w, upstream: (upstream @ w.T, data.T @ upstream),
    )


@setup
def pytensor_page(stage):
    import pytensor
    import pytensor.tensor as pt

    x, w = pt.vector("x"), pytensor.shared(np.ones(3), "w")
    stage.names |= dict(x=x, w=w, loss=(x * w).sum() ** 2)
    stage.go_on = lambda: stage.names["train"](np.ones(3))


@setup
def audit_page(stage):
    import pytensor
    import pytensor.tensor as pt
    from pytensor_support import HAS_THE_REAL_BUGS

    if not HAS_THE_REAL_BUGS:
        pytest.skip("this PyTensor has mended the bug that the page shows")
    k = pt.lvector("k")
    scale = pt.log(pt.sqrt(k))
    for name, output, is_recorded in [("counts", scale, True), ("clear", k + 1, True), ("unknown", k + 1, False)]:
        tracer.configure(run=name, dir=Path.home() / "experiments" / name / "traces")
        tracer.set_graph_recording(is_recorded)
        tracer.step()
        pytensor.function([k], output, name="fit")([4])
        assert tracer.finish()
