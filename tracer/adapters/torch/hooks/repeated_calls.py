"""Gives an outermost call an event log, if it is likely to repeat the last call of its model."""

import threading
import weakref
from dataclasses import dataclass

from torch import is_grad_enabled
from torch.nn import Module

from tracer.adapters.torch import direct, owners
from tracer.adapters.torch.internals import next_sequence
from tracer.adapters.torch.models import Member, Model
from tracer.adapters.torch.parts import Parts
from tracer.core.calls import Call
from tracer.core.events import CallOrder, EventLog
from tracer.core.nodes import Node
from tracer.core.threads import ThreadState


@dataclass
class _Known:
    """What we know of the calls of one node in one grad mode."""

    members: dict[int, Member]
    order: CallOrder | None = None
    misses: int = 0


class RepeatedCalls:
    """`ModuleCalls` calls it as each outermost call begins and ends. Whatever must see each call as it begins, such as
    a debugger, op nodes or a device's clock, keeps the call from having a log."""

    def __init__(self, parts: Parts) -> None:
        self._core = parts.core
        self._recomputation = parts.recomputation
        self._known: weakref.WeakKeyDictionary[Model, dict[tuple[Node, bool], _Known]] = weakref.WeakKeyDictionary()
        self._running: tuple[Call, _Known, EventLog | None, int] | None = None

    def begin(self, thread: ThreadState, call: Call, module: Module) -> None:
        step, model, features = call.step, call.model, self._core.features
        needs_each_call = step.plan.is_observed or step.device_clock or features.settings.nodes == "op"
        if needs_each_call or not direct.can_log or threading.current_thread() is not threading.main_thread():
            return
        of_model, key = self._known.setdefault(model, {}), (call.node, is_grad_enabled())
        if key not in of_model or of_model[key].members is not model.members:
            of_model[key] = _Known(model.members)
        known, log = of_model[key], None
        if known.order and step.repeats.keys().isdisjoint(known.order.repeats):
            inner = owners.unwrapped(module)
            wants_outputs = step.plan.reads or features.checking or step.producers is not None
            autograd, wrapped = (next_sequence, is_grad_enabled), None if inner is module else inner
            log = thread.log = EventLog(known.order, call, thread, self._core.writer, autograd, wrapped, wants_outputs)
            for inner_call in () if key[1] else log.calls[1:]:
                self._recomputation.note_gradless(inner_call)
        self._running = call, known, log, len(step.calls)

    def end(self, call: Call) -> None:
        if not (self._running and self._running[0] is call):
            return
        (_, known, log, first), self._running = self._running, None
        calls = call.step.calls[first:]
        if log and log.is_complete and len(calls) == len(log.calls) - 1:
            known.misses = 0
            return
        known.misses += 1
        # A model whose calls change all the time is tried again only at doubling intervals.
        known.order = _order_of(call, calls) if known.misses.bit_count() == 1 else None

    def forget_call(self) -> None:
        """A call that never ended must not keep its model."""
        self._running = None


def _order_of(root: Call, calls: list[Call]) -> CallOrder | None:
    """None unless all are calls of the model's own modules, and the first of each in the step."""
    inside, callees = {root}, []
    for call in calls:
        member = root.model.members.get(call.owner)
        is_plain = member and member.site is call.node.site and not member.is_wrapper and call.node.announced
        if not (is_plain and call.parent in inside):
            return None
        inside.add(call)
        callees.append(member.ref)
    nodes = {call.node for call in calls}
    return CallOrder(root, calls, callees) if calls and all(node.site.nodes[0] in nodes for node in nodes) else None
