"""This rank's part in finding replicas that have drifted apart. The collector compares the ranks."""

import weakref

import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tracer.adapters.torch import internals, tensors
from tracer.adapters.torch.checks.rule import Found, RuleContext
from tracer.adapters.torch.checks.samples import sample_of
from tracer.adapters.torch.checks.silent import Schedule, SilentRule
from tracer.adapters.torch.model_state import parameters_in
from tracer.checks.alarms import code_at
from tracer.core import heap
from tracer.core.statistics import Statistics, measure_array

MOST_PARAMETERS = 64
_SAMPLED_ELEMENTS = 4096


class ReplicaDrift(SilentRule):
    """Writes `replicas`: fingerprints of some parameters and their gradients, at the same updates on each rank."""

    kinds = ("replica_drift",)

    def __init__(self, context: RuleContext) -> None:
        super().__init__(context)
        self._schedules: weakref.WeakKeyDictionary[Optimizer, Schedule] = weakref.WeakKeyDictionary()
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._is_looked_at = False
        """True from an update's first evaluation of its closure, of which there may be many."""

    def before_update(self, optimizer: Optimizer) -> Found:
        was_looked_at, self._is_looked_at = self._is_looked_at, True
        if was_looked_at or not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return ()
        if optimizer not in self._schedules:
            self._schedules[optimizer] = Schedule(first=[0], later=4)
            self._wrappers.update(heap.instances(DistributedDataParallel))  # the program may never call the wrapper
        schedule = self._schedules[optimizer]
        if schedule.is_due():
            self._write_rows(optimizer, schedule.count - 1)
        return ()

    def after_update(self, optimizer: Optimizer) -> Found:
        self._is_looked_at = False
        return ()

    def _write_rows(self, optimizer: Optimizer, update: int) -> None:
        core, names, groups = self.context.core, self.context.state.names(), self._groups()
        whole = [parameter for parameter in parameters_in(optimizer) if type(parameter) is Parameter]
        named = [parameter for parameter in whole if id(parameter) in names]
        place = self.place_in_loop("step", "update")
        common = dict(step=core.steps.number(), update=update, file=place.file, line=place.line)
        for parameter in named[:: len(named) // MOST_PARAMETERS + 1]:
            value, gradient = _statistics(parameter), _statistics(parameter.grad)
            if value is None:
                continue
            self.note_checked()
            row = dict(
                node=names[id(parameter)],
                module=self.placed_at(place, [parameter]).module,
                ddp_group=groups.get(id(parameter)),
                is_constant=value.min == value.max,
                fingerprint=value.fingerprint,
                norm=value.rms * value.numel**0.5,
                gradient_fingerprint=gradient and gradient.fingerprint,
                code=code_at(place.file, place.line),
            )
            core.rows.add("replicas", common | row)

    def _groups(self) -> dict[int, int]:
        """By the `id` of each parameter that DDP keeps equal, the lowest rank of its process group."""
        groups: dict[int, int] = {}
        for wrapper in self._wrappers:
            if hasattr(wrapper, "reducer") and not internals.averages_only_now_and_then(wrapper):
                lowest = min(dist.get_process_group_ranks(wrapper.process_group))
                named = wrapper.module.named_parameters()
                groups |= {id(tensor): lowest for name, tensor in named if name not in wrapper.parameters_to_ignore}
        return groups


def _statistics(tensor: Tensor | None) -> Statistics | None:
    sample = sample_of(tensor, _SAMPLED_ELEMENTS)
    array = None if sample is None else tensors.array_of(sample)
    return None if array is None else Statistics.unpack(measure_array(array))
