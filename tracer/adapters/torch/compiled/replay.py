"""Checked mode inside a compiled region. The region runs as it is; its graph runs again op by op, under the usual
checks, the first time for its shapes, and later only if something that is not finite has come out of it."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.checker import Checker
from tracer.adapters.torch.checks.origins import fills
from tracer.adapters.torch.compiled import internals as dynamo
from tracer.adapters.torch.compiled.calls import RegionCalls
from tracer.adapters.torch.compiled.context import Context
from tracer.adapters.torch.compiled.interpreter import Interpreter, at_line
from tracer.adapters.torch.compiled.plan import graphs_in
from tracer.adapters.torch.compiled.region import Region
from tracer.checks import origins, place_of
from tracer.checks.alarms import Place
from tracer.checks.origins import ON_PURPOSE, Tag
from tracer.core import source, twin

MAX_SAVED_BYTES = 1 << 30
"""Of the inputs that a region overwrites, which must be copied before each run."""
_NOT_AGAIN = "its ops give finite values when run one by one: suspect the compiler, or a random draw"


class RegionFacts:
    """What checked mode knows of one region."""

    def __init__(self, region: Region) -> None:
        inputs = region.marked.graph.find_nodes(op="placeholder")
        self.written = [number for number, node in enumerate(inputs) if _may_be_written(node)]
        targets = [str(node.target) for part in graphs_in(region.marked) for node in part.graph.nodes]
        self.obstacle = "it communicates with other ranks" if any("c10d" in target for target in targets) else None
        self.has_shapes_checked = False
        self.on_purpose: list[int] | None = None
        """The worst in each result, when all of that last proved to be meant, as a mask of -inf is."""


_facts: weakref.WeakKeyDictionary[Checker, dict[Region, RegionFacts]] = weakref.WeakKeyDictionary()


class Replay:
    """Checks one run of a region. `Execution` makes it before the run, to save what the region overwrites."""

    def __init__(self, context: Context, region: Region, calls: RegionCalls, args: Any) -> None:
        self._core, self._checker, self._follower = context.core, context.checker, context.follower
        known = _facts.setdefault(context.checker, {})
        facts = known.get(region) or known.setdefault(region, RegionFacts(region))
        self._region, self._facts, self._calls, self._args = region, facts, calls, args
        self._gradient_inputs: list[int | None] = []
        if self._checker.padding.flows:
            self._core.notes.once("compiled leaks", "padding leaks are not checked inside a compiled region.")
        self._checker.note_compiled_region()
        self._line = source.user_line()
        self._is_updating = self._follower.ops_of(self._core.threads.local.state).is_updating
        self._has_grad = torch.is_grad_enabled()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in ("cpu", "cuda")
        ]
        self._obstacle, self._before = facts.obstacle, {}
        if any(isinstance(arg, Tensor) and type(arg) not in tensors.PLAIN for arg in args):
            self._obstacle = "it takes a tensor subclass"
        elif sum(args[number].nbytes for number in facts.written) > MAX_SAVED_BYTES:
            self._obstacle = f"it overwrites more than {MAX_SAVED_BYTES >> 30} GB of its inputs"
        else:
            with internals.unseen():
                self._before = {number: args[number].clone() for number in facts.written}
            for number, copy in self._before.items():
                self._checker.tracker.copy_tag(args[number], copy)

    def run_for_real(self, watch: Callable[[int, Tensor], None]) -> Any:
        """In place of a backend that would run the same ops one by one."""
        thread = self._core.threads.local.state
        top = thread.running_call
        interpreter = self._core.faults.call("checked mode", self._watching_interpreter, watch)
        try:
            return interpreter.run(*self._args) if interpreter else self._region.marked(*self._args)
        finally:
            thread.running_call = top

    def _watching_interpreter(self, watch: Callable[[int, Tensor], None]) -> Interpreter:
        slots = self._region.plan.slots
        first_owners = {slot.owners[0]: number for number, slot in enumerate(slots) if slot.owners}
        at_marks, numbers = self._at_marks(), itertools.count()

        def at_mark(outputs: Any) -> None:
            at_marks(outputs)
            mark = next(numbers)
            for index, tensor in enumerate(outputs if self._region.sink is not None else ()):
                if (mark, index) in first_owners:
                    watch(first_owners[mark, index], tensor)

        return Interpreter(self._region.marked, self._core.faults.guard("checked mode", at_mark))

    def note_error(self, error: Exception) -> None:
        """Names the call in which the same ops, one by one, raise as well. The thread must ignore hooks."""
        thread, interpreter = self._core.threads.local.state, Interpreter(self._region.marked, self._at_marks(False))
        top = thread.running_call
        if self._obstacle or any(getattr(arg, "is_cuda", False) for arg in self._args):
            return  # after a failed kernel, a GPU refuses all work
        with self._as_it_was(), torch.no_grad():
            try:
                interpreter.run(*self._inputs(detached=False))
            except Exception:
                if (call := thread.running_call) and interpreter.latest:
                    (file, line), inputs = interpreter.latest.pop()
                    place = place_of(call)._replace(file=file, line=line) if file else place_of(call)
                    self._checker.common.note_error_of_call(error, place, inputs)
        thread.running_call = top

    def after_forward(self, results: Any) -> None:
        facts = self._facts
        found = [*results, *(self._args[number] for number in self._before)]
        if not facts.has_shapes_checked:
            facts.has_shapes_checked = True
            self._again(self._forward)
        self._when_bad(found, list(self._before.values()), "forward", self._forward)
        if self._gradient_inputs:
            # The graph keeps this object. An input that the region overwrote leads back to the graph, in a cycle.
            self._args = [] if self._obstacle else _detached(self._args)

    def expect_backward(self, graph_node: internals.GraphNode) -> None:
        """Finds the input that each of the node's gradients is for."""
        edges = {}
        for number, arg in enumerate(self._args):
            if isinstance(arg, Tensor) and arg.requires_grad:
                edges[(id(arg), 0) if arg.is_leaf else (tensors.graph_node_of(arg), arg.output_nr)] = number
        self._gradient_inputs = [
            edges.get((id(node.variable) if type(node) is internals.AccumulateGrad else node, slot))
            for node, slot in graph_node.next_functions
        ]

    def after_backward(self, gradients: Any, tangents: Any) -> None:
        known = [None if at is None else found for at, found in zip(self._gradient_inputs, gradients, strict=True)]
        self._when_bad(known, [], "backward", functools.partial(self._backward, tangents, self._gradient_inputs))

    def _when_bad(self, found: Any, before: list[Tensor], phase: str, compute: Callable[[], list[Any]]) -> None:
        flags, facts = self._checker.tracker.flags, self._facts
        places = [at for at, value in enumerate(found) if isinstance(value, Tensor) and value.is_floating_point()]
        memories = [(flags.memory_of(found[at], True), fills(found[at])) for at in places]
        first_written = len(found) - len(before)

        def take(worsts: list[int]) -> None:
            now, earlier = worsts[: len(places)], dict(enumerate(worsts[len(places) :], first_written))
            bad = {at: worst for at, worst in zip(places, now, strict=True) if worst > earlier.get(at, twin.FINITE)}
            tags: dict[int, Tag] = {}
            if bad and phase == "backward" and self._checker.tracker.origins.ruined_loss:
                tags = dict.fromkeys(bad, self._checker.tracker.origins.ruined_loss)
            elif bad and phase == "forward" and now == facts.on_purpose:
                tags = dict.fromkeys(bad, ON_PURPOSE)
            elif bad:
                tags = self._origins_of(bad, phase, compute)
                if phase == "forward" and twin.NAN not in now and set(tags.values()) == {ON_PURPOSE}:
                    facts.on_purpose = now
            for at, worst, (memory, is_whole) in zip(places, now, memories, strict=True):
                if at in tags or (not worst and memory.worst):
                    flags.write(memory, worst, tags.get(at, origins.FOREIGN), is_whole)

        flags.later([*(found[at] for at in places), *before], take)

    def _origins_of(self, bad: dict[int, int], phase: str, compute: Callable[[], list[Any]]) -> dict[int, Tag]:
        again = self._again(compute)
        known = (at for at in bad if again and isinstance(again[at], Tensor) and tensors.worst_in(again[at]))
        tags = {at: self._checker.tracker.origins.tag_of(again[at]) for at in known}
        if tags.keys() != bad.keys():
            worst = max(worst for at, worst in bad.items() if at not in tags)
            outer = self._calls.outer
            node, module = (outer.node.name, outer.node.site.module) if outer else ("", None)
            place = Place(f"{node}/compiled", module, "compiled region", *self._line, phase, 0)
            why = f"it could not be run again op by op, as {self._obstacle}" if self._obstacle else _NOT_AGAIN
            alarm = self._checker.common.alarms.non_finite(worst, place)
            alarm.details += [("origin", why), ("modules", ", ".join(self._calls.names()[:8]))]
            tags = dict.fromkeys(bad, origins.fault(alarm)) | tags
        return tags

    def _again(self, compute: Callable[[], list[Any]]) -> list[Any]:
        """No results if the region cannot run again."""
        if self._obstacle:
            return []
        with self._as_it_was():
            try:
                return compute()
            except (RuntimeError, MemoryError) as error:  # such as running out of memory
                self._obstacle = f"that raised {type(error).__name__}: {str(error)[:200]}"
                return []

    def _forward(self) -> list[Any]:
        args = self._inputs(detached=False)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
            results = Interpreter(self._region.marked, self._at_marks()).run(*args)
        return [*results, *(args[number] for number in self._before)]

    def _backward(self, tangents: Any, inputs: list[int | None]) -> list[Any]:
        args = self._inputs(detached=True)
        leaves = {number: arg for number, arg in enumerate(args) if number in inputs and arg.requires_grad}
        with internals.unseen(), torch.enable_grad():  # an in-place op is not allowed on a leaf
            for number in leaves.keys() & self._before.keys():
                args[number] = args[number].clone()
        results = Interpreter(self._region.marked, self._at_marks(checks_calls=False)).run(*args)
        pairs = _with_tangents(results, tangents)
        roots, seeds = [root for root, _ in pairs], [seed for _, seed in pairs]
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            found = internals.plain_grad(roots, seeds, leaves.values()) if pairs and leaves else ()
        gradients = dict(zip(leaves, found, strict=False))
        return [gradients.get(number) for number in inputs]  # type: ignore[arg-type]

    def _inputs(self, detached: bool) -> list[Any]:
        args = list(self._args)
        with internals.unseen():
            for number, arg in enumerate(self._args):
                if number in self._before:
                    args[number] = self._before[number].clone()
                    self._checker.tracker.copy_tag(self._before[number], args[number])
                if detached and isinstance(arg, Tensor):  # or the program's hooks would see these gradients too
                    args[number] = args[number].detach().requires_grad_(arg.requires_grad)
        return args

    def _at_marks(self, checks_calls: bool = True) -> Callable[[Any], None]:
        thread = self._core.threads.local.state
        marks = zip(self._region.plan.marks, self._calls.at_marks, self._calls.are_training, strict=True)
        thread.running_call = self._calls.outer

        def at_mark(outputs: Any) -> None:
            mark, call, in_training_mode = next(marks)
            if call and not mark.is_entry and checks_calls:
                is_training = mark.has_grad and in_training_mode
                at_line(*mark.line or call.node.source)(self._checker.after_call, (call, outputs, is_training), {})
            if call:
                thread.running_call = call if mark.is_entry else call.parent

        return at_mark

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """The modes of the region's first run. What the program draws, and how its ops are counted, stays."""
        thread, step = self._core.threads.local.state, self._core.steps.current
        gpus = {arg.device.index for arg in self._args if isinstance(arg, Tensor) and arg.is_cuda}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.enter_context(torch.set_grad_enabled(self._has_grad))
            for kind, dtype, is_on in self._autocast:
                if is_on or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, is_on, cache_enabled=False))
            stack.enter_context(self._follower.replaying(self._is_updating))
            stack.callback(setattr, thread, "running_call", thread.running_call)
            if step:
                stack.callback(step.restore_repeats, dict(step.repeats))
            yield


def _detached(args: Any) -> list[Any]:
    with internals.unseen():
        return [arg.detach().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg for arg in args]


def _may_be_written(placeholder: fx.Node) -> bool:
    """Batch norm writes its running statistics without counting the write."""
    example = placeholder.meta.get("example_value")
    if not isinstance(example, Tensor):
        return False
    users = (str(user.target) for user in placeholder.users)
    is_state = dynamo.is_buffer(placeholder) or any("batch_norm" in user or "instance_norm" in user for user in users)
    return internals.version_of(example) > 0 or (is_state and example.dim() <= 1 and not example.requires_grad)


def _with_tangents(results: Any, tangents: Any) -> list[tuple[Tensor, Tensor]]:
    """A compiled function returns the base of a view in its place, so each tangent goes to the next result it fits."""
    pairs, left = [], [result for result in results if isinstance(result, Tensor) and result.requires_grad]
    for tangent in (tangent for tangent in tangents if tangent is not None):
        for at, result in enumerate(left):
            fitting = [t for t in (result, internals.base_of(result)) if t is not None and t.shape == tangent.shape]
            if fitting and fitting[0].dtype == tangent.dtype:
                pairs.append((fitting[0], tangent))
                del left[at]
                break
    return pairs
