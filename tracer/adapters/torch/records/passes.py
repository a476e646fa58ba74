"""Wraps Inductor's passes and patterns, to tell which of them changed a graph, or to hold some back."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch.fx import GraphModule

from tracer.adapters.torch.records import descriptions, internals
from tracer.adapters.torch.records.changes import Change, Follower
from tracer.adapters.torch.records.descriptions import Rewrite

Wrappers = list[tuple[tuple[str, str], Callable[[Any], Any]]]


class Stage(NamedTuple):
    scope: str
    follower: Follower
    running: list[Rewrite]
    """The stage's own function, then the pass that it runs, then a pattern of that pass."""


class _State(threading.local):
    stage: Stage | None = None
    matching_at: int | None = None
    """How many rewrites were running when the matcher that runs now began."""


class Passes:
    """A subclass says when to follow, and takes the changes. No setting of Inductor's is touched."""

    def __init__(self) -> None:
        self._state = _State()

    def is_following(self) -> bool:
        raise NotImplementedError

    def changed(self, stage: Stage, changes: list[Change]) -> None:
        raise NotImplementedError

    def allows(self, rewrite: Rewrite) -> bool:
        return True

    def guarded(self, handler: Callable[..., Any], *args: Any) -> Any:
        return handler(*args)

    def before_stage(self, scope: str, module: GraphModule) -> None:
        pass

    def after_stage(self, scope: str, module: GraphModule) -> None:
        pass

    def wrappers(self) -> Wrappers:
        return [
            *(((module, name), partial(self._wrap_stage, scope, at)) for module, name, scope, at in internals.STAGES),
            *((target, self._wrap_pass) for target in internals.PASSES),
            *((target, self._wrap_pattern) for target in internals.PATTERNS),
            *((target, self._wrap_plain_pass) for target in internals.PLAIN_PASSES),
            (internals.MATCHER, self._wrap_matcher),
            (internals.BATCH_FUSION, self._wrap_batch_fusion),
            *((target, partial(self._wrap_cache, miss)) for target, miss in internals.CACHE_READS),
        ]

    def _wrap_cache(self, miss: Callable[[], Any], use: Any) -> Any:
        """A hit would skip every pass. The caches of compiled kernels, which save most of the time, still serve."""
        return lambda *args, **kwargs: miss() if self.is_following() else use(*args, **kwargs)

    def _wrap_stage(self, scope: str, at: int, run: Any) -> Any:
        def begin(args: Any) -> Stage:
            self.before_stage(scope, args[at])
            return Stage(scope, Follower(args[at]), [descriptions.rewrite_of(run)])

        def end(stage: Stage, result: Any) -> None:
            self._settle(stage, result[0] if isinstance(result, tuple) else result)
            self.after_stage(scope, stage.follower.module)

        def followed(*args: Any, **kwargs: Any) -> Any:
            outer = self._state.stage
            stage = self._state.stage = self.guarded(begin, args) if self.is_following() else None
            try:
                result = run(*args, **kwargs)
            finally:
                self._state.stage = outer
            if stage:
                self.guarded(end, stage, result)
            return result

        return followed

    def _wrap_pass(self, apply: Any) -> Any:
        def identify(stage: Stage, observer: Any, function: Any) -> Rewrite:
            if len(stage.running) == 1:
                stage.follower.module = observer.gm  # an earlier pass may have made a new one
            if "custom" in observer.passname:  # which is only the name of the setting that holds it
                return descriptions.rewrite_of(function)
            return descriptions.rewrite_of(function, observer.passname)._replace(has_switch=True)

        def followed(observer: Any, function: Any) -> Any:
            def run(graph: Any) -> Any:
                return self._run(lambda stage: identify(stage, observer, function), partial(function, graph))

            return apply(observer, run if self._state.stage else function)

        return followed

    def _wrap_matcher(self, apply: Any) -> Any:
        """One look at the graph now saves one before each match."""

        def followed(*args: Any, **kwargs: Any) -> Any:
            state, outer = self._state, self._state.matching_at
            if state.stage:
                self.guarded(self._settle, state.stage)
                state.matching_at = len(state.stage.running)
            try:
                return apply(*args, **kwargs)
            finally:
                state.matching_at = outer

        return followed

    def _wrap_pattern(self, apply: Any) -> Any:
        def identify(entry: Any, graph: Any, stage: Stage) -> Rewrite | None:
            name, function = internals.pattern_function(entry)
            return descriptions.rewrite_of(function, name) if stage.follower.has(graph) else None

        def followed(entry: Any, match: Any, graph: Any, node: Any) -> Any:
            return self._run(partial(identify, entry, graph), partial(apply, entry, match, graph, node))

        return followed

    def _wrap_batch_fusion(self, apply: Any) -> Any:
        return lambda graph, rule: self._run(lambda _: descriptions.rewrite_of(rule), partial(apply, graph, rule))

    def _wrap_plain_pass(self, apply: Any) -> Any:
        def followed(graph: Any, *args: Any, **kwargs: Any) -> Any:
            unchanged = graph if isinstance(graph, GraphModule) else 0  # it returns the module, or else a count
            run = partial(apply, graph, *args, **kwargs)
            return self._run(lambda _: descriptions.rewrite_of(apply), run, unchanged, makes_module=True)

        return followed

    def _run(
        self,
        identify: Callable[[Stage], Rewrite | None],
        run: Callable[[], Any],
        if_held_back: Any = None,
        makes_module: bool = False,
    ) -> Any:
        stage = self._state.stage
        if stage is None or (rewrite := self.guarded(identify, stage)) is None:
            return run()
        if not self.allows(rewrite):
            return if_held_back
        if self._state.matching_at != len(stage.running):
            self.guarded(self._settle, stage)  # what changed so far is the work of the enclosing pass
        stage.running.append(rewrite)
        try:
            result = run()
            self.guarded(self._settle, stage, result if makes_module else None)
            return result
        finally:
            stage.running.pop()

    def _settle(self, stage: Stage, result: Any = None) -> None:
        if isinstance(result, GraphModule):
            stage.follower.module = result
        if changes := stage.follower.changes():
            self.changed(stage, changes)
