"""What a Python stack says about a PyTorch program: whether it waits in a collective, and in which module it is."""

import linecache
import re
from typing import Any

import torch
from torch.nn import Module

from tracer.adapters.torch import internals, owners
from tracer.adapters.torch.parts import Parts
from tracer.core.adapter import Stack
from tracer.core.frames import self_in
from tracer.protocol import place_file as cell

_COLLECTIVES = re.compile(r"/torch/(distributed/(?!elastic|checkpoint)|nn/parallel/distributed)")
_WAITS_IN_PYTHON = re.compile(r"/torch/(_ops|futures/|utils/_|cuda/)|/lib/python3\.\d+/\w+\.py")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def read_stack(parts: Parts, stack: Stack) -> dict[str, Any]:
    """The columns of a place that differ from what the hooks have stored. The innermost frame is first."""
    found: dict[str, Any] = {}
    cells, step = parts.core.threads.place.cells, parts.core.steps.current
    if is_distributed() and _is_in_collective(stack):
        found["in_collective"] = True
    for frame, _ in stack:
        if frame.f_code is internals.FETCH_CODE and not internals.batches_taken_from(self_in(frame)):
            found["excuse"] = "starting a DataLoader"
    if cells[cell.PHASE] == cell.BACKWARD:
        return found | _in_custom_backward(parts, stack)
    modules = [self_in(frame) for frame, _ in stack if frame.f_code is internals.FAILED_CALL_CODE]
    if modules and not owners.unwrapped(modules[-1]).training and next(modules[-1].parameters(), None) is not None:
        found["excuse"] = "evaluating"
    if modules and cells[cell.NODE] == cell.NO_NODE and cells[cell.PHASE] != cell.DATA:
        found |= dict(phase="forward", node=_name_of(parts, modules)[: cell.MAX_TEXT_CHARACTERS])
        if step and step.trained and not parts.core.features.tracing:  # it will begin only at its backward pass
            found["step"] = step.number + 1
    elif not modules and not cells[cell.IS_FOLLOWED] and cells[cell.PHASE] == cell.LOOP:
        found["phase"] = "outside"
    return found


def _is_in_collective(stack: Stack) -> bool:
    for frame, line in stack:
        file = frame.f_code.co_filename
        if not _WAITS_IN_PYTHON.search(file):
            # The program may have started the collective with `async_op=True`.
            return bool(_COLLECTIVES.search(file)) or (
                frame is stack[0][0] and ".wait()" in linecache.getline(file, line)
            )
    return False


def _in_custom_backward(parts: Parts, stack: Stack) -> dict[str, Any]:
    """The `backward` of an autograd function belongs to the innermost call that has made its node."""
    step = parts.core.steps.current
    for frame, _ in stack:
        if frame.f_code.co_name.startswith("apply") and isinstance(node := self_in(frame), internals.CustomBackward):
            sequence = internals.sequence_of(node)
            calls = [call for call in (step.calls if step else ()) if call.sequence <= sequence < call.end_sequence]
            return dict(node=calls[-1].node.name[: cell.MAX_TEXT_CHARACTERS]) if calls else {}
    return {}


def _name_of(parts: Parts, modules: list[Module]) -> str:
    """Of the first module, which is the innermost. At level 0 no model is known, so the outermost stands for it."""
    member = next(filter(None, (parts.models.known(module, None) for module in modules)), None)
    if member:
        return member.site.name
    root = owners.unwrapped(modules[-1])
    paths = {id(module): path for path, module in root.named_modules()}
    path = next((paths[id(module)] for module in modules if id(module) in paths), "")
    return ".".join(filter(None, [owners.class_name(root), path]))
