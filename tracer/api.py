"""The public calls. Importing them starts nothing, and loads neither NumPy nor ZeroMQ."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, overload

from tracer.core import settings as options
from tracer.core.nodes import checked_name
from tracer.guard import current_session, guard

if TYPE_CHECKING:
    from tracer.adapters.jax.jitted import Jitted
    from tracer.core.observers import NodeView, Observer
    from tracer.tools.gradcheck.report import Report
    from tracer.tools.op_hook import OpHook

_P = ParamSpec("_P")
_T = TypeVar("_T")
_UNCHANGED: Any = type("Unchanged", (), {"__repr__": lambda self: "<unchanged>"})()

_chosen: dict[str, Any] = {}
"""What flags, and then code, have set. It wins over the variables."""
_fixed: set[str] = set()
"""The options that code cannot change."""
_functions: set[str] = set()
"""The names under `@node`, for the debugger."""


@dataclass(frozen=True)
class RunInfo:
    id: str
    dir: Path | None
    """The store on the collector's machine; None while a daemon has never answered."""


def set_trace_level(level: int) -> None:
    """Sets how much the tracer records, from now on. Each level includes those below it.

    0 records each step's time and loss. 1 adds the shapes, 1000 the statistics of each output, parameter and gradient,
    and 1000000 the full tensors.

    Example:

        tracer.set_trace_level(1000)
        train()
        tracer.finish()
        analysis.open_run().values()
    """
    choose(dict(level=options.checked("level", level)), arm=True)


def set_node_timing(enable: bool) -> None:
    """Records the time of each node (a module's call) in each step, forward and backward, at any trace level.

    Example:

        tracer.set_node_timing(True)
        train()
        tracer.finish()
        analysis.open_run().timing_summary()
    """
    choose(dict(timing=options.checked("timing", enable)), arm=True)


def set_checked_mode(
    enable: bool,
    on_alarm: Literal["warn", "raise", "debug"] = "warn",
    ignore: str | Iterable[str] = (),
    on_silent_bug: Literal["warn", "raise"] = "warn",
) -> None:
    """Checks each op and the training loop, and prints an alarm with your source line. It works at any trace level.

    `on_alarm` says what follows a NaN, an Inf, a wrong shape or a padding leak: "warn" goes on, "raise" raises
    `tracer.AlarmError`, and "debug" opens a prompt. `on_silent_bug` does the same for bugs that give no NaN and no
    exception, such as a missing `zero_grad()`. `ignore` lists kinds of alarm, or globs on node names, to leave out.

    Example:

        tracer.set_checked_mode(True, on_alarm="raise", ignore=["shape", "Net.head*"])
    """
    given = dict(checked=enable, on_alarm=on_alarm, ignore=ignore, on_silent_bug=on_silent_bug)
    choose({name: options.checked(name, value) for name, value in given.items()}, arm=True)


def set_graph_recording(enable: bool) -> None:
    """Records each compiled function that is called: its graph before and after rewriting, and every rewrite.

    Example:

        tracer.set_graph_recording(True)
        torch.compile(model)(x)
        tracer.finish()
        analysis.open_run().rewrites()
    """
    choose(dict(record=options.checked("record", enable)), arm=True)


def set_node_costs(enable: bool) -> None:
    """Counts each module's FLOPs, and the memory that it keeps for the backward pass, at any level.

    They are counted again only when the shapes of the model's inputs change.

    Example:

        tracer.set_node_costs(True)
        train()
        tracer.finish()
        analysis.open_run().costs()
    """
    choose(dict(costs=options.checked("costs", enable)), arm=True)


def log(numbers: Mapping[str, Any]) -> None:
    """Stores your own numbers in the current step, for `run.scalars()`. While tracing is off, it does nothing.

    A value is a number or a tensor of one element. The host does not wait for a tensor on a GPU. Any other value gets
    a note on stderr, and never an exception.

    Example:

        tracer.log({"val/loss": loss, "val/accuracy": 0.93})
    """
    if _is_compiling():
        from tracer.adapters.torch import markers

        markers.log_outside_graph()
    elif (session := current_session()) and session.core.features.is_armed:
        with guard("tracer.log"):
            session.log(numbers)


