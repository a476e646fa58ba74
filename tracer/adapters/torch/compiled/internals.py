"""All of Dynamo's private API that tracing uses. Import it only once the program has imported Dynamo."""

import copy
import dataclasses
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch._dynamo import cache_size, convert_frame, decorators, eval_frame, exc, functional_export, guards
from torch._dynamo.callback import CompilationCallbackHandler
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables.base import VariableTracker
from torch._higher_order_ops.utils import _in_hop_compile
from torch._subclasses.fake_tensor import FakeTensor

from tracer.adapters.torch import internals, markers
from tracer.adapters.torch.compiled.plan import Mark, Output, is_checkpoint
from tracer.core import leaves, source

Backend = Callable[..., Any]

CALLBACK_IN_FORCE = eval_frame, "_callback_from_stance"
"""Each call of a compiled function asks this for the callback that compiles its frames and keys their cache."""
SOURCE_HELPERS: dict[str, Any] = dict(guards._get_closure_vars())
"""What the text of a source may use beside L and G, the frame's locals and globals."""
RESTARTS = exc.RestartAnalysis, exc.SkipFrame
"""With these a backend asks Dynamo to start again, or to give up."""
HOOK_READERS = (functional_export, "get_traced_fn"), (convert_frame, "get_traced_fn"), (convert_frame, "trace_frame")
"""Where a strict export looks at the global hooks."""
COMPILATION_CONTEXT = CompilationCallbackHandler, "install_callbacks"
"""Encloses each compilation, also that of a backward pass when it first runs, and the recording of a CUDA graph. The
public callbacks that it runs would not do, because `torch.compiler.reset()` removes them."""
_DISABLING_CODE = decorators._nonrecursive_disable_wrapper_code
"""Calls a function under `torch.compiler.disable(recursive=False)`."""
[getattr(*place) for place in (CALLBACK_IN_FORCE, *HOOK_READERS, COMPILATION_CONTEXT)]


class _Callback(convert_frame.CatchErrorsWrapper):
    def __init__(self, original: Any, backend: Backend, on_fault: Callable[[Exception], None]) -> None:
        converter = original._torchdynamo_orig_backend._clone_with_backend(eval_frame.get_compiler_fn(backend))
        super().__init__(converter, original.hooks)
        self.backend = backend
        self._on_fault = on_fault

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code is _DISABLING_CODE:  # Dynamo looks for it right above itself, and would find us
            return ConvertFrameReturn(apply_to_code=False)
        outer, markers.compilation.mark = markers.compilation.mark, self._mark
        try:
            return super().__call__(*args, **kwargs)
        finally:
            markers.compilation.mark = outer

    def _mark(self, context: Any) -> None:
        try:
            _add_marker(context._i_will_not_complain_if_bc_breaks_InstructionTranslator())
        except RESTARTS:
            raise
        except Exception as error:
            self._on_fault(error)


_callbacks: weakref.WeakKeyDictionary[Any, dict[Hashable, _Callback]] = weakref.WeakKeyDictionary()
_allowances: dict[Hashable, int] = {}


def is_the_programs(callback: Any) -> bool:
    """Whether it compiles for the program, and not for `torch.export` or for an op such as `cond`."""
    return (
        type(callback) is convert_frame.CatchErrorsWrapper
        and not getattr(callback._torchdynamo_orig_backend, "_export", False)
        and not (_in_hop_compile() or torch.compiler.is_exporting())
    )


def traced_callback(
    callback: Any, variant: Hashable, wrap: Callable[[Backend], Backend], on_fault: Callable[[Exception], None]
) -> _Callback:
    """Dynamo keeps a frame's code apart for each backend, so the program's own stays as it is."""
    known = _callbacks.setdefault(callback, {})
    if variant not in known:
        known[variant] = _Callback(callback, wrap(eval_frame.innermost_backend(callback)), on_fault)
    # Each variant may recompile as often as the program may. PyTorch restores this when the call ends.
    if isolate := getattr(eval_frame, "set_eval_frame_isolate_recompiles_id", None):
        key = isolate(-1), variant
        if key not in _allowances:
            _allowances[key] = next(eval_frame._next_isolate_recompiles_id)
        isolate(_allowances[key])
    return known[variant]


RECOMPILE_COUNTERS = (
    [] if hasattr(eval_frame, "set_eval_frame_isolate_recompiles_id") else [(convert_frame, "compute_cache_size")]
)
"""Where an older release, such as 2.11, counts the code of all backends against one recompile limit."""


def count_variants_apart(our_backends: type, count: Any) -> Any:
    """Wraps such a counter, so that a variant counts only its own code, and the program none of ours."""

    def counted(frame: Any, entry: Any) -> Any:
        size, ours = count(frame, entry), getattr(markers.compilation.mark, "__self__", None)
        while entry:
            is_another = entry.backend != ours.backend if ours else isinstance(entry.backend, our_backends)
            if is_another and cache_size._has_same_id_matched_objs(frame, entry):
                size.num_cache_entries_with_same_id_matched_objs -= 1
            entry = entry.next
        return size

    return counted


