"""PyTorch's own samples, op_db and module_db, traced against untraced: outputs, gradients, inputs and buffers.

With modules as nodes, each must stay the same bit for bit. Checked mode and op nodes may move one by rounding, if
docs/limits.md lists it.
"""

import argparse
import collections
import contextlib
import enum
import gc
import io
import itertools
import os
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from processes import end, scratch, start_daemon
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import ModuleInfo, module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import tracer

MODES = {
    "modules": lambda: (tracer.set_trace_level(1_000_000), tracer.set_node_timing(True)),
    "checked": lambda: tracer.set_checked_mode(True),
    "ops": lambda: (tracer.configure(nodes="op"), tracer.set_trace_level(1000), tracer.set_node_timing(True)),
}
CONTEXTS = {
    "training": [],
    "lazy": [],  # the inputs are lazily conjugated or negated
    "autocast": [lambda: torch.autocast("cpu")],
    "no_grad": [torch.no_grad],
    "inference": [torch.inference_mode],
    "inference+autocast": [torch.inference_mode, lambda: torch.autocast("cpu")],
}
ENTRIES = {entry.name if isinstance(entry, ModuleInfo) else entry.full_name: entry for entry in (*op_db, *module_db)}

ENTRIES_PER_RUN = 25

MOVED_BY_ROUNDING = {
    *("prod", "cumprod", "masked.prod", "masked_fill", "nn.LinearCrossEntropyLoss"),
    *("linalg.svdvals", "linalg.eigvalsh", "linalg.matrix_norm", "linalg.cond", "norm.nuc"),
}
"""The list in docs/limits.md."""
NOT_REPEATABLE = {"linalg.lstsq", "linalg.lstsq.grad_oriented"}
"""Two untraced calls differ by rounding as well."""
MISSED_BY_AUTOCAST = {"linalg.pinv", "linalg.pinv.hermitian", "linalg.pinv.singular"}
"""Untraced, autocast rounds the last product inside these or makes it raise. docs/limits.md has them too."""
HAVE_ARBITRARY_PHASES = {"linalg.eig", "linalg.eigh", "linalg.svd", "svd", "svd_lowrank", "pca_lowrank"}
"""A loss must not depend on the phases of their complex vectors."""
ROUNDING_EPSILONS = {4: 100, 2: 4}
"""For floats of so many bytes: how many epsilons of a tensor's largest element count as rounding."""


class Verdict(enum.IntEnum):
    SAME = 0
    SAME_ERROR = 1
    ROUNDING = 2
    CHANGED = 3


