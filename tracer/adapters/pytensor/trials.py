"""Runs the user's judge with some rewrites held back. PyTensor's own `excluding` misses unregistered and inner ones."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pytensor.compile.mode import optdb
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting import basic
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.numba.linker import NumbaLinker

from tracer.adapters.pytensor import descriptions, internals
from tracer.core import heap, trial
from tracer.core.patch import Patch

_CONTAINERS = (basic.SequentialGraphRewriter, basic.NodeProcessingGraphRewriter, basic.SequentialNodeRewriter)


class Trial(trial.Trial):
    def __init__(self, is_right: Callable[[], object], allows: Callable[[str], bool]) -> None:
        super().__init__()
        self._allows = allows
        self._running: list[Any] = []
        self._gated: set[type] = set()
        with contextlib.ExitStack() as self._patches:
            self._patches.enter_context(Patch(internals.FunctionMaker, "__init__", self._wrap_compile))
            self._patches.enter_context(Patch(FunctionGraph, "change_node_input", self._wrap_change))
            self._patches.enter_context(Patch(Variable, "eval", _never_cached))
            self._patches.callback(_forget_inner_functions)
            _forget_inner_functions()
            self._gate_classes()
            self.judge(is_right)

    def _wrap_compile(self, init: Any) -> Any:
        def compile(maker: Any, *args: Any, **kwargs: Any) -> None:
            self.compiled += 1
            self._gate_classes()
            init(maker, *args, **kwargs)

        return compile

    def _gate_classes(self) -> None:
        for base, method in ((basic.NodeRewriter, "transform"), (basic.GraphRewriter, "apply")):
            for cls in heap.subclasses(base):
                if method in vars(cls) and cls not in self._gated:
                    self._gated.add(cls)
                    self._patches.enter_context(Patch(cls, method, self._gate))
                    if "merge_profile" in vars(cls):  # a rewrite that is held back has no profile
                        no_profile = Patch(cls, "merge_profile", lambda _: lambda *_: None, staticmethod)
                        self._patches.enter_context(no_profile)

    def _gate(self, run: Any) -> Any:
        def gated(rewriter: Any, *args: Any, **kwargs: Any) -> Any:
            is_leaf = not _parts(rewriter) and not isinstance(rewriter, _CONTAINERS)
            if is_leaf and not self._allows(descriptions.rewrite_name(rewriter)):
                return None
            self._running.append(rewriter if is_leaf else None)
            try:
                result = run(rewriter, *args, **kwargs)
            finally:
                self._running.pop()
            if is_leaf and isinstance(rewriter, basic.NodeRewriter) and result:
                self.fired[descriptions.rewrite_name(rewriter)] = rewriter
            return result

        return gated

    def _wrap_change(self, change: Any) -> Any:
        def watched(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if self._running and (rewriter := self._running[-1]) is not None:
                self.fired[descriptions.rewrite_name(rewriter)] = rewriter
            return change(graph, *args, **kwargs)

        return watched


def needed_rewrites() -> Iterator[set[str]]:
    """Ever larger sets of the rewrites that a backend may be unable to do without."""
    for tags in (["minimum_compile"], NumbaLinker.required_rewrites):
        rewriter = optdb.query(RewriteDatabaseQuery(list(tags)))
        yield {descriptions.rewrite_name(leaf) for leaf, _ in _leaves(rewriter, [])}


def exclusion_advice(name: str, rewriter: Any) -> list[str]:
    code = getattr(getattr(rewriter, "fn", None), "__code__", None)
    lines = [f"{name} is defined at {code.co_filename}:{code.co_firstlineno}"] if code else []
    everything = optdb.query(RewriteDatabaseQuery(["fast_run", *NumbaLinker.required_rewrites]))
    owners = {path[-1] for leaf, path in _leaves(everything, []) if descriptions.rewrite_name(leaf) == name and path}
    if not owners:
        lines.append(f"{name} is not in PyTensor's database, so `excluding` cannot reach it: take it out of your mode.")
        return lines
    if name not in owners:
        lines.append(f"{name} has no registered name of its own; this excludes all that is registered with it:")
    tags = ", ".join(map(repr, sorted(owners)))
    return [
        *lines,
        f"mode = pytensor.compile.get_default_mode().excluding({tags})",
        "Pass mode=mode to pytensor.function, and to each scan; for PyMC, compile_kwargs={'mode': mode}.",
    ]


def _parts(rewriter: Any) -> list[Any]:
    """What a container of rewrites holds."""
    if isinstance(rewriter, basic.EquilibriumGraphRewriter):
        groups = rewriter.get_node_rewriters(), rewriter.global_rewriters, rewriter.final_rewriters
        return [part for group in (*groups, rewriter.cleanup_rewriters) for part in group]
    if isinstance(rewriter, basic.SequentialGraphRewriter):
        return list(rewriter.data)
    if isinstance(rewriter, basic.SequentialNodeRewriter):
        return list(rewriter.rewrites)
    inner = vars(rewriter).get("node_rewriter") or vars(rewriter).get("_rewriter")
    return [] if inner is None else [inner]


def _leaves(rewriter: Any, names: list[str]) -> Iterator[tuple[Any, list[str]]]:
    """Each with the registered names on the way to it."""
    names = [*names, rewriter.name] if getattr(rewriter, "name", None) else names
    if not (parts := _parts(rewriter)) and not isinstance(rewriter, _CONTAINERS):
        yield rewriter, names
    for part in parts:
        yield from _leaves(part, names)


def _never_cached(evaluate: Any) -> Any:
    def fresh(variable: Any, *args: Any, **kwargs: Any) -> Any:
        internals.forget_evaluations(variable)
        try:
            return evaluate(variable, *args, **kwargs)
        finally:
            internals.forget_evaluations(variable)

    return fresh


def _forget_inner_functions() -> None:
    """An op keeps its compiled inner graph, and may be shared with the next trial. Those in use keep theirs."""
    functions = [function for function in heap.instances(internals.Function) if hasattr(function, "maker")]
    in_use = {id(node.op) for function in functions for node in function.maker.fgraph.apply_nodes}
    for op in heap.instances(Op):
        if id(op) not in in_use:
            internals.forget_inner_function(op)
