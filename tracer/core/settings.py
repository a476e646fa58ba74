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
    level: int = _option(0, whole_number, "0 steps, 1 shapes, 1000 statistics, 1000000 tensors", _read_integer)
    timing: bool = _option(False, _switch, "time each node", _read_switch)
    checked: bool = _option(False, _switch, "raise alarms for NaN, Inf, shapes, padding and silent bugs", _read_switch)
    record: bool = _option(False, _switch, "record graphs before and after rewriting", _read_switch)
    costs: bool = _option(False, _switch, "count the FLOPs and the saved activations of each node", _read_switch)
    on_alarm: str = _option("warn", _one_of("warn", "raise", "debug"), "after an alarm: warn, raise or debug")
    on_silent_bug: str = _option("warn", _one_of("warn", "raise"), "after the alarm for a silent bug: warn or raise")
    stop_after: int = _option(0, whole_number, "end the program after so many training steps", _read_integer)
    ignore: tuple[str, ...] = _option((), _patterns, "kinds of alarm, and globs on nodes, to pass over", _read_list)
    dir: Path | None = _option(None, _directory, "where a private collector writes (default ./traces)")
    collector: str | None = _option(None, _endpoint, "the endpoint of a `collector serve`")
    run: str | None = _option(None, _text, "the run's name")
    nodes: str = _option("module", _one_of("module", "op"), "module, or op for each operation too")
    include: tuple[str, ...] = _option((), _patterns, "record only nodes that match these globs", _read_list)
    exclude: tuple[str, ...] = _option((), _patterns, "record no node that matches these globs", _read_list)
    every: int = _option(1, lambda value: whole_number(value, 1), "record each n-th step", _read_integer)
    budget: float | None = _option(None, _share, "the share of step time for tracing, such as 0.01", _read_number)
    histograms: int = _option(0, whole_number, "store histograms of exponents in each n-th step", _read_integer)
    keep_batches: bool = _option(False, _switch, "store the batches at which the loss spikes", _read_switch)
    stall_after: int = _option(10, whole_number, "seconds before a slow step may be reported; 0: never", _read_integer)
    when_full: str = _option("drop", _one_of("drop", "block"), "drop rows, or block, once memory and spool are full")
    memory_limit: int = _option(256 << 20, _size, "memory for rows that no collector has yet (default 256MB)")
    spool_limit: int = _option(8 << 30, _size, "disk for rows past the memory limit (default 8GB)")
    tensor_limit: int = _option(20 << 30, _size, "the most that a run stores of full tensors (default 20GB)")
    kernel: str = _option("auto", _kernel, "what computes statistics on a GPU: auto, triton or torch")
    cuda_graphs: bool = _option(False, _switch, "trace the replays of CUDA graphs", _read_switch)
    strict: bool = _option(False, _switch, "let a fault of the tracer's own raise", _read_switch)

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
