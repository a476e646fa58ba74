"""Module calls inside a backward pass. A checkpoint runs its modules again there, and they are no new nodes."""

import sys
from collections import defaultdict

from torch.nn import Module

from tracer.adapters.torch import internals, owners
from tracer.adapters.torch.gradients import Gradients
from tracer.adapters.torch.passes import BackwardPasses
from tracer.core.assembly import Core
from tracer.core.calls import Call, Step


class Recomputation:
    """Matches each such call with the forward call that it repeats, which gets its time and its gradients."""

    def __init__(self, core: Core, gradients: Gradients, passes: BackwardPasses) -> None:
        self._passes = passes
        self._threads = passes.node_threads
        self._core = core
        self._gradients = gradients
        self._gradless: set[Call] = set()
        """This step's calls that built no graph, and that a reentrant checkpoint may yet repeat."""
        self._index: tuple[int, dict[int, list[Call]]] = (0, {})
        self._stack: list[tuple[int, Call | None, bool]] = []

    def note_gradless(self, call: Call) -> None:
        call.step.note_gradless_call()
        self._gradless.add(call)

    def enter(self, module: Module) -> None:
        stopwatch = self._passes.stopwatch()
        step, graph_node = self._core.steps.current, internals.running_graph_node()
        original, builds_graph = self._original(step, id(module), graph_node) if step else (None, False)
        if original is None:
            self._core.notes.once(
                "calls in backward", "a module that runs only inside a backward pass is not traced as a node."
            )
        if stopwatch:
            stopwatch.credit(self._stack[-1][1]) if self._stack else stopwatch.credit_running_node()
            stopwatch.note_maker(original)
        self._stack.append((id(module), original, builds_graph))

    def exit(self, module: Module, result: object) -> None:
        if not self._stack or self._stack[-1][0] != id(module):
            return
        _, original, builds_graph = self._stack.pop()
        stopwatch = self._passes.stopwatch()
        if stopwatch:
            stopwatch.credit(original)
            stopwatch.note_maker(original.parent if original else None)
        if original and builds_graph and original.step.plan.reads and original.node.selected:
            for index, (_, tensor) in enumerate(self._core.adapters.tensors_in(result)):
                if getattr(tensor, "requires_grad", False):
                    self._gradients.watch(original, index, tensor)
        if stopwatch:
            stopwatch.credit(None)

    def running(self) -> Call | None:
        """The forward call that is being repeated just now."""
        return self._stack[-1][1] if self._stack else None

    def begin_step(self) -> None:
        self._gradless, self._index, self._stack = set(), (0, {}), []

    def _original(self, step: Step, owner: int, graph_node: internals.GraphNode) -> tuple[Call | None, bool]:
        """The forward call that this one repeats, and whether gradients will flow through the repeat."""
        if self._index[0] != len(step.calls):
            calls = defaultdict(list)
            for call in step.calls:
                for module_id in _module_ids(call):
                    calls[module_id].append(call)
            self._index = len(step.calls), calls
        candidates, sequence = self._index[1].get(owner, []), internals.sequence_of(graph_node)
        if self._threads.thread_of(graph_node) is not self._threads.caller:
            sequence = sys.maxsize  # another thread made the node, after all forward calls
        if isinstance(graph_node, internals.CustomBackward):
            # A reentrant checkpoint's node is made just before its modules run.
            for call in candidates:
                if call.sequence > sequence and call in self._gradless:
                    self._gradless.remove(call)
                    return call, True
        earlier = [call for call in candidates if call.sequence <= sequence]
        return next(iter(earlier[-1:] + candidates), None), False


def _module_ids(call: Call) -> set[int]:
    """A checkpoint wrapper is the node, and yet only the module that it wraps runs again."""
    member = call.model.members.get(call.owner) if call.model else None
    wrapper = member.ref() if member and member.is_wrapper else None
    return {call.owner} if wrapper is None else {call.owner, id(owners.unwrapped(wrapper))}