def expect_shape(x: _T, axes: str) -> _T:
    """In checked mode, gives an alarm unless `x` fits `axes`, such as "batch time 256". Returns `x`.

    A name must have one size throughout a step. `_` is any one axis, and `...` any number of them.

    Example:

        h = tracer.expect_shape(model.encoder(x), "batch time 256")
    """
    if not _is_compiling():
        from tracer.checks.expectations import parse_axes

        wanted = parse_axes(axes)
        if not hasattr(x, "shape"):
            raise TypeError(f"expect_shape() takes a tensor or an array, not {type(x).__name__}")
        if (session := current_session()) and session.core.features.checking and isinstance(x.shape, tuple):
            with guard("checked mode"):
                session.checks.expect_shape(x, wanted)
            session.core.deferred.raise_now()
    return x


def mark_gaps(x: _T, lengths: Any, *, batch_first: bool = True) -> _T:
    """Says which positions of the batch `x` are padding ("gaps"), and returns `x`.

    In this step, statistics leave those positions out, and checked mode gives an alarm if they affect the loss.

    `lengths` has each sequence's length, or is a mask that is true (or 1) at the real positions.

    Example:

        x = tracer.mark_gaps(torch.randn(2, 5, 8), torch.tensor([5, 3]))  # the second sequence has 2 gaps
    """
    if not _is_compiling() and (session := current_session()) and session.core.features.tracing:
        mark = None
        with guard("checked mode", passing=(TypeError, ValueError)):
            mark = session.checks.read_gaps(x, lengths, batch_first)
        if mark:
            with guard("checked mode"):
                session.checks.mark_gaps(x, mark)
    return x


def configure(
    *,
    dir: str | os.PathLike[str] | None = _UNCHANGED,
    collector: str | None = _UNCHANGED,
    run: str | None = _UNCHANGED,
    nodes: Literal["module", "op"] | None = _UNCHANGED,
    include: str | Iterable[str] | None = _UNCHANGED,
    exclude: str | Iterable[str] | None = _UNCHANGED,
    every: int | None = _UNCHANGED,
    budget: float | None = _UNCHANGED,
    histograms: int | None = _UNCHANGED,
    keep_batches: bool | None = _UNCHANGED,
    stall_after: int | None = _UNCHANGED,
    when_full: Literal["drop", "block"] | None = _UNCHANGED,
    memory_limit: int | str | None = _UNCHANGED,
    spool_limit: int | str | None = _UNCHANGED,
    tensor_limit: int | str | None = _UNCHANGED,
    kernel: Literal["auto", "triton", "torch"] | None = _UNCHANGED,
    cuda_graphs: bool | None = _UNCHANGED,
) -> None:
    """Sets where the run is stored, and what it records. It does not switch tracing on: a `set_*` call does that.

    An option that is left out keeps its value, and None resets it. Changing `dir`, `collector` or `run` ends an open
    run and begins another.

    Options, each with an example:

        dir="runs"                   The directory to store the run in. The default is ./traces.
        collector="ipc:///tmp/nt"    Sends the run to the `collector serve` at this address.
        run="baseline"               The run's name.
        nodes="op"                   Makes each operation a node, as well as each module.
        include="Net.encoder.*"      Records only the nodes whose names match a glob, or one of a list.
        exclude="*.bias"             Leaves out the nodes whose names match.
        every=10                     Records nodes only in steps 0, 10, 20 and so on.
        budget=0.01                  Records as many steps as it can in 1% of the step time.
        histograms=100               Stores histograms of each tensor's exponents in every 100th step.
        keep_batches=True            Stores the batch when the loss or the gradient norm jumps.
        stall_after=60               Reports a slow step after 60 seconds at the earliest. 0 reports none.
        when_full="block"            Waits when the next two limits are reached. The default drops rows.
        memory_limit="256MB"         Memory for rows that are waiting to be stored.
        spool_limit="8GB"            Disk space for waiting rows that do not fit in that memory.
        tensor_limit="20GB"          Stops storing full tensors once the run has this much of them.
        kernel="torch"               Computes statistics on a GPU with torch's ops, and not with Triton.
        cuda_graphs=True             Traces the replays of CUDA graphs that you capture yourself.

    Example:

        tracer.configure(run="baseline", include="Net.encoder.*", budget=0.01)
        tracer.set_trace_level(1000)
    """
    given = {name: value for name, value in locals().items() if value is not _UNCHANGED}
    defaults = {name: options.OPTIONS[name].default for name in given}
    choose({name: defaults[name] if value is None else options.checked(name, value) for name, value in given.items()})


def watch(model: _T, name: str) -> _T:
    """Names `model`'s nodes `name.*` instead of after its class, and returns it.

    Example:

        teacher = tracer.watch(Net(), "teacher")  # its nodes are teacher.head and so on
    """
    if not hasattr(model, "named_modules") or isinstance(model, type):
        raise TypeError(f"watch() takes a model, such as an nn.Module, not {type(model).__name__}")
    name = checked_name(name)
    with guard():
        from tracer import session

        session.watch(model, name)
    return model


