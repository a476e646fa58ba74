"""Records each parameter's value when its model first runs in a step, and its gradient as it is computed."""

from functools import partial
from typing import Any

import torch
from torch.nn.parameter import Parameter, is_lazy

from tracer.adapters.torch import direct, internals
from tracer.adapters.torch.device.measuring import Batch
from tracer.adapters.torch.frozen import LEAST_ELEMENTS, FrozenReading
from tracer.adapters.torch.gradients import Gradients, Target, transient
from tracer.adapters.torch.models import Member, Model, Models, child_ids
from tracer.adapters.torch.values import Values
from tracer.core.assembly import Core
from tracer.core.calls import Step
from tracer.core.nodes import Node
from tracer.core.settings import STATISTICS, TENSORS
from tracer.protocol.tables import FORWARD


class Slot:
    """An attribute that holds a parameter. Not even a weak reference to it is kept: `swap_tensors` forbids them."""

    def __init__(self, owner: Member, attribute: str, node: Node, frozen: FrozenReading) -> None:
        self.frozen = frozen
        self.owner = owner
        self.attribute = attribute
        self.node = node
        self.targets: list[Target] = [(node, 0, None)]
        self.handle: Any = None
        self.hooks: Any = ()
        """The hooked tensor's table of hooks, by which we notice that the tensor was replaced."""
        self.body = 0
        self.is_tied = False
        self.gradient_step = -1

    def tensor(self) -> torch.Tensor | None:
        module = self.owner.ref()
        return None if module is None else dict(internals.parameters_of(module).items()).get(self.attribute)

    def unhook(self) -> None:
        if self.handle:
            self.handle.remove()
            if (tensor := self.tensor()) is not None and internals.gradient_hooks_of(tensor) is self.hooks:
                internals.drop_empty_hook_table(tensor)
        self.handle, self.hooks = None, ()


