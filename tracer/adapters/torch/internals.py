"""All of PyTorch's private API that the adapter uses. A version that lacks any of it fails here, on import."""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, ClassVar, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only as tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., Any])
GraphNode = Any

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"nodetrace needs torch 2.11 or newer, and this is {torch.__version__}")

try:
    _c: Any = torch._C
    next_sequence: Callable[[], int] = _c._autograd._get_sequence_nr
    """The number that this thread's next autograd node will get. The engine runs nodes in falling order of it."""
    running_graph_node: Callable[[], GraphNode] = _c._current_autograd_node
    keeps_graph: Callable[[], bool] = _c._autograd._get_current_graph_task_keep_graph
    """Whether the running backward pass has `retain_graph`."""
    is_jit_tracing: Callable[[], bool] = _c._is_tracing
    is_wrapped: Callable[[torch.Tensor], bool] = _c._functorch.is_functorch_wrapped_tensor
    is_batched: Callable[[torch.Tensor], bool] = _c._functorch.is_batchedtensor
    is_legacy_batched: Callable[[torch.Tensor], bool] = _c._functorch.is_legacy_batchedtensor
    unwrap: Callable[[torch.Tensor], torch.Tensor] = _c._functorch.get_unwrapped
    AccumulateGrad: Any = _c._functions.AccumulateGrad
    CustomBackward: type = torch.autograd.function.BackwardCFunction
    FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction
    """Each custom function's `apply` ends by looking up this class's, also one that was bound long before."""
    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):  # in 2.16 it goes straight into C++
        FUNCTION_BASE = torch.autograd.Function
    ENGINE = torch.autograd, "_engine_run_backward"
    """Both `backward` and `grad` call this as (roots, gradients, retain, create, inputs, _, accumulate_grad=)."""
    FAILED_CALL_CODE = torch.nn.Module._call_impl.__code__
    """This calls a forward hook itself only after the module has raised."""
    CLIP_TO_NORM = torch.nn.utils.clip_grad, "_clip_grads_with_norm_"
    """`clip_grad_norm_` looks this up at each call, so a patch works even if the program has imported that by name."""
    norms_of: Callable[..., Any] = torch._foreach_norm
    divide_each: Callable[..., None] = torch._foreach_div_
    LOADER_FETCH = torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"
    FETCH_CODE = LOADER_FETCH[0].__next__.__code__
    after_all_nodes: Callable[[Any], None] = torch.autograd.Variable._execution_engine.queue_callback
    """Inside a backward pass: has a function called when all its nodes have run, before those that are queued later."""
    without_autocast: Callable[[], contextlib.AbstractContextManager[None]] = _c._DisableAutocast
    HAS_GLOBAL_HOOK = torch.nn.modules.module, "_has_any_global_hook"
    GLOBAL_HOOKS: tuple[dict[int, Any], ...] = (
        torch.nn.modules.module._global_forward_pre_hooks,
        torch.nn.modules.module._global_forward_hooks,
    )
    is_in_compiler: Callable[[], bool] = torch.compiler.is_compiling
    """For code that Dynamo does not trace."""
    if hasattr(torch.compiler, "_is_compiling_flag"):  # in older releases, reading this saves two Python calls
        is_in_compiler = partial(getattr, torch.compiler, "_is_compiling_flag")
    getattr(*ENGINE), getattr(*CLIP_TO_NORM), getattr(*HAS_GLOBAL_HOOK), is_in_compiler()
    _exclude_key: Callable[[Any, bool], None] = _c._dispatch_tls_set_dispatch_key_excluded
    _CONJUGATE, _NEGATIVE, _ZERO_TENSOR, _JIT_TRACER = (
        _c._parse_dispatch_key(name) for name in ("Conjugate", "Negative", "ZeroTensor", "Tracer")
    )
    _PYTHON, _VIEW_TRACKING = _c.DispatchKey.Python, _c.DispatchKey.ADInplaceOrView
    _AUTOCAST_KEYS = _c.DispatchKey.AutocastCPU, _c.DispatchKey.AutocastCUDA
    _keys_of_outermost_op = _c._RestorePythonTLSSnapshot
    _frames = _c._dynamo.eval_frame
    _SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
except AttributeError as error:
    raise ImportError(f"nodetrace does not support torch {torch.__version__}: {error}") from error

