"""`tracer.gradcheck`. Only the files named `torch_*` import PyTorch."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer.core.leaves import leaves
from tracer.tools.gradcheck import reference as references
from tracer.tools.gradcheck import verdicts
from tracer.tools.gradcheck.arrays import ONE_OUTPUT, ArrayProblem, ShapeMismatch
from tracer.tools.gradcheck.report import Checked, Finding, Report, summarize
from tracer.tools.untraced import Rewind, untraced


def check(fn: Callable[..., Any], inputs: Sequence[Any], reference: Any, grad: Any) -> Report:
    try:
        return _check(fn, inputs, reference, grad)
    except (TypeError, AttributeError) as error:
        if len(inputs) == 1 and type(inputs[0]) is tuple:  # as `torch.autograd.gradcheck` takes them
            error.add_note("gradcheck() passed the tuple as one input. For several, write gradcheck(fn, *inputs).")
        raise


def _check(fn: Callable[..., Any], inputs: Sequence[Any], reference: Any, grad: Any) -> Report:
    for role, given in dict(fn=fn, reference=reference, grad=grad).items():
        if not callable(given) and (given is not None or role == "fn"):
            raise TypeError(f"gradcheck() takes a function as {role}, not {type(given).__name__}")
    name = getattr(fn, "__qualname__", None) or getattr(fn, "__name__", type(fn).__name__)
    name = name.rpartition("<locals>.")[2].removeprefix("_VariableFunctionsClass.")
    torch = sys.modules.get("torch")
    has_tensors = torch is not None and any(True for _ in leaves(inputs, (torch.Tensor,)))
    has_arrays = any(True for _ in leaves(inputs, (np.ndarray, np.generic)))
    if grad is not None and has_tensors:
        raise TypeError("grad= is for NumPy arrays. With tensors, put the gradient in a torch.autograd.Function.")
    is_model = torch is not None and isinstance(getattr(fn, "__self__", fn), torch.nn.Module)
    with untraced() as rewind, np.errstate(all="ignore"):
        if grad is None and (has_tensors or is_model or (torch and not has_arrays and reference is None)):
            from tracer.tools.gradcheck import torch_check

            return torch_check.check(name, fn, inputs, reference, rewind)
        if grad is None and reference is None:
            raise TypeError("NumPy has no autograd: give gradcheck() the gradient as grad=, or give it tensors")
        witness = "finite differences" if reference is None else "the reference" + ", in its outputs" * (grad is None)
        findings, notes = _check_arrays(fn, inputs, reference, grad, rewind)
        return summarize([Checked(name, findings)], name, witness, notes)


def _check_arrays(
    fn: Any, inputs: Sequence[Any], reference: Any, grad: Any, rewind: Rewind
) -> tuple[list[Finding], list[str]]:
    """Also returns notes on how the call was understood."""
    if reference is not None:
        findings = references.compare_outputs(*(ArrayProblem(f, None, inputs, rewind) for f in (fn, reference)))
        if findings or grad is None:
            return findings, []
    try:
        problem = ArrayProblem(reference or fn, grad, inputs, rewind)
    except ShapeMismatch as mismatch:
        name, wanted, found = mismatch.args
        hint = [("pattern", "a transpose")] * (found == wanted[::-1])
        return [Finding(False, name, [("shape", f"{list(found)}, and the input's is {list(wanted)}"), *hint])], []
    if not problem.variables:
        raise ValueError("gradcheck() has nothing to check: no input is a float, or grad returned None")
    findings, notes = verdicts.check(problem), []
    if findings and problem.summed > 1:
        notes.append(f"grad was taken as the gradient of the sum of all {problem.summed} outputs. {ONE_OUTPUT}")
    if not findings and problem.skipped:
        notes.append(f"not checked, since grad gave no gradient: {', '.join(problem.skipped):.300}")
    return findings, notes
