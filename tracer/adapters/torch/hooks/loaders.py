"""Follows each fetch from a DataLoader: the job's place shows the wait, and checked mode gets the batch."""

import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from tracer.adapters.torch import internals
from tracer.adapters.torch.checks.checker import Checker
from tracer.adapters.torch.checks.rule import Rule
from tracer.adapters.torch.patch import Patch, Removable
from tracer.core.assembly import PLACES, Core
from tracer.protocol.place_file import DATA


def install_loader_hook(core: Core, checker: Checker) -> list[Removable]:
    place = core.threads.place

    def begin_wait() -> tuple[int, int] | None:
        if threading.get_ident() != place.thread_id:  # a thread that fetches ahead does not hold up the training
            return None
        place.expect_step(core.steps.number_of_next_batch())
        return place.set_phase(DATA)

    def end_wait(before: tuple[int, int], error: BaseException | None) -> None:
        if error and not isinstance(error, StopIteration):
            core.stacks.note_failure(error)
        place.expect_step(core.steps.number())
        place.set_phase(*before)

    def wrap(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def traced_fetch(iterator: Any) -> Any:
            if is_compiling():
                return fetch(iterator)
            before = core.faults.call(PLACES, begin_wait)
            try:
                batch = fetch(iterator)
            except BaseException as error:
                if before:
                    core.faults.call(PLACES, end_wait, before, error)
                raise
            if before:
                core.faults.call(PLACES, end_wait, before, None)
            checker.run(Rule.after_fetch, iterator, batch)
            return batch

        return traced_fetch

    return [Patch(*internals.LOADER_FETCH, wrap)]
