"""gradcheck on the differentiable ops of PyTorch's op_db. It must blame none that torch.autograd.gradcheck accepts."""

import argparse
import collections
import random
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import tracer

_MAX_ELEMENTS = 2000
"""Past this, PyTorch's own check runs in its fast mode."""


def cases(op, dtype, count):
    """Each is a function of the sample's differentiable tensors, and those tensors."""
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=True))
    for sample in random.Random(0).sample(samples, min(count or len(samples), len(samples))):
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

        def function(*tensors, sample=sample, leaves=leaves, structure=structure, places=places):
            given = dict(zip(places, tensors, strict=True))
            first, args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], structure)
            result = sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, first, *args, **kwargs))
            return tuple(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))

        if places:
            yield function, [leaves[at] for at in places]


def torch_accepts(op, function, tensors):
    """In double precision, as it needs. On copies, which rules out a sample that reads memory outside its input."""
    wide = [t.detach().to(torch.promote_types(t.dtype, torch.float64), copy=True).requires_grad_() for t in tensors]
    try:
        outputs = function(*wide)
        return any(y.requires_grad for y in outputs) and torch.autograd.gradcheck(
            function,
            wide,
            nondet_tol=op.gradcheck_nondet_tol,
            check_undefined_grad=False,
            fast_mode=sum(tensor.numel() for tensor in (*wide, *outputs)) > _MAX_ELEMENTS,
        )
    except Exception:
        return False


def planted(function):
    """The same function, whose gradients are 1% too large."""

    def faulty(*tensors):
        outputs = tuple(output.clone() for output in function(*tensors))
        for output in outputs:
            if output.requires_grad:
                output.register_hook(lambda gradient: None if gradient is None else 1.01 * gradient)
        return outputs

    return faulty


def verdicts(ops, dtype, count, plant=False):
    """Yields each op's name with gradcheck's report, on the samples that PyTorch accepts.

    With `plant`, only on those that it then rejects: a gradient of 0 stays right.
    """
    for op in ops:
        if op.supports_autograd and dtype in op.supported_backward_dtypes("cpu"):
            torch.manual_seed(0)
            for function, tensors in cases(op, dtype, count):
                if any(t.layout != torch.strided for t in tensors) or not torch_accepts(op, function, tensors):
                    continue
                if not (plant and torch_accepts(op, planted(function), tensors)):
                    yield op.full_name, tracer.gradcheck(planted(function) if plant else function, *tensors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float64", choices=["float64", "float32", "complex128"])
    parser.add_argument("--samples", type=int, default=3, help="for each op; 0 for all")
    parser.add_argument("--plant", action="store_true", help="make each gradient 1%% too large; none may pass")
    parser.add_argument("ops", nargs="*", help="names; all by default")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    chosen = [op for op in op_db if not options.ops or op.full_name in options.ops]
    if unknown := set(options.ops) - {op.full_name for op in chosen}:
        parser.error(f"op_db has no {', '.join(sorted(unknown))}")
    counts, names = collections.Counter(), set()
    for name, report in verdicts(chosen, getattr(torch, options.dtype), options.samples, options.plant):
        counts[report.ok] += 1
        names.add(name)
        if report.ok is not (not options.plant):
            print(f"{name}: {report}", flush=True)
    print(
        f"{options.dtype}: of {counts.total():,} samples of {len(names)} ops that torch.autograd.gradcheck "
        f"{'rejects' if options.plant else 'accepts'}, "
        f"{counts[True]:,} passed, {counts[None]:,} were undecided and {counts[False]:,} were blamed"
    )
    sys.exit(bool(counts[options.plant]))