def step(number: int | None = None) -> None:
    """Begins a step, for a loop in which the tracer does not find the steps by itself.

    After your first call, only these calls begin a step. `number` is the step's number, which must rise.

    Example:

        for number, x in enumerate(loader):
            tracer.step(number)
            model(x)
    """
    if number is not None:
        try:
            number = options.whole_number(number)
        except (TypeError, ValueError) as error:
            raise type(error)(f"a step number {error}") from None
    if (session := current_session()) and not session.core.features.is_paused:
        with guard():
            session.core.steps.begin_by_hand(number)


def current_run() -> RunInfo | None:
    """Returns the open run's `id` and `dir`, or None. A run opens at the first node or step after a `set_*` call.

    Example:

        if run := tracer.current_run():
            print(run.id, run.dir)
    """
    if (session := current_session()) and session.sender:
        with guard():
            return RunInfo(*session.sender.whereabouts())
    return None


def flush(timeout: float = 30) -> bool:
    """Waits until all rows so far are in Parquet files. Returns False if that takes more than `timeout` seconds.

    Example:

        if tracer.flush():
            steps = pandas.read_parquet("traces/steps")
    """
    session, timeout = current_session(), _seconds(timeout)
    return session.flush(timeout) if session else True


def finish(timeout: float = 30) -> bool:
    """Stores the last rows, ends the run, removes every hook and resets the settings. It runs by itself at exit.

    Returns whether all rows were stored within `timeout` seconds.

    Example:

        for lr in (0.1, 0.01):
            tracer.configure(run=f"lr-{lr}")
            tracer.set_trace_level(1000)
            train(lr)
            tracer.finish()
    """
    timeout = _seconds(timeout)
    for name in set(_chosen) - _fixed:
        del _chosen[name]
    with guard():
        from tracer import exits, session

        return session.finish(timeout, exits.ending_as_asked())
    return False


@overload
def node(function: Callable[_P, _T], /) -> Callable[_P, _T]: ...
@overload
def node(*, name: str | None = None) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]: ...
def node(function: Any = None, /, *, name: str | None = None) -> Any:
    """Makes each call of a function a node, whose outputs are the arrays that it returns.

    Example:

        @tracer.node
        def dense(x, weights):
            return np.tanh(x @ weights)

        dense(np.ones((5, 4)), np.ones((4, 2)))  # while tracing is on, this call is the node "dense"
    """
    if name is not None:
        checked_name(name)
    if function is None:
        return functools.partial(node, name=name)
    if not callable(function):
        raise TypeError(f"@node takes a function, not {function!r}: give a name as @node(name=...)")
    label = name or getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    _functions.add(label)

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not ((session := current_session()) and session.core.features.tracing):
            return function(*args, **kwargs)
        return session.functions.call(label, function, args, kwargs)

    return traced


@overload
def jax_jit(fn: Callable[..., Any], /, **options: Any) -> "Jitted": ...
@overload
def jax_jit(**options: Any) -> Callable[[Callable[..., Any]], "Jitted"]: ...
def jax_jit(fn: Any = _UNCHANGED, /, **options: Any) -> Any:
    """`jax.jit`, with the same options, whose calls are traced. While nothing is traced, it calls `jax.jit`'s code.

    Example:

        @tracer.jax_jit
        def train_step(weights, x):
            return weights - 0.1 * jax.grad(lambda w: (x @ w).sum())(weights)

        train_step(np.ones(4), np.ones((5, 4)))
    """
    if fn is _UNCHANGED:
        return functools.partial(jax_jit, **options)
    if not callable(fn):
        raise TypeError(f"jax_jit() takes a function, not {fn!r:.100}: give options by name, as static_argnums=...")
    from tracer.adapters.jax.jitted import Jitted

    return Jitted(fn, options, _jax_adapter)


def register_op_hook(callback: Callable[["NodeView", str, Any], object]) -> "OpHook":
    """Calls `callback(node, phase, value)` with each node's value ("forward") and its gradient ("backward").

    To stop the calls, use the result in a `with` block, or call its `remove()`.

    Example:

        with tracer.register_op_hook(lambda node, phase, value: print(node.name, phase, value.norm())):
            model(x).sum().backward()
    """
    from tracer.tools.op_hook import OpHook

    _attach(hook := OpHook(callback))
    return hook


