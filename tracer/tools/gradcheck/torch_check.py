"""Checks a PyTorch function or model: its custom functions, then the whole, and then its modules if need be."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tracer.tools.gradcheck import reference as references
from tracer.tools.gradcheck import verdicts
from tracer.tools.gradcheck.patterns import FLAT, NO_GRADIENT
from tracer.tools.gradcheck.report import Checked, Finding, Report, summarize
from tracer.tools.gradcheck.torch_nodes import Capture, Node, intercepted, with_own_gradients
from tracer.tools.gradcheck.torch_problem import BackwardFailed, Invocation, TorchProblem, can_vary, tensors_in
from tracer.tools.stand_ins import eager_with_gradients
from tracer.tools.untraced import Rewind

_BORROWED = (
    "it is right only with a contiguous copy of the gradient that it is given. "
    "Does its backward pass overwrite that gradient, or assume its strides?"
)
_ALL_INPUTS = "All floating inputs were checked. To leave out a target or a mask, call requires_grad_() on the others."


def check(name: str, fn: Callable[..., Any], inputs: Sequence[Any], reference: Any, rewind: Rewind) -> Report:
    for given in (fn, reference):
        if isinstance(given, type) and issubclass(given, torch.autograd.Function):
            raise TypeError(f"gradcheck() takes {given.__name__}.apply, not the class {given.__name__}")
    with eager_with_gradients(), intercepted(), contextlib.ExitStack() as stack:
        capture = Capture(stack)
        *parts, root = _capture(capture, name, fn, inputs, rewind)
        problem = TorchProblem(root.call, rewind)
        if not problem.variables:
            raise ValueError(f"gradcheck() has nothing to check: {name} has no dense floating input, and no parameter")
        functions = [node for node in parts if node.function_class]
        if reference is not None:
            trusted = _capture_reference(capture, reference, root.call, rewind)
            pair = [TorchProblem(call, rewind, all_outputs=True) for call in (root.call, trusted)]
            compare = partial(_guarded, _compare, *pair, problem)
            whole = Checked(root.name, compare())
            is_gradient_wrong = any(f.ok is False and f.what == "gradient" for f in whole.findings)
            culprits = [_check(node, rewind) for node in functions if is_gradient_wrong]
            culprits = [result for result in culprits if result.ok is False]
            # A straight-through estimator differs from finite differences by design, so it is the last suspect.
            culprits.sort(key=lambda result: _shows(result, FLAT))
            if is_gradient_wrong and not culprits:
                culprits = _borrowers(functions, compare)
            return summarize([*culprits, whole], root.name, "the reference")
        results = [_check(node, rewind) for node in functions]
        if all(result.ok is not False for result in results):
            check_whole = partial(_guarded, verdicts.check, problem)
            whole = Checked(root.name, check_whole())
            if whole.ok is False and (culprits := _borrowers(functions, check_whole)):
                return summarize([*culprits, whole], root.name)
            results += [] if whole.ok else _check_modules([node for node in parts if not node.function_class], rewind)
            results += [whole] if all(result.ok is not False for result in results) else []
        is_guessed = len(root.call.varied) > 1 and not any(tensor.requires_grad for tensor in tensors_in(inputs))
        last = results[-1]
        fails_on_some = 0 < sum(f.subject.startswith("input") for f in last.findings) < len(root.call.varied)
        may_be_target = fails_on_some and last.node == root.name and (last.ok is None or _shows(last, NO_GRADIENT))
        return summarize(results, root.name, notes=[_ALL_INPUTS] * (is_guessed and may_be_target))


def _shows(result: Checked, pattern: str) -> bool:
    return any(("pattern", pattern) in finding.details for finding in result.findings)


def _borrowers(functions: list[Node], check_whole: Callable[[], list[Finding]]) -> list[Checked]:
    """Functions that are right alone, and yet spoil the whole. Each class is blamed at its first call."""
    firsts = {node.function_class: node for node in reversed(functions)}

    def is_cured(classes: set[Any]) -> bool:
        with with_own_gradients(classes), contextlib.suppress(Exception):  # a sparse gradient has no such copy
            return not check_whole()
        return False

    needed = set(firsts)
    if not needed or not is_cured(needed):
        return []
    for cls in firsts:
        if len(needed) > 1 and is_cured(needed - {cls}):
            needed.remove(cls)
    blamed = [node for node in functions if node.function_class in needed and firsts[node.function_class] is node]
    return [Checked(node.name, [Finding(False, "", [("pattern", _BORROWED)])], node.source) for node in blamed]


def _capture(capture: Capture, name: str, fn: Any, inputs: Sequence[Any], rewind: Rewind) -> list[Node]:
    """If no input requires a gradient, all floating ones get one; in a model, all that it gives one."""

    def run(varied: set[int]) -> list[Node]:
        rewind()
        return capture.run(name, Invocation(fn, inputs, {}, varied))

    floating = {id(tensor): tensor for tensor in tensors_in(inputs) if can_vary(tensor)}
    if varied := {key for key, tensor in floating.items() if tensor.requires_grad}:
        return run(varied)
    call = run(set())[-1].call
    if floating and any(parameter.requires_grad for parameter in call.parameters.values()):
        call.varied = set(floating)
        problem = TorchProblem(call, rewind)
        with contextlib.suppress(Exception):  # as from a loss that has no derivative for its target
            upstream = [np.ones_like(output) for output in problem.outputs({}, False)]
            found = problem.gradients(upstream, range(len(floating)), False)
            varied = {key for key, gradient in zip(floating, found, strict=True) if gradient is not None}
        return run(varied)
    return run(set(floating))


def _capture_reference(capture: Capture, reference: Any, call: Invocation, rewind: Rewind) -> Invocation:
    """It gets the inputs in a finer type if it needs that."""
    errors = []
    for dtype in (None, torch.float32, torch.float64):
        rewind()
        trusted = Invocation(reference, call.args, {}, call.varied, dtype=dtype)
        try:
            capture.run("the reference", trusted)
            break
        except Exception as error:
            errors.append(error)
    else:
        raise errors[0]
    # What rounding does to the reference sets the tolerance, so it should round as the checked model does.
    ours, theirs = _coarsest(call), _coarsest(trusted)
    if ours and theirs and torch.finfo(ours).eps > torch.finfo(theirs).eps:
        with contextlib.suppress(Exception):
            TorchProblem(narrow := dataclasses.replace(trusted, dtype=ours), rewind).outputs({}, False)
            return narrow
    return trusted


def _coarsest(call: Invocation) -> torch.dtype | None:
    types = {call.type_of(t) for t in tensors_in((call.args, call.parameters)) if t.is_floating_point()}
    return max(types, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def _check_modules(nodes: list[Node], rewind: Rewind) -> list[Checked]:
    """A module that contains a wrong one is not blamed for it."""
    results, excused = [], set()
    for node in nodes:
        if node not in excused:
            results.append(_check(node, rewind))
        if node in excused or results[-1].ok is False:
            excused.add(node.parent)
    return results


def _check(node: Node, rewind: Rewind) -> Checked:
    try:
        findings = _guarded(verdicts.check, TorchProblem(node.call, rewind))
    except Exception as error:
        findings = [Finding(None, "", [("because of", f"an error when it is called again by itself: {error!r:.300}")])]
    return Checked(node.name, findings, node.source)


def _compare(problem: TorchProblem, reference: TorchProblem, alone: TorchProblem) -> list[Finding]:
    """Parameters that the reference lacks are checked by finite differences, on `alone`."""
    if findings := references.compare_outputs(problem, reference):
        return findings
    findings, unpaired = references.compare_gradients(problem, reference)
    return findings + _guarded(partial(verdicts.check, only=unpaired), alone)


def _guarded(check: Callable[..., list[Finding]], *problems: TorchProblem) -> list[Finding]:
    try:
        return check(*problems)
    except BackwardFailed as failure:
        if failure.problem is not problems[0]:
            raise failure.__cause__ from None  # type: ignore[misc]
        cause = f"{type(failure.__cause__).__name__}: {failure.__cause__!s:.400}"
        return [Finding(False, "", [("backward raises", cause)])]
