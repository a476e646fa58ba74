"""Chooses between the Triton kernel and the torch path, for each device."""

import importlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tracer.adapters.torch import accelerator, direct
from tracer.adapters.torch.device import totals
from tracer.core.assembly import Core

if TYPE_CHECKING:
    from tracer.adapters.torch.device.launches import Launcher
    from tracer.adapters.torch.device.selftest import Kind

_passed: set[tuple[torch.device, torch.dtype, "Kind"]] = set()
"""The kernels that have passed their comparison in this process."""


def serve_cpu(core: Core) -> None:
    """With `kernel="triton"` under Triton's interpreter, CPU tensors take the path of a device's."""
    is_forced = core.settings.kernel == "triton" and not core.features.is_closed
    is_wanted = is_forced and importlib.import_module(f"{__package__}.launches").IS_INTERPRETED
    if is_wanted != ("cpu" in accelerator.TYPES):
        (accelerator.TYPES.add if is_wanted else accelerator.TYPES.discard)("cpu")
        direct.take_cpu_tensors(not is_wanted)
    if is_forced and not is_wanted and not torch.cuda.is_available():
        message = "kernel='triton' does nothing without a GPU, unless TRITON_INTERPRET=1 is set before Python starts."
        core.notes.once("Triton without a GPU", message)


class KernelChoice:
    """Call its methods under `unseen`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._launchers: dict[tuple[torch.device, Any], Launcher] = {}
        self._refused: set[torch.device] = set()
        # Triton takes a second to import, so these are imported for the first tensor on a device.
        self.launches: Any = None
        self.selftest: Any = None

    def allows_triton(self, place: torch.device) -> bool:
        if place in self._refused or self._core.settings.kernel == "torch":
            return False
        if self.launches is None:
            try:
                self.selftest = importlib.import_module(f"{__package__}.selftest")
            except Exception as error:
                self.refuse(place, error)
                return False
            self.launches = self.selftest.launches
        if self.launches.IS_INTERPRETED and place.type != "cpu":
            self.refuse(place, RuntimeError("TRITON_INTERPRET is set, and the interpreter is for CPU tensors"))
        return place not in self._refused

    def launcher_for(self, tensor: Tensor, is_masked: bool = False, in_table: bool = False) -> "Launcher | None":
        """The current stream's launcher, or None if the torch path must take this tensor."""
        place = tensor.device
        if not self.allows_triton(place) or tensor.dtype not in self.launches.DTYPES or tensor.is_neg():
            return None
        kind = self.selftest.Kind.TABLE if in_table else self.selftest.kind_of(tensor, is_masked)
        return self._launcher(place) if self.has_passed(place, tensor.dtype, kind) else None

    def has_passed(self, place: torch.device, dtype: torch.dtype, kind: "Kind") -> bool:
        """Runs the comparison if this is the kernel's first use."""
        if (place, dtype, kind) not in _passed and self._core.settings.kernel != "triton":
            try:
                self.selftest.check(self._launcher(place), place, dtype, kind)
            except Exception as error:
                self.refuse(place, error)
                return False
            _passed.add((place, dtype, kind))
        return True

    def refuse(self, place: torch.device, error: Exception) -> None:
        """Gives up the Triton kernel on `place` because of `error`. Raises if it is forced, or not at fault."""
        if isinstance(error, torch.OutOfMemoryError) or accelerator.has_failed(place):
            raise error
        cause = error
        while isinstance(cause.__cause__, Exception):  # Triton wraps it once for each function of the kernel
            cause = cause.__cause__
        reason = f"{type(cause).__name__}: " + str(cause).strip().rpartition("\n")[2]  # its source comes first
        if self._core.settings.kernel == "triton":
            raise RuntimeError(
                f"the Triton kernel failed ({reason}); kernel='auto' would use the torch path"
            ) from error
        self._refused.add(place)
        self._core.notes.once(
            "no Triton kernel",
            f"cannot use the Triton kernel on {place} ({reason}). Statistics come from torch "
            "ops, which gives the same numbers but is much slower. The kernel needs Triton and a C compiler; "
            "TRACER_KERNEL=torch does without them and without this note.",
        )

    def _launcher(self, place: torch.device) -> "Launcher":
        key = place, accelerator.current_stream(place)
        if key not in self._launchers:
            always_on = torch.ones(1, dtype=torch.int32, device=place)
            self._launchers[key] = self.launches.Launcher(place, totals.sign_table(place), always_on)
        return self._launchers[key]
