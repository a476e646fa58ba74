"""The settings of a run: their names, their checks, and how variables and flags spell them."""

import importlib.util
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tracer.protocol import globs, paths

SHAPES, STATISTICS, TENSORS = 1, 1000, 1_000_000
_SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def whole_number(value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"must be an integer, not {value!r}")
    if not least <= operator.index(value) < 1 << 62:
        raise ValueError(f"must be {least} or more, not {value}" if value < least else f"is too large: {value}")
    return operator.index(value)


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"must be True or False, not {value!r}")
    return bool(value)


def _share(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"must be a number, not {value!r}")
    if not 0 < float(value) < 1:
        raise ValueError(f"must be a share between 0 and 1, such as 0.01 for 1%, not {value}")
    return float(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"must be a string, not {value!r}")
    if not 0 < len(value) <= 1000:
        raise ValueError(f"must have 1 to 1000 characters, not {len(value)}")
    return value


def _patterns(value: Any) -> tuple[str, ...]:
    if not isinstance(value, Iterable):
        raise TypeError(f"must be a glob or a list of globs, not {value!r}")
    return tuple(map(_text, [value] if isinstance(value, str) else value))


def _directory(value: Any) -> Path:
    directory = paths.local_directory(_text(os.fspath(value)))
    paths.check_writable(directory)
    return directory


def _endpoint(value: Any) -> str:
    from tracer.protocol.endpoints import parse_endpoint
    from tracer.protocol.keys import given_token

    endpoint = parse_endpoint(_text(value))
    if endpoint.startswith("tcp://*") or endpoint.endswith(":0"):
        raise ValueError(f"{value!r} names no collector: give the host and the port that `collector serve` printed")
    if endpoint.startswith("tcp://"):
        given_token()
    return endpoint


def _one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"must be {' or '.join(map(repr, choices))}, not {value!r}")
        return str(value)

    return check


def _kernel(value: Any) -> str:
    if value == "triton" and not importlib.util.find_spec("triton"):
        raise ValueError("is 'triton', but Triton is not installed: pip install triton")
    return _one_of("auto", "triton", "torch")(value)


def _size(value: Any) -> int:
    if not isinstance(value, str):
        return whole_number(value)
    if not (size := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([kmgt]?)(?:i?b)?", value.strip().lower())):
        raise ValueError(f"must be a size such as 500MB or 2GB, not {value!r}")
    return int(float(size[1]) * _SIZE_UNITS[size[2]])


def _read_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"must be an integer, not {text!r}") from None


def _read_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"must be a number, such as 0.01 for 1%, not {text!r}") from None


def _read_switch(text: str) -> bool:
    return _one_of("1", "true", "0", "false")(text.strip().lower()) in ("1", "true")


def _read_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _option(default: Any, check: Callable[[Any], Any], help: str, read: Callable[[str], Any] = str) -> Any:
    return field(default=default, metadata={"check": check, "read": read, "help": help})


@dataclass(frozen=True)
class Settings:
    level: int = _option(
        0,
        whole_number,
        "0 records each step's time and loss; 1 adds shapes, 1000 statistics, and 1000000 full tensors",
        _read_integer,
    )
    timing: bool = _option(False, _switch, "record the time of each node", _read_switch)
    checked: bool = _option(
        False,
        _switch,
        "check each op and the training loop, and print an alarm for a NaN, an Inf, a wrong shape, a padding "
        "leak or a silent bug, such as a missing zero_grad()",
        _read_switch,
    )
    record: bool = _option(
        False, _switch, "record each compiled function's graph before and after the compiler rewrites it", _read_switch
    )
    costs: bool = _option(False, _switch, "count the FLOPs and the saved activations of each node", _read_switch)
    on_alarm: str = _option(
        "warn",
        _one_of("warn", "raise", "debug"),
        "what an alarm does: warn (the default), raise an exception, or debug at a prompt",
    )
    on_silent_bug: str = _option(
        "warn", _one_of("warn", "raise"), "what the alarm for a silent bug does: warn (the default) or raise"
    )
    stop_after: int = _option(0, whole_number, "end the program after this many training steps", _read_integer)
    ignore: tuple[str, ...] = _option(
        (), _patterns, "give no alarms of these kinds or at these nodes, such as shape,Net.head*", _read_list
    )
    dir: Path | None = _option(None, _directory, "the directory to store the run in (default ./traces)")
    collector: str | None = _option(
        None, _endpoint, "send the run to the `collector serve` at tcp://HOST:PORT or ipc:///PATH"
    )
    run: str | None = _option(None, _text, "the run's name")
    nodes: str = _option(
        "module", _one_of("module", "op"), "module (the default), or op to record each tensor operation too"
    )
    include: tuple[str, ...] = _option(
        (), _patterns, "record only nodes that match these globs, such as 'Net.encoder.*'", _read_list
    )
    exclude: tuple[str, ...] = _option(
        (), _patterns, "leave out nodes that match these globs, such as '*.bias'", _read_list
    )
    every: int = _option(1, lambda value: whole_number(value, 1), "record nodes only in every n-th step", _read_integer)
    budget: float | None = _option(
        None, _share, "record only as many steps as fit in this share of the step time, such as 0.01", _read_number
    )
    histograms: int = _option(
        0, whole_number, "store a histogram of each tensor's exponents in every n-th step", _read_integer
    )
    keep_batches: bool = _option(False, _switch, "store the batches at which the loss spikes", _read_switch)
    stall_after: int = _option(
        10,
        whole_number,
        "report an unusually slow step after this many whole seconds at the earliest (default 10); 0 for never",
        _read_integer,
    )
    when_full: str = _option(
        "drop",
        _one_of("drop", "block"),
        "when --memory-limit and --spool-limit are both reached: drop rows (the default), or block training",
    )
    memory_limit: int = _option(256 << 20, _size, "memory for rows that are waiting to be stored (default 256MB)")
    spool_limit: int = _option(
        8 << 30, _size, "disk space for waiting rows that do not fit in that memory (default 8GB)"
    )
    tensor_limit: int = _option(
        20 << 30, _size, "stop storing full tensors once the run has this much of them (default 20GB)"
    )
    kernel: str = _option("auto", _kernel, "what computes statistics on a GPU: auto, triton or torch")
    cuda_graphs: bool = _option(False, _switch, "trace the replays of CUDA graphs", _read_switch)
    strict: bool = _option(
        False, _switch, "raise the tracer's own errors; by default it prints them, and training goes on", _read_switch
    )

    @property
    def home(self) -> Path:
        """The job's own directory."""
        return self.dir or Path(paths.DEFAULT_DIR).absolute()

    def selects(self, node: str) -> bool:
        return (not self.include or globs.matches(node, self.include)) and not globs.matches(node, self.exclude)


OPTIONS = {option.name: option for option in fields(Settings)}


def checked(name: str, value: Any, source: str | None = None) -> Any:
    """`value` as the option `name` holds it. With a `source` (a variable or a flag), it is that source's text."""
    option = OPTIONS[name].metadata
    try:
        return option["check"](option["read"](value) if source else value)
    except (TypeError, ValueError, OSError) as error:
        joint = " " if str(error).startswith(("must ", "is ")) else ": "
        raise type(error)(f"{source or name}{joint}{error}") from None


def from_variables(environ: Mapping[str, str], skip: Iterable[str] = ()) -> dict[str, Any]:
    variables = {name: f"TRACER_{name.upper()}" for name in OPTIONS if name not in skip}
    return {name: checked(name, environ[key], key) for name, key in variables.items() if environ.get(key)}
