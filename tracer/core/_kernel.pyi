from typing import Any

def measure(
    address: int, dtype: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, divisor: float, /
) -> bytes: ...
def choose(most_vector_bits: int, /) -> str: ...
def classify(address: int, dtype: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, /) -> int: ...
def address(array: object, /) -> int: ...
def know_torch(
    exchange: object, types: tuple[type, type], dtype_names: tuple[str, ...], is_neg: object, storage_offset: object, /
) -> bool:
    """Returns whether PyTorch's threads can be used."""

def use_threads(count: int, /) -> None: ...
def record_tensor(
    rows: bytearray, step: object, node: object, position: int, phase: int, index: int, tensor: object, scale: object, /
) -> bool:
    """Does what `RowWriter.value` would, under `statistics_only`, for a plain tensor of the node's last form."""

def record_gradient(direct_pass: object, otherwise: object, targets: object, gradient: object, /) -> None:
    """Does what `Gradients.record` would in the usual case, and in any other calls `otherwise(targets, gradient)`."""

def note_time(log: object, clock: object, thread: object, call: object, next_node: int, /, *ignored: object) -> None:
    """Appends `(call, clock(), thread.tracer_ns)` to `log`, and puts the index `next_node` into the job's place."""

def log_entry(log: tuple[object, ...], callee: object, frame: object, /) -> bool:
    """Appends the event to an `EventLog`, given as its `state`, if it is the expected one. Returns whether it was."""

def log_exit(log: tuple[object, ...], callee: object, result: object, /) -> object:
    """Like `log_entry`, but returns the call in place of True if its outputs are wanted."""

def classify_tensor(tensor: object, /) -> int:
    """As `classify`; -1 if the tensor is not plain."""

def sample_tensors(tensors: list[Any], strides: list[int], before: bytes = ..., /) -> bytes | None:
    """A copy of each tensor's sample. Given that copy, two float64 for each tensor: the rms of the change since then,
    and that of the copy. None unless all are dense float32 tensors on the CPU."""

def norm_of_tensors(tensors: list[Any], /) -> float | None:
    """The 2-norm of all their elements, or None as above."""

def report_exit_status(file: int, offset: int, pipe: int, /) -> None:
    """If the process exits with a status above 0, writes that into the file, and waits for the pipe to close."""

def notice_signal(number: int, /) -> None:
    """Call it after `signal.signal`, whose next call undoes it. When the signal comes, it waits for `take_signal`. If
    that is not called within 5 seconds, the signal ends the process as it would without a handler."""

def take_signal(least_s: float, /) -> int:
    """The signal that has waited for at least so long, which then waits no more; or 0."""

def end_by_signal(number: int, /) -> None:
    """Ends the process as the signal would without a handler. Any thread may call it."""

def xla_handlers() -> tuple[object, object]: ...