# These are called for each tensor or module, and cost less than functions written in Python.
base_of: Callable[[torch.Tensor], Any] = attrgetter("_base")
"""The tensor of which this one is a view, or None."""
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""The count of in-place writes to a tensor."""
address_of_impl: Callable[[torch.Tensor], int] = attrgetter("_cdata")
"""It changes when `swap_tensors` puts another tensor's contents into a Python object."""
gradient_hooks_of: Callable[[torch.Tensor], object] = attrgetter("_backward_hooks")
is_zero_tensor: Callable[[torch.Tensor], bool] = methodcaller("_is_zerotensor")
sparse_values_of: Callable[[torch.Tensor], torch.Tensor] = methodcaller("_values")
sequence_of: Callable[[GraphNode], int] = methodcaller("_sequence_nr")
gradient_metadata_of: Callable[[GraphNode], list[Any]] = attrgetter("_input_metadata")
children_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_buffers")
batches_taken_from: Callable[[Any], int] = attrgetter("_num_yielded")
workers_of: Callable[[Any], int] = attrgetter("_num_workers")
sampler_of: Callable[[Any], object] = attrgetter("_index_sampler")
dataset_of: Callable[[Any], object] = attrgetter("_dataset")
"""These four take a DataLoader's iterator."""

WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
}
"""For each class that only wraps a module, the attribute that holds it."""
LIGHTNING_REDIRECTION = "_ForwardRedirection.__call__.<locals>.wrapped_forward"
"""The function that Lightning puts in the place of a module's `forward` for one call."""


def never_compiled(function: _Function) -> _Function:
    """Keeps Dynamo from compiling a hook, or what it calls, when it runs between compiled regions."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP)
    return function


def is_called_by_inductor() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("torch._inductor.") for module in modules)


def comptime() -> Callable[[Callable[[Any], None]], object]:
    """Dynamo's way to run a function while it traces the caller. Call this only then, as it imports Dynamo."""
    from torch._dynamo.comptime import comptime

    return comptime


def may_break_graph(context: Any) -> bool:
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.root_tx
    return not (tx.one_graph or tx.error_on_graph_break or tx.export)


def never_compile_caller(context: Any) -> None:
    """For a function that Dynamo is tracing: the one that has called it will run eagerly after a graph break."""
    tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    _frames.set_code_exec_strategy(tx.parent.f_code, _SKIP)


def children_so_far(module: torch.nn.Module) -> Any:
    """Like `children_of`, for a module on the heap, which may be only half built."""
    owner = vars(module).get("_actual_script_module", module)  # what `torch.jit.trace` returns keeps them there
    return vars(owner).get("_modules", {})


def shard_of(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's local part, with no collective call; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(tensor: torch.Tensor) -> bool:
    """True for a parameter, or a result, of which FSDP or a DTensor gives each rank only a part."""
    is_flat = getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False)
    return is_flat or not all(placement.is_replicate() for placement in getattr(tensor, "placements", ()))


def write_count_of(tensor: torch.Tensor) -> tuple[int, int, int]:
    """It changes when the tensor is replaced, or when it or its shard is written to, unless through `.data`."""
    return tensor._cdata, tensor._version, shard_of(tensor)._version


def constant_factors(node: GraphNode) -> Iterator[float]:
    """The numbers that a value was last multiplied by, latest first. Divisions between them are passed over."""
    while node is not None and node.name().startswith(("MulBackward", "DivBackward")):
        (inner, _), *others = node.next_functions
        if inner is None or any(other is not None for other, _ in others):
            return
        is_readable = node.name() == "MulBackward1" or "_saved_other" in saved_tensor_names(node)
        try:
            factor = node._saved_other if node.name().startswith("Mul") and is_readable else None
        except RuntimeError:  # it was freed or overwritten, which the backward pass will tell the program
            return
        if isinstance(factor, torch.Tensor):
            with unseen():
                factor = factor.item() if type(factor) is torch.Tensor and factor.numel() == 1 else None
        if isinstance(factor, int | float):
            yield factor
        node = inner


