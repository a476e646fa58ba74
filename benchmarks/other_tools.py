"""The other tools that benchmarks/overhead.py times. Each is a context that gives the step to run inside it."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from tracer.adapters.torch import direct, internals
from tracer.adapters.torch.ops.mode import OpMode

Step = Callable[..., None]


@contextlib.contextmanager
def by_hand(model: nn.Module, step: Step) -> Iterator[Step]:
    """The abs-sums of the tensors of level 1000, as people write it."""
    sums: list[float] = []

    def note(tensor: torch.Tensor) -> None:
        sums.append(tensor.detach().abs().sum().item())

    def on_output(module: nn.Module, args: object, output: torch.Tensor) -> None:
        note(output)
        output.register_hook(note)

    def on_model(module: nn.Module, args: object) -> None:
        for parameter in parameters:
            note(parameter)

    parameters = list(model.parameters())
    handles = [module.register_forward_hook(on_output) for module in model.modules()]
    handles += [parameter.register_hook(note) for parameter in parameters]
    handles.append(model.register_forward_pre_hook(on_model))
    yield step
    for handle in handles:
        handle.remove()
    for parameter in parameters:
        parameter._backward_hooks = None  # or the empty table would slow the plain blocks


@contextlib.contextmanager
def profiler_capturing(model: nn.Module, step: Step) -> Iterator[Step]:
    """Leaves out its start and its stop, where it does most of its work."""
    with torch.profiler.profile():
        yield step


@contextlib.contextmanager
def profiler_read(model: nn.Module, step: Step) -> Iterator[Step]:
    def profiled() -> None:
        with torch.profiler.profile() as profile:
            step()
        assert profile.key_averages()

    yield profiled


@contextlib.contextmanager
def detect_anomaly(model: nn.Module, step: Step) -> Iterator[Step]:
    with torch.autograd.set_detect_anomaly(True):
        yield step


@contextlib.contextmanager
def debug_mode(model: nn.Module, step: Step) -> Iterator[Step]:
    from torch.utils._debug_mode import DebugMode

    def both_passes(model: nn.Module, x: torch.Tensor, loss: Callable[..., torch.Tensor]) -> None:
        with DebugMode() as mode, DebugMode.log_tensor_hashes():
            loss(model(x)).backward()
        assert mode.operators

    yield partial(step, both_passes)


@contextlib.contextmanager
def underflow_overflow(model: nn.Module, step: Step) -> Iterator[Step]:
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(model)
    yield step
    for module in model.modules():  # it keeps no handles
        module._forward_hooks.clear()


@contextlib.contextmanager
def torchlens(model: nn.Module, step: Step) -> Iterator[Step]:
    """`record`, its cheapest capture, of the ops' outputs and gradients."""
    import torchlens as tl
    from torchlens.backends.torch.wrappers import unwrap_torch, wrap_torch
    from torchlens.fastlog import CaptureSpec

    def kept(op: Any) -> CaptureSpec | bool:
        return "float" in str(op.dtype) and CaptureSpec(keep_grad=True)

    def both_passes(model: nn.Module, x: torch.Tensor, loss: Callable[..., torch.Tensor]) -> None:
        output, recording = tl.record(model, x, save=kept, save_grads=True, backward_ready=True, return_output=True)
        recording.log_backward(loss(output))
        assert recording.records and recording.grad_records

    wrap_torch()
    yield partial(step, both_passes)
    unwrap_torch()


@contextlib.contextmanager
def empty_hooks(model: nn.Module, step: Step, reads: bool) -> Iterator[Step]:
    """What PyTorch itself takes to call the hooks that timing needs, or with `reads` those of level 1000.

    The read is the cheapest that we have, the kernel's search for NaN, which is bound by memory.
    """

    def on_tensor(tensor: torch.Tensor) -> None:
        if reads:
            direct.classify(tensor)

    def before(module: nn.Module, args: object) -> None:
        if module is model:
            for parameter in parameters:
                direct.classify(parameter)

    def after(module: nn.Module, args: object, output: torch.Tensor) -> None:
        on_tensor(output)
        internals.on_gradient(output, output.grad_fn, on_tensor)

    parameters = list(model.parameters()) if reads else []
    handles = [internals.GlobalHooks(before, after), *(parameter.register_hook(on_tensor) for parameter in parameters)]
    yield step
    for handle in handles:
        handle.remove()
    for parameter in parameters:
        parameter._backward_hooks = None


@contextlib.contextmanager
def empty_mode(model: nn.Module, step: Step) -> Iterator[Step]:
    """What PyTorch itself takes to hand each op to Python, for op nodes and checked mode."""

    class Empty(OpMode):
        def __init__(self) -> None:
            internals.TorchDispatchMode.__init__(self)

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func._op(*args, **kwargs or {})

    with Empty():
        yield step


FLOORS = {
    "empty hooks": partial(empty_hooks, reads=False),
    "hooks and one read": partial(empty_hooks, reads=True),
    "empty dispatch mode": empty_mode,
}
CLOSE = {"hook by hand": by_hand, "torch.profiler, capture": profiler_capturing}
"""Those that cost about what nodetrace does, and so need as many pairs."""
SLOW = {
    "torch.profiler, read": profiler_read,
    "detect_anomaly": detect_anomaly,
    "DebugMode, hashes": debug_mode,
    "DebugUnderflowOverflow": underflow_overflow,
    "TorchLens": torchlens,
}
