"""Shows checked mode each batch that a DataLoader gives."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from tracer.adapters.torch import internals
from tracer.adapters.torch.checks.checker import Checker
from tracer.adapters.torch.checks.rule import Rule
from tracer.adapters.torch.patch import Patch, Removable


def install_loader_hook(checker: Checker) -> list[Removable]:
    def wrap(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def checked_fetch(iterator: Any) -> Any:
            batch = fetch(iterator)
            if not is_compiling():
                checker.run(Rule.after_fetch, iterator, batch)
            return batch

        return checked_fetch

    return [Patch(*internals.LOADER_FETCH, wrap)]