class Sample(NamedTuple):
    name: str
    number: int
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class Model(nn.Module):
    """Calls any op or module. It has a parameter, so that the tracer takes it for a model."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def hold(self, function):
        self._modules.pop("function", None)
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def samples_of(name, dtype, count):
    """New tensors with the same values at each call, since an op may write to its inputs."""
    entry = ENTRIES[name]
    torch.default_generator.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    found = list((_module_calls if isinstance(entry, ModuleInfo) else _op_calls)(entry, dtype))
    numbers = sorted(random.Random(0).sample(range(len(found)), min(count or len(found), len(found))))
    return [Sample(name, number, *found[number]) for number in numbers]


def _op_calls(op, dtype):
    if dtype in op.supported_dtypes("cpu"):
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        for sample in op.sample_inputs("cpu", dtype, requires_grad=has_gradient, set_seed=False):
            yield op.op, (sample.input, *sample.args), sample.kwargs


def _module_calls(info, dtype):
    for training in (True, False) if dtype in info.supported_dtypes("cpu") else ():
        for sample in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training):
            if call := sample.forward_input:
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                yield module.to(dtype).train(training), call.args, call.kwargs


def outcome(model, sample, context):
    """All that the program could see of one call and its backward pass, by name."""
    model.hold(sample.function)
    torch.default_generator.manual_seed(0)
    args, kwargs = sample.args, sample.kwargs
    if context == "lazy":
        args, kwargs = tree_map_only(torch.Tensor, _lazy, (args, kwargs))
    inputs = _tensors((args, kwargs))
    try:
        with contextlib.ExitStack() as stack:
            for enter in CONTEXTS[context]:
                stack.enter_context(enter())
            result, has_graph = model(*args, **kwargs), torch.is_grad_enabled()
        is_unwritten = "empty" in sample.name
        seen = dict(outputs=[leaf.shape for leaf in _tensors(result)] if is_unwritten else tree_leaves(result))
        outputs = _tensors(result) if has_graph and not is_unwritten else []
        if roots := [_dense(output) for output in outputs if output.requires_grad]:
            sources = [tensor for tensor in (*inputs, *model.parameters()) if tensor.requires_grad]
            for source in sources:
                source.retain_grad()
            if sample.name in HAVE_ARBITRARY_PHASES:
                roots = [root.abs() for root in roots]
            torch.autograd.backward(roots, [torch.randn(root.shape, dtype=root.dtype) for root in roots])
            seen["gradients"] = [source.grad for source in sources]
    except Exception as error:
        return dict(error=[f"{type(error).__name__}: {str(error)[:60]}"])
    return seen | dict(inputs=inputs, buffers=list(model.buffers()), generator=[torch.rand(())])


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _lazy(tensor):
    if tensor.layout != torch.strided or not (tensor.is_complex() or tensor.is_floating_point()):
        return tensor
    values = tensor.detach()
    view = values.conj_physical().conj() if tensor.is_complex() else torch._neg_view(-values)
    return view.requires_grad_(tensor.requires_grad)


def _dense(tensor):
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


@torch.inference_mode()
def compare(found, expected):
    """The worst verdict, and the part that has it."""
    if found.keys() != expected.keys() or "error" in found:
        errors = found.get("error"), expected.get("error")
        is_same = "error" in found and errors[0] == errors[1]
        return (Verdict.SAME_ERROR, "") if is_same else (Verdict.CHANGED, f"errors {errors}")
    pairs = ((part, *pair) for part in found for pair in itertools.zip_longest(found[part], expected[part]))
    return max(((_verdict(one, other), part) for part, one, other in pairs), key=lambda pair: pair[0])


def _verdict(found, expected):
    if not (isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return Verdict.SAME if repr(found) == repr(expected) else Verdict.CHANGED
    forms = {(t.shape, t.dtype, t.layout, t.device, t.requires_grad) for t in (found, expected)}
    if len(forms) > 1:
        return Verdict.CHANGED
    if found.is_meta:
        return Verdict.SAME
    found, expected = (_dense(t.detach()).resolve_conj().resolve_neg() for t in (found, expected))
    if found.is_complex():
        found, expected = torch.view_as_real(found), torch.view_as_real(expected)
    differs = (found != expected) & ~(found.isnan() & expected.isnan())
    if not differs.any():
        return Verdict.SAME
    if not found.is_floating_point():
        return Verdict.CHANGED
    scale = expected.nan_to_num(0, 0, 0).abs().max().clamp_min(1)
    allowed = ROUNDING_EPSILONS[min(found.itemsize, 4)] * torch.finfo(found.dtype).eps * scale
    return Verdict.ROUNDING if (found - expected)[differs].abs().max() <= allowed else Verdict.CHANGED


def verdicts(names, dtype, context, modes=MODES, count=0):
    """Yields each sample's mode, name and number, with its verdict and the part that has it."""

    def all_samples():
        return [sample for name in names for sample in samples_of(name, dtype, count)]

    untraced = [outcome(Model(), sample, context) for sample in all_samples()]
    for mode in modes:
        model, samples, traced = Model(), all_samples(), []
        with contextlib.redirect_stderr(io.StringIO()):  # many samples hold a NaN, and get an alarm
            MODES[mode]()
            for sample in samples:
                tracer.step()
                traced.append(outcome(model, sample, context))
            assert tracer.finish(120)
        for sample, found, expected in zip(samples, traced, untraced, strict=True):
            yield mode, sample.name, sample.number, *compare(found, expected)


def is_allowed(mode, name, context, verdict):
    if mode != "modules" and "autocast" in context and name in MISSED_BY_AUTOCAST:
        return True
    may_move = name in NOT_REPEATABLE or (mode != "modules" and name in MOVED_BY_ROUNDING)
    return verdict <= (Verdict.ROUNDING if may_move else Verdict.SAME_ERROR)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--contexts", nargs="+", choices=CONTEXTS, default=list(CONTEXTS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "complex64"])
    parser.add_argument("--samples", type=int, help="of each entry; 0 for all. By default all in training, else 3")
    parser.add_argument("--only", nargs="+", choices=ENTRIES, metavar="NAME", help="such as linalg.pinv or nn.LSTM")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    gc.freeze()
    failures, rounded = 0, set()
    for context, dtype in itertools.product(options.contexts, options.dtypes):
        if "autocast" in context and dtype != "float32":
            continue  # autocast leaves other types alone
        count = 3 * (context != "training") if options.samples is None else options.samples
        counts, findings = collections.Counter(), set()
        names = options.only or list(ENTRIES)
        runs = (names[start : start + ENTRIES_PER_RUN] for start in range(0, len(names), ENTRIES_PER_RUN))
        found = (verdicts(part, getattr(torch, dtype), context, options.modes, count) for part in runs)
        for mode, name, number, verdict, part in itertools.chain.from_iterable(found):
            counts[verdict] += 1
            if verdict is Verdict.ROUNDING and name not in NOT_REPEATABLE:
                rounded.add(name)
            if not is_allowed(mode, name, context, verdict):
                if (name, mode, verdict) not in findings:
                    print(f"  {name}, sample {number}, {mode}: {verdict.name.lower()}: {part}", flush=True)
                findings.add((name, mode, verdict))
        failures += len(findings)
        tally = ", ".join(f"{counts[verdict]:,} {verdict.name.lower().replace('_', ' ')}" for verdict in Verdict)
        print(f"{context}, {dtype}: {counts.total() // len(options.modes):,} samples in each mode: {tally}", flush=True)
    print("Moved by rounding:", ", ".join(sorted(rounded)) or "none")
    return bool(failures)


if __name__ == "__main__":
    with scratch() as folder:
        os.environ["TRACER_DIR"] = str(folder / "spools")
        daemon, os.environ["TRACER_COLLECTOR"] = start_daemon(folder / "store")
        try:
            sys.exit(main())
        finally:
            end(daemon)
