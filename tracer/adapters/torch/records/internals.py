"""All of the compiler's private API that records use. Nothing here loads Dynamo or Inductor before the program does."""

import contextlib
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

from tracer.core.patch import Patch

DYNAMO = "torch._dynamo.output_graph"
DISABLED_PASSES = "torch._inductor.config.disabled_passes"
INDUCTOR = "torch._inductor.compile_fx"
_PATTERNS = "torch._inductor.pattern_matcher"
_OBSERVER = "torch.fx.passes.graph_transform_observer"

BACKEND_CALL = DYNAMO, "OutputGraph.call_user_compiler"
"""(output_graph, module, inputs): hands one region to its backend."""
REGION = INDUCTOR, "_compile_fx_main"
"""(module, ...): all of Inductor's work on a region, but for a backward graph that it puts off."""
PARTITION = INDUCTOR, "partition_fn"
"""(module, ...): takes the joint graph before any pass. A region's own comes after those of its subgraphs."""
PHASE = INDUCTOR, "_compile_fx_inner"
"""(module, ..., graph_id=, is_backward=): compiles the forward or the backward graph."""
LAST_PASSES = INDUCTOR, "_recursive_post_grad_passes"
STAGES = (
    (INDUCTOR, "pre_grad_passes", "pre-grad", 0),
    (INDUCTOR, "joint_graph_passes", "joint", 0),
    ("torch._inductor.freezing", "freeze", "freezing", 1),
    (INDUCTOR, "view_to_reshape", "post-grad", 0),
    (INDUCTOR, "post_grad_passes", "post-grad", 0),
)
"""The functions that run passes, each with its scope and the position of the module among its arguments."""
PASSES = [(_OBSERVER, f"GraphTransformObserver.{name}") for name in ("apply_graph_pass", "apply_gm_pass")]
"""(observer, function): runs one pass. The observer has its `gm` and its `passname`."""
PATTERNS = [(_PATTERNS, f"{kind}PatternEntry.apply") for kind in ("Lowering", "Graph", "Replacement")]
"""(entry, match, graph, node)"""
MATCHER = _PATTERNS, "PatternMatcherPass.apply"
"""Tries each of its patterns on each node, and changes nothing by itself."""
BATCH_FUSION = "torch._inductor.fx_passes.group_batch_fusion", "apply_group_batch_fusion"
"""(graph, rule)"""
PLAIN_PASSES = [
    ("torch._inductor.fx_passes.pre_grad", "sink_cat_after_pointwise"),
    ("torch._inductor.fx_passes.pre_grad", "remove_identity"),
    ("torch._inductor.fx_passes.pre_grad", "fuse_conv_bn"),
    ("torch._inductor.fx_passes.replace_random", "fuse_seed_creation_pass"),
]
"""(module or graph): passes that their stage calls by itself, and whose result it uses."""
_FX_CACHE = "torch._inductor.codecache"
_AOT_CACHE = "torch._functorch._aot_autograd.autograd_cache"
CACHE_READS: list[tuple[tuple[str, str], Callable[[], Any]]] = [
    ((_FX_CACHE, "FxGraphCache._lookup_graph"), lambda: (None, {})),
    ((_AOT_CACHE, "AOTAutogradCache._lookup"), lambda: None),
]
"""Each with its answer for a miss."""
CACHE_WRITES = [(_FX_CACHE, "FxGraphCache._save_graph"), (_AOT_CACHE, "AOTAutogradCache.save")]
node_state = operator.attrgetter("_args", "_kwargs", "target", "name")
"""An edit of a node puts a new object into one of these."""
NEEDED_REWRITES = {
    *("decompose_auto_functionalized", "decompose_triton_kernel_wrapper_functional", "stable_sort"),
    *("decompose_scan_to_while_loop", "decompose_map_to_while_loop", "fix_auto_functionalized_dtype_views"),
    *("replace_random", "replace_randint", "fuse_seed_creation_pass", "chain_random_ops_ordering"),
}
"""Those that Inductor cannot compile without."""


class Frame(NamedTuple):
    """What Dynamo made a region of."""

    code: CodeType
    module: Any
    """Whose method it is, if it is a module's."""
    backend: str
    compiled_name: str
    is_export: bool


@contextlib.contextmanager
def known() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        raise ImportError(f"nodetrace does not support the compiler of torch {torch.__version__}: {error}") from error


def patches(wrappers: list[tuple[tuple[str, str], Callable[[Any], Any]]]) -> list[Patch]:
    """All of them, or none."""
    found: list[tuple[Any, str, Any, Any]] = []
    with known():
        for (module, path), wrap in wrappers:
            holder, _, name = path.rpartition(".")
            owner = getattr(importlib.import_module(module), holder) if holder else importlib.import_module(module)
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            found.append((owner, name, wrap, staticmethod if is_static else lambda function: function))
    return [Patch(*arguments) for arguments in found]


def frame_of(output_graph: Any, graph_module: Any) -> Frame:
    with known():
        code, variables = output_graph.root_tx.f_code, output_graph.local_scope
        # Dynamo calls one of PyTorch's own modules through a closure.
        module = variables.get("fn" if is_module_call(code) else "self")
        backend = getattr(output_graph.compiler_fn, "__name__", "unnamed")
        module = module if isinstance(module, torch.nn.Module) else None
        return Frame(code, module, backend, graph_module.meta["backend_id"], output_graph.export)


def is_module_call(code: CodeType) -> bool:
    return code.co_qualname == "wrap_inline.<locals>.inner"


def cached_regions() -> Iterator[tuple[CodeType, str]]:
    """Those that a call would run without compiling: the function of each, and its `Frame.compiled_name`."""
    if (frames := sys.modules.get("torch._dynamo.convert_frame")) is None:
        return
    dynamo: Any = torch._C._dynamo
    with known():
        for code in filter(None, [reference() for reference in frames.input_codes.seen]):
            for entry in dynamo.eval_frame._debug_get_cache_entry_list(code):
                yield from ((code, name) for name in entry.code.co_names if name.startswith("__compiled_fn"))


def pattern_function(entry: Any) -> tuple[str | None, Any]:
    """A pattern's registered name, if it has one, and the function that defines it."""
    function = getattr(entry, "handler", None) or inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    return getattr(entry, "pattern_name", None), function or entry


def operator_name(target: Any) -> tuple[str, str] | None:
    """Such as `add` and `aten.add.Tensor`."""
    if isinstance(target, torch._ops.OpOverload):
        return target.overloadpacket.__name__, str(target).removesuffix(".default")
    return None


def value_of(node: Any) -> Any:
    """A fake tensor, a symbolic number, a tuple of those, or None."""
    return node.meta.get("val", node.meta.get("example_value"))


def module_ids(node: Any) -> list[str]:
    """The `id` of each module that the node, or its forward node, ran within, outermost first."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or ()
    return [str(key).partition("@")[0] for key in stack]


def is_backward(node: Any) -> bool:
    """In a joint graph."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def traced_from(node: Any) -> list[tuple[int, str]]:
    """For an ATen node, the graph's `id` and the name of the node of Dynamo's that it is a part of."""
    return [(origin.graph_id, origin.name) for origin in node.meta.get("from_node", ())]


def autograd_number(node: Any) -> int | None:
    """A backward node has that of its forward node."""
    return node.meta.get("seq_nr")  # type: ignore[no-any-return]