class Parameters:
    """Makes each parameter a node. The module hooks call it as a model begins, and the training hooks after that."""

    def __init__(self, core: Core, values: Values, gradients: Gradients) -> None:
        self._core = core
        self._values = values
        self._gradients = gradients
        self._slots: dict[Model, dict[Member, dict[str, Slot]]] = {}
        self._frozen: dict[Node, FrozenReading] = {}
        """These outlast the slots, which are made anew after a long stretch of steps that are passed over."""
        self._read: set[Model] = set()
        self._optimizers: set[int] = set()
        self._lazy: list[Slot] = []
        self._unread: list[tuple[Slot, bool]] = []
        self._sums: dict[Slot, torch.Tensor] = {}

    def before_model(self, models: Models, model: Model, step: Step) -> None:
        if model in self._read:
            return
        self._read.add(model)
        if _has_changed(model):
            models.index(model)
        slots = self._slots.get(model)
        if slots is None or next(iter(slots)) is not next(iter(model.members.values())):
            self.forget(model)
            slots = self._slots[model] = {member: {} for member in model.members.values()}
        seen: dict[int, Slot] = {}
        record_directly = self._values.record_directly
        batch: Batch | None = None if step.plan.is_observed else []  # an observer may change a parameter
        for member, owned in slots.items():
            if (module := member.ref()) is None or not ((parameters := internals.parameters_of(module)) or owned):
                continue
            visited = 0
            for attribute, tensor in parameters.items():
                if tensor is None:
                    continue
                if first := seen.get(id(tensor)):
                    first.is_tied = True
                    continue
                slot = seen[id(tensor)] = owned.get(attribute) or self._add(owned, member, attribute)
                node, position = slot.node, next(step.positions)
                is_hooked = (
                    internals.gradient_hooks_of(tensor) is slot.hooks and internals.address_of_impl(tensor) == slot.body
                )
                is_plain = is_hooked and node.selected and type(tensor) is Parameter
                if not (is_plain and record_directly(step, node, position, FORWARD, 0, tensor, 1.0)):
                    self._visit(slot, tensor, step, position, batch)
                visited += 1
            if visited < len(owned):  # pruning and parametrizations rename parameters
                for attribute in [name for name in owned if seen.get(id(owned[name].tensor())) is not owned[name]]:
                    owned.pop(attribute).unhook()
        if batch:
            self._values.measure_batch(batch)

    def after_model(self, step: Step) -> None:
        """Lazy parameters exist only after their module's first call."""
        waiting, self._lazy = self._lazy, []
        for slot in waiting:
            if step.plan.reads and (tensor := slot.tensor()) is not None:
                self._visit(slot, tensor, step, next(step.positions))

    def after_backward(self) -> None:
        sums, self._sums = self._sums, {}
        for slot, gradient in sums.items():
            self._gradients.record(slot.targets, gradient)

    def before_update(self, step: Step, optimizer: Any) -> None:
        """Reads what was out of reach earlier: under `torch.func`, or where FSDP sets the gradient itself."""
        sees_a_model = any(model.has_parameters for model in self._read)
        if step.plan.level and sees_a_model and id(optimizer) not in self._optimizers:
            self._optimizers.add(id(optimizer))
            self._note_strays(optimizer)
        unread, self._unread = self._unread, []
        for slot, needs_value in unread:
            if step.plan.reads and (tensor := slot.tensor()) is not None and not internals.is_wrapped(tensor):
                if needs_value:
                    self._record(step, slot, next(step.positions), tensor)
                if slot.gradient_step != step.number and tensor.is_leaf:
                    self._gradients.record(slot.targets, tensor.grad)

    def begin_step(self) -> None:
        self._read, self._lazy, self._unread, self._sums = set(), [], [], {}

    def forget(self, model: Model) -> None:
        for owned in self._slots.pop(model, {}).values():
            for slot in owned.values():
                slot.unhook()

    def forget_all(self) -> None:
        for model in list(self._slots):
            self.forget(model)

    def nodes_by_id(self) -> dict[int, Node]:
        """By the `id` of each parameter that has been read."""
        tables = (named for slots in self._slots.values() for named in slots.values())
        return {id(slot.tensor()): slot.node for named in tables for slot in named.values()}

    def _note_strays(self, optimizer: Any) -> None:
        owned = self.nodes_by_id()
        trained = (p for group in optimizer.param_groups for p in group["params"])
        if strays := [p for p in trained if id(p) not in owned and p.grad is not None]:
            self._core.notes.once(
                "stray parameters",
                f"the optimizer trains a parameter of shape {list(strays[0].shape)} that belongs to no model that "
                "was called, so it is not recorded. Make it an attribute of the model to record it.",
            )

    def _add(self, owned: dict[str, Slot], member: Member, attribute: str) -> Slot:
        names = self._core.names
        site = names.site(f"{member.site.name}.{attribute}", "parameter", member.site.module, None)
        node = names.node(site)
        owned[attribute] = Slot(member, attribute, node, self._frozen.setdefault(node, FrozenReading(node.index)))
        return owned[attribute]

    def _visit(self, slot: Slot, tensor: torch.Tensor, step: Step, position: int, batch: Batch | None = None) -> None:
        core, node = self._core, slot.node
        if not node.announced:
            facts = dict(parent=slot.owner.site.name, inputs=[], trainable=tensor.requires_grad)
            core.writer.announce(node, step, position, facts)
        if not node.selected:
            slot.unhook()
            return
        if type(tensor) is not Parameter:
            if is_lazy(tensor):
                self._lazy.append(slot)
                return
            self._unread.append((slot, internals.is_wrapped(tensor)))
            if internals.is_wrapped(tensor):
                return
        self._record(step, slot, position, tensor, batch)
        if internals.gradient_hooks_of(tensor) is not slot.hooks or internals.address_of_impl(tensor) != slot.body:
            slot.unhook()
            internals.drop_empty_hook_table(tensor)
            if tensor.requires_grad:
                direct_pass = self._gradients.direct_pass if type(tensor) is Parameter else []
                otherwise = core.faults.guard("values", partial(self._on_gradient, slot))
                hook = partial(direct.record_gradient, direct_pass, otherwise, slot.targets)
                slot.handle = tensor.register_hook(transient(hook))
                slot.hooks, slot.body = internals.gradient_hooks_of(tensor), internals.address_of_impl(tensor)

    def _record(self, step: Step, slot: Slot, position: int, tensor: torch.Tensor, batch: Batch | None = None) -> None:
        core, node = self._core, slot.node
        read = partial(self._values.read, tensor, step.plan, 1.0, False, batch)
        may_reuse = step.plan.level >= STATISTICS and step.plan.reading_level < TENSORS and not self._values.captured
        if may_reuse and type(tensor) is Parameter and not tensor.requires_grad and tensor.numel() >= LEAST_ELEMENTS:
            reading = slot.frozen.read(tensor, read)
        else:
            reading = read()
        core.writer.value(step, node, position, FORWARD, 0, reading)
        if step.plan.is_observed:
            core.observers.tensor(step, node, None, FORWARD, 0, tensor)

    def _on_gradient(self, slot: Slot, targets: list[Target], gradient: torch.Tensor | None) -> None:
        step = self._core.steps.current
        if step is None or not step.plan.reads or gradient is None:
            return
        slot.gradient_step = step.number
        comes_in_parts = step.has_gradless_call and (slot.is_tied or len(slot.owner.site.nodes) > 1)
        if comes_in_parts and not self._gradients.provisional:
            # Reentrant checkpoints deliver a shared parameter's gradient in parts.
            with internals.unseen():
                self._sums[slot] = gradient + self._sums[slot] if slot in self._sums else gradient.clone()
        else:
            self._gradients.record(targets, gradient)


def _has_changed(model: Model) -> bool:
    for member in model.members.values():
        module = member.ref()
        if module is None or (
            (internals.children_of(module) or member.child_ids) and child_ids(module) != member.child_ids
        ):
            return True
    return False