def persistent_buffers_of(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    transient = getattr(module, "_non_persistent_buffers_set", ())
    return [(name, buffer) for name, buffer in module.named_buffers(recurse=False) if name not in transient]


def averages_only_now_and_then(wrapper: Any) -> bool:
    """True for a DistributedDataParallel under local SGD, whose replicas are meant to differ in between."""
    return any("localSGD" in getattr(hook, "__name__", "") for hook, _ in wrapper._comm_hooks)


def drop_empty_hook_table(tensor: torch.Tensor) -> None:
    """Even an empty table makes the engine call into Python, and after `swap_tensors` it is tied to other contents."""
    if not tensor._backward_hooks:
        tensor._backward_hooks = None


def saved_tensor_names(node: GraphNode) -> Iterator[str]:
    """The attributes that give an autograd node's saved tensors, but for those whose reading would run a hook."""
    names = ["saved_tensors"] if isinstance(node, CustomBackward) else [name for name in dir(node) if "saved_" in name]
    for name in names:
        raw = getattr(node, f"_raw_{name.removeprefix('_')}", None)
        parts = raw if isinstance(raw, tuple) else [raw]
        if raw is not None and not any(getattr(part, "unpack_hook", None) for part in parts):
            yield name


def saved_values(node: GraphNode) -> Callable[[str], Any]:
    """The result gives what the node has saved under a name. It gives None for all if reading one would run a hook,
    or if one is freed or overwritten, which the backward pass will tell the program."""
    tensors = [name.removeprefix("_raw") for name in dir(node) if name.startswith("_raw_saved_")]
    names = [name for name in dir(node) if name.startswith("_saved_")]
    try:
        with unseen():
            is_plain = set(tensors) <= set(saved_tensor_names(node))
            return {name.removeprefix("_saved_"): getattr(node, name) for name in names if is_plain}.get
    except RuntimeError:
        return lambda name: None


def saved_tensors_of(node: GraphNode) -> list[torch.Tensor]:
    """What an autograd node keeps in memory, read without running any hook. For a node under a checkpoint, these are
    the inputs of that checkpoint."""
    found = []
    for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
        with contextlib.suppress(RuntimeError):  # an earlier pass has freed them
            raw = getattr(node, name)
            for saved in raw if isinstance(raw, tuple) else [raw]:
                found += [] if saved is None else _checkpoint_inputs(saved.unpack_hook) or [saved.data]
    return [tensor for tensor in found if isinstance(tensor, torch.Tensor)]


def _checkpoint_inputs(unpack_hook: Any) -> list[Any]:
    for cell in getattr(unpack_hook, "__closure__", None) or ():
        frame = cell.cell_contents
        if type(frame).__name__ == "_CheckpointFrame":
            if hasattr(frame, "saved_args"):
                return [saved.data for saved in frame.saved_args if hasattr(saved, "unpack_hook")]
            return saved_tensors_of(frame.input_saver.grad_fn)  # in older releases, a node of its own has them
    return []


def count_global_hooks() -> int:
    tables = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    return sum(len(getattr(torch.nn.modules.module, f"_global_{table}")) for table in tables)


class GlobalHooks:
    """Dynamo guards on the keys of the hooks that it has traced, so ours are the same each time they are installed."""

    _taken: ClassVar[set[int]] = set()

    def __init__(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        self._key = next(key for key in itertools.count(-1, -1) if key not in self._taken)
        self._taken.add(self._key)
        self._tables = *GLOBAL_HOOKS, torch.nn.modules.module._global_forward_hooks_always_called
        for table, entry in zip(self._tables, (before, after, True), strict=True):
            table[self._key] = entry

    def remove(self) -> None:
        self._taken.discard(self._key)
        for table in self._tables:
            table.pop(self._key, None)


@contextlib.contextmanager
def without_our_hooks() -> Iterator[None]:
    ours = [(table, key) for table in GLOBAL_HOOKS for key, hook in table.items() if _is_ours(hook)]
    removed = [(table, key, table.pop(key)) for table, key in ours]
    try:
        yield
    finally:
        for table, key, hook in removed:
            table[key] = hook


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(__name__.rpartition(".")[0])


class unseen:
    """A context in which our own ops pass by autograd, `torch.func`, and any mode of the program's.

    It is entered for each tensor on a GPU, where `contextmanager` and `torch.no_grad` would cost more than the launch.
    """

    def __enter__(self) -> None:
        self._had_gradients = torch.is_grad_enabled()
        self._guards = _c._DisableFuncTorch(), _c.DisableTorchFunction(), _c._DisableTorchDispatch()
        for guard in self._guards:
            guard.__enter__()
        _c._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        _c._set_grad_enabled(self._had_gradients)
        for guard in reversed(self._guards):
            guard.__exit__(*error)


def on_gradient(tensor: torch.Tensor, graph_node: GraphNode, hook: Callable[[Any], None]) -> None:
    """Like `register_hook` for a tensor that is no leaf, at a fifth of the cost, and leaving nothing on the tensor."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = {0: hook}
        graph_node._register_hook_dict(tensor)
        tensor._backward_hooks = None
    else:
        slot = tensor.output_nr
        graph_node.register_prehook(lambda gradients: hook(gradients[slot]))


with unseen(), torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")


def version_witness(tensor: torch.Tensor) -> torch.Tensor:
    """Its `_version` follows the count of in-place writes to `tensor`, whose memory it does not keep alive."""
    with _c.DisableTorchFunction(), _c._DisableTorchDispatch():
        witness = tensor.detach()
        witness.data = _NOTHING if tensor.is_cpu else witness.new_empty(0)
    return witness


def loss_scale(scaler: Any) -> Any:
    return scaler._scale


def found_overflow(scaler: Any, optimizer: Any) -> bool:
    return any(flag.item() for flag in scaler._found_inf_per_device(optimizer).values())


def plain_grad(outputs: Any, gradients: Any, inputs: Any) -> tuple[torch.Tensor | None, ...]:
    """`autograd.grad`, passing by our own wrapper of the engine."""
    run: Any = torch.autograd.graph._engine_run_backward
    return tuple(run(tuple(outputs), tuple(gradients), False, False, tuple(inputs), True, accumulate_grad=False))


def dispatch_modes() -> list[Any]:
    """This thread's, outermost first, without PyTorch's own (fake tensors and the like), which have their own slots."""
    modes = map(_c._get_dispatch_stack_at, range(_c._len_torch_dispatch_stack()))
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]


def set_dispatch_modes(modes: list[Any]) -> None:
    for _ in dispatch_modes():
        _c._pop_torch_dispatch_stack(None)
    for mode in modes:
        _c._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def only_mode(mode: Any) -> Iterator[Any]:
    """Our own ops run under `mode`, and pass by the program's modes."""
    others = dispatch_modes()
    set_dispatch_modes([mode])
    try:
        yield mode
    finally:
        set_dispatch_modes(others)


def are_modes_called() -> bool:
    """False, whatever the stack of modes holds, once a compiled call has ended in which the first mode was pushed."""
    return bool(_c._dispatch_tls_is_dispatch_key_included(_PYTHON))


def must_keep_a_mode() -> bool:
    """Whether a compiled call is running that began under a mode. At its end it puts back the dispatch keys that it
    found, and the next op would then fail for want of a mode."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "compile_wrapper")
    if hasattr(_c, "_dynamo_save_local_dispatch_key_set"):  # 2.16 keeps the keys in C++, so any such call may
        return any(frames)
    saved_keys = (frame.f_locals.get("saved_include_set") for frame in frames)
    return any(keys is not None and keys.has(_PYTHON) for keys in saved_keys)


def restore_dispatch_keys(is_jit_tracing: bool = False) -> None:
    """Call it first in a dispatch mode. It lasts until the mode returns.

    PyTorch runs a mode with all earlier dispatch keys switched off, and they stay off for the ops that a kernel calls
    in turn. Those would ignore a lazy `conj()` or negation, read the memory that a ZeroTensor does not have, and be
    missing from the graph of `torch.jit.trace`.
    """
    _exclude_key(_CONJUGATE, False)
    _exclude_key(_NEGATIVE, False)
    _exclude_key(_ZERO_TENSOR, False)
    if is_jit_tracing:
        _exclude_key(_JIT_TRACER, False)


def keys_of_parts(func: Any) -> list[Any]:
    """The dispatch keys that leave this op alone and act on the ops that it is made of: autocast, and view tracking.

    A composite op reaches a mode whole under `inference_mode`. `unsafe_split` and the kernel of `bilinear` always do.
    """
    if func in (torch.ops.aten.unsafe_split.Tensor, torch.ops.aten.unsafe_split_with_sizes.default):
        return [_VIEW_TRACKING]
    keys = [*_AUTOCAST_KEYS, _VIEW_TRACKING]
    if func is torch.ops.aten._trilinear.default:
        func, keys = torch.ops.aten.bilinear.default, list(_AUTOCAST_KEYS)
    return [key for key in keys if not func.has_kernel_for_dispatch_key(key)] if is_composite(func) else []


def restore_keys_of_parts(keys: list[Any]) -> None:
    """Like `restore_dispatch_keys`, for those of `keys` that were on when the program called the op."""
    with _keys_of_outermost_op():
        enabled = [key for key in keys if not _c._dispatch_tls_is_dispatch_key_excluded(key)]
    for key in enabled:
        # Outside `inference_mode`, autograd has switched view tracking off on the way here.
        if key != _VIEW_TRACKING or torch.is_inference_mode_enabled():
            _exclude_key(key, False)


def callable_and_schema(func: Any) -> tuple[Any, Any]:
    """A higher-order operator, such as `cond`, has no schema."""
    return (func._op, func._schema) if type(func) is torch._ops.OpOverload else (func, None)


def is_composite(func: Any) -> bool:
    return is_tensor_operation(func) and func.has_kernel_for_dispatch_key(_c.DispatchKey.CompositeImplicitAutograd)


def is_tensor_operation(func: Any) -> bool:
    """Whether it goes through the dispatcher, unlike TorchScript's builtins, and takes a tensor."""
    if type(func) is not torch._ops.OpOverload or not _c._dispatch_has_kernel(func.name()):
        return False
    return any("Tensor" in str(argument.type) for argument in func._schema.arguments)
