"""The dispatch mode. It sits below any of the program's own, and leaves compiled regions compiled."""

import threading
from collections.abc import Callable
from typing import Any

from tracer.adapters.torch import internals
from tracer.adapters.torch.internals import is_in_compiler, is_jit_tracing
from tracer.adapters.torch.operators import Operator, describe, known_operator
from tracer.core.faults import Faults

FEATURE = "op tracing"
Handler = Callable[[Operator, Any, dict[str, Any]], Any]


class OpMode(internals.TorchDispatchMode):
    """Hands each op to its handler, and takes care that the op then runs as it would have without a mode."""

    supports_higher_order_operators = True

    def __init__(self, faults: Faults) -> None:
        super().__init__()
        self._faults = faults
        self.handler: Handler | None = None
        self.must_stay = False
        """True if steps begin inside compiled calls, where a mode can neither come nor go. It then stays in the steps
        that are passed over, with no handler."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its wrapper would import Dynamo and slow each op; `never_compiled` does the same for free

    @internals.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            operator, handler = known_operator(id(func)) or describe(func), self.handler
            if is_jit_tracing():
                handler = None
                internals.restore_dispatch_keys(is_jit_tracing=True)
            elif not operator.is_plain_view:
                internals.restore_dispatch_keys()
            if operator.keys_of_parts:
                internals.restore_keys_of_parts(operator.keys_of_parts)
        except Exception as error:
            self.fail(error)
            return func(*args, **kwargs or {})
        if handler is None or operator.is_bookkeeping or is_in_compiler():
            return operator.run(*args, **kwargs or {})
        return handler(operator, args, kwargs or {})

    def use(self, handler: Handler | None, may_be_needed_later: bool) -> None:
        self.handler = handler
        self.must_stay &= may_be_needed_later
        self.enter_thread()
        self.after_outermost()

    def fail(self, error: Exception) -> None:
        self._faults.report(FEATURE, error)
        self.handler = None

    def enter_thread(self) -> None:
        """A mode belongs to a thread."""
        if self.handler and (self not in (stack := internals.dispatch_modes()) or not internals.are_modes_called()):
            internals.set_dispatch_modes([self, *(mode for mode in stack if mode is not self)])

    def leave_thread(self) -> None:
        if self in (stack := internals.dispatch_modes()):
            if internals.must_keep_a_mode():
                self.must_stay = True
            else:
                internals.set_dispatch_modes([mode for mode in stack if mode is not self])

    def undo_entry_in_handler(self) -> None:
        """PyTorch takes the mode off the stack while the handler runs, and then puts it back. If the handler has
        entered it again, as by beginning a step, it would see each later op twice."""
        if self in (stack := internals.dispatch_modes()):
            internals.set_dispatch_modes([mode for mode in stack if mode is not self])

    def after_outermost(self) -> None:
        # A thread that ends with a Python object in PyTorch's thread-local state can deadlock.
        if not (self.handler or self.must_stay) or threading.current_thread() is not threading.main_thread():
            self.leave_thread()