def is_buffer(placeholder: fx.Node) -> bool:
    """Whether this input of a graph is a module's buffer."""
    return "_buffers" in getattr(getattr(placeholder, "_dynamo_source", None), "name", "")


def compiling_code() -> tuple[str, str]:
    """The file and the name of the function that is being compiled."""
    code = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code
    return code.co_filename, code.co_name


def is_faking() -> bool:
    """DDP calls each piece of a graph once on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def add_input(module: fx.GraphModule, inputs: list[Any], example: torch.Tensor) -> fx.Node:
    graph, placeholders = module.graph, module.graph.find_nodes(op="placeholder")
    with graph.inserting_after(placeholders[-1]) if placeholders else graph.inserting_before(next(iter(graph.nodes))):
        node = graph.placeholder("nodetrace_sink")
    fake = torch._guards.detect_fake_mode(inputs).from_tensor(example, static_shapes=True)  # type: ignore[union-attr]
    node._dynamo_source, node.meta["example_value"] = None, fake
    inputs.append(example)
    return node


def clone(module: fx.GraphModule) -> fx.GraphModule:
    """A copy whose graphs can be changed. It shares tensors, and keeps what Dynamo has attached."""
    graph, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(module.graph, nodes))
    for old, new in nodes.items():
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    twin = fx.GraphModule(module, graph)
    twin.meta = copy.copy(module.meta)
    for name, child in module.named_children():
        setattr(twin, name, clone(child) if isinstance(child, fx.GraphModule) else child)
    for name in {"_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"} & set(vars(module)):
        setattr(twin, name, getattr(module, name))
    return twin


def _add_marker(tx: Any) -> None:
    """`tx` is tracing `markers.entry` or `markers.exit`."""
    variable, result = tx.symbolic_locals["module"].realize(), tx.symbolic_locals.get("result")
    mark = Mark(
        is_entry=result is None,
        source=variable.source and variable.source.name,
        module=weakref.ref(variable.value) if variable.source else None,
        class_name=variable.python_type().__name__,
        has_grad=torch.is_grad_enabled(),
        line=_user_line(tx),
    )
    tracer = tx.output.current_tracer
    while tracer.parent and is_checkpoint(tracer.source_target):
        tracer = tracer.parent
    if tracer.parent:  # no value can leave the subgraph of `cond` or of a custom function
        name = str(getattr(tracer.source_target, "__name__", tracer.source_target))
        tx.output.root_tracer.create_node("call_function", markers.marker, (), {}).meta[markers.KEY] = name
        return
    proxies = [] if result is None else [tensor.as_proxy() for tensor in _tensors_in(tx, result, 0)]
    mark.outputs = [output_of(proxy.node.meta["example_value"]) for proxy in proxies]
    tx.output.create_proxy("call_function", markers.marker, tuple(proxies), {}).node.meta[markers.KEY] = mark


def output_of(example: torch.Tensor) -> Output:
    unreadable = None
    if internals.is_wrapped(example):
        unreadable = "compiled torch.func"
    elif example.is_nested or example.layout != torch.strided:
        unreadable = "compiled nested and sparse"
    elif type(example) is not FakeTensor or example.is_meta:
        unreadable = "meta" if example.is_meta else f"compiled {type(example).__name__}"
    shape = tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in example.shape)
    return Output(shape, example.dtype, example.device, example.requires_grad, example._version, unreadable)


def _user_line(tx: Any) -> tuple[str, int] | None:
    while tx and source.is_library(tx.f_code.co_filename):
        tx = getattr(tx, "parent", None)
    return tx and (tx.f_code.co_filename, tx.lineno)


def _attribute(tx: Any, variable: Any, name: str) -> Any:
    """As if the traced code called `getattr`. The variable's own method for this changes its name between releases."""
    return VariableTracker.build(tx, getattr).call_function(tx, [variable, VariableTracker.build(tx, name)], {})


def _tensors_in(tx: Any, variable: Any, depth: int) -> Iterator[Any]:
    """As `leaves` would find them."""
    try:
        kind = variable.peek_type() if not variable.is_realized() else variable.python_type()
    except NotImplementedError:
        return
    if issubclass(kind, torch.Tensor):
        yield variable.realize()
        return
    if issubclass(kind, tuple | list):
        items = variable.unpack_var_sequence(tx)
    elif issubclass(kind, Mapping):
        items = variable.call_method(tx, "values", [], {}).unpack_var_sequence(tx)
    elif dataclasses.is_dataclass(kind):
        items = [_attribute(tx, variable, field.name) for field in dataclasses.fields(kind)]
    elif issubclass(kind, torch.distributions.Distribution):
        attributes = tx.output.side_effects.store_attr_mutations.get(variable.realize(), {})
        items = [item for name, item in attributes.items() if not name.startswith("_")]
    else:
        return
    for item in items if depth < leaves.MAX_DEPTH else ():
        yield from _tensors_in(tx, item, depth + 1)