def debug_model(
    model: _T, in_stream: Any = None, out_stream: Any = None, exit_func: Callable[[int], object] = sys.exit
) -> _T:
    """Returns a version of `model` that stops at a prompt after each node, forward and backward.

    Calling the original does not stop. The prompt reads from `in_stream` and writes to `out_stream`, which default to
    stdin and stdout. They need only `readline`, and `write` and `flush`. The command `q` calls `exit_func`.

    Example:

        model = tracer.debug_model(model)
        model(x)  # stops at a prompt, where `help` lists the commands
    """
    from tracer.tools.debugger import Console, ModelDebugger

    if not callable(model) or isinstance(model, type):
        raise TypeError(f"debug_model() takes a model or a function, not {model!r:.100}")
    if not callable(exit_func):
        raise TypeError(f"exit_func must be a function such as sys.exit, not {exit_func!r:.100}")
    debugged: _T = ModelDebugger(Console(in_stream, out_stream), exit_func, _functions).wrap(model, _attach)
    return debugged


def gradcheck(
    fn: Callable[..., Any],
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    grad: Callable[..., Any] | None = None,
) -> "Report":
    """Checks the gradients of `fn(*inputs)`, a function or a model, and names the node whose backward is wrong.

    `reference` is a trusted version to compare with. `grad` is the gradient of a NumPy function, written by hand.

    Example:

        report = tracer.gradcheck(model, x)
        assert report.ok, report
    """
    from tracer.tools.gradcheck import check

    return check(fn, inputs, reference, grad)


def bisect_rewrites(is_right: Callable[[], object]) -> list[str]:
    """Finds the rewrites of PyTensor or Inductor that make a compiled function wrong, and returns their names.

    It calls `is_right()` many times, with different rewrites switched off. Each call must compile the function, run it,
    and return whether the result is right.

    Example:

        def is_right():
            return torch.allclose(torch.compile(model)(x), model(x), atol=1e-5)

        tracer.bisect_rewrites(is_right)
    """
    if not callable(is_right):
        raise TypeError(
            "bisect_rewrites() takes a function that compiles and runs your code and returns whether the result "
            f"is right, not {is_right!r:.100}"
        )
    from tracer.tools import bisection

    return bisection.bisect_rewrites(is_right)


def save_graph(model: Any, path: str | os.PathLike[str], *inputs: Any, **keywords: Any) -> None:
    """Calls `model` once, and saves its graph, shapes and parameters in one file, for `analysis.load_graph`.

    Example:

        tracer.save_graph(model, "net.graph", x)
        print(analysis.load_graph("net.graph"))
    """
    if not hasattr(model, "named_modules") or isinstance(model, type):
        raise TypeError(f"save_graph() takes a model, such as an nn.Module, not {type(model).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save_graph() takes the file's path before the inputs, and it got {type(path).__name__}")
    from tracer.tools.saving import save

    save(model, Path(path), inputs, keywords, _settings({}).nodes)


def choose(changes: dict[str, Any], arm: bool = False) -> None:
    """Takes checked options. Nothing changes if a variable is malformed."""
    changes = {name: value for name, value in changes.items() if name not in _fixed}
    settings = _settings(changes)
    if current_session() or arm:
        with guard():
            from tracer.session import apply

            apply(settings, arm, _debug_alarm)
    _chosen.update(changes)


def take_flags(flags: dict[str, Any]) -> None:
    """What code has set wins over a flag, except in a run that is cut short: `collector check` must find its rows."""
    if flags.get("stop_after"):
        choose(flags | dict(collector=None) if "dir" in flags else flags, arm=True)
        _fixed.update(flags, ["collector"] if "dir" in flags else [])
    else:
        choose({name: value for name, value in flags.items() if name not in _chosen}, arm=True)


def _attach(observer: "Observer") -> None:
    settings = _settings({})
    with guard("observers"):
        from tracer.session import apply

        (current_session() or apply(settings, False, _debug_alarm)).core.set_observing(observer, True)


def _debug_alarm(*alarm: Any) -> None:
    from tracer.tools.debugger import open_at_alarm

    open_at_alarm(_functions, *alarm)


def _settings(changes: dict[str, Any]) -> options.Settings:
    if session := current_session():
        return replace(session.settings, **changes)
    chosen = _chosen | changes
    return options.Settings(**options.from_variables(os.environ, skip=chosen), **chosen)


def _jax_adapter() -> Any:
    core = session.core if (session := current_session()) else None
    return core.adapters.by_name.get("jax") if core and (core.features.is_armed or core.features.tracing) else None


def _is_compiling() -> bool:
    return "torch.compiler" in sys.modules and bool(sys.modules["torch.compiler"].is_compiling())


def _seconds(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}")
    return timeout
