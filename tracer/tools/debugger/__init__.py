"""The node-by-node debugger. It knows only node events, so it serves every adapter."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from tracer import session
from tracer.checks.alarms import Alarm
from tracer.core.assembly import Core
from tracer.core.calls import Call
from tracer.core.observers import Event, NodeView, Observer
from tracer.tools.debugger import display, goals
from tracer.tools.debugger.console import Console as Console
from tracer.tools.debugger.goals import Goal, Mistake
from tracer.tools.debugger.twin import twin_of
from tracer.tools.untraced import uncompiled

HELP = """\
n, n K         the next node, or K nodes on; an empty line is n
u f, u b       until the forward or the backward pass
u NAME         until that node, by its name or its module's path
u lambda ...   until `lambda arg, node: ...` is true; arg is the value or the gradient as a NumPy array,
               np is in scope, and node has name, op_name, uid and shape
c              run on, through later minibatches too
p              print the inputs and the value, or in backward the gradient
d              pdb, with node, value, values and inputs in scope; c there comes back here
q              quit the program
A * in a shape marks a free axis, such as the batch."""


class Debugger(Observer):
    """Stops at any node. It lets go of the program once it has no goal."""

    wants_inputs = True

    def __init__(self, console: Console, exit_func: Callable[[int], object], functions: set[str]) -> None:
        """`functions` has the names of the NumPy nodes, which the run learns only as they run."""
        self._console = console
        self._exit = exit_func
        self._functions = functions
        self._goal: Goal | None = goals.nodes_on()
        self._axes = display.FreeAxes()
        self._seen: set[str] = set()
        self._banner = ""
        self._lock = threading.RLock()

    @property
    def _core(self) -> Core:
        assert session.current is not None
        return session.current.core

    def observe(self, event: Event) -> None:
        with self._lock:
            if self._goal is None:
                return
            for node, _ in event.outputs:
                self._axes.see(node)
            self._seen.add(event.node.name)
            try:
                if self._goal(event):
                    self._stop(event)
            except Mistake as mistake:
                self._stop(event, str(mistake))

    def open_at(self, alarm: Alarm, step: int, batch: dict[str, NDArray[Any]]) -> None:
        """The guilty node has run by now, so this shows the copies that the alarm kept."""
        place, value = alarm.place, alarm.value
        shape, dtype = (alarm.output_shape or (), "") if value is None else (value.shape, value.dtype.name)
        phase = "forward" if place.phase in ("input", "forward") else "backward"
        where = place.module, phase, step, place.file, place.line
        node = NodeView(place.node, place.op or "input", tuple(shape), dtype, 0, "op", *where)
        self._axes.model_called(batch.values())
        self._core.set_observing(self, True)
        with self._lock:
            self._stop(Event([(node, value)], inputs=alarm.evidence | batch), f"stopped by the alarm ({alarm.kind})")

    def _stop(self, event: Event, remark: str | None = None) -> None:
        if (banner := display.banner(event.node)) != self._banner:
            self._banner = banner
            self._console.say(banner)
        forms = [self._axes.form(node, self._core.gaps) for node, _ in event.outputs if node.dtype or node.shape]
        self._console.say(display.stop(event.node, forms))
        if remark:
            self._console.say(remark)
        self._goal = goals.nodes_on()  # for a program that outlives Ctrl-C at the prompt, as a notebook does
        while True:
            line = self._console.ask(f"[tracer {event.node.phase}] >>> ")
            try:
                if self._obey("c" if line is None else line, event):
                    return
            except Mistake as mistake:
                self._console.say(str(mistake))

    def _obey(self, line: str, event: Event) -> bool:
        """Returns whether the program is to go on."""
        command, argument = [*line.strip().split(None, 1), "", ""][:2]
        match command, argument:
            case "n" | "", _:
                self._goal = goals.nodes_on(argument)
            case "u", "":
                raise Mistake("u needs a goal: u f, u b, u NAME or u lambda arg, node: ...")
            case "u", "f" | "b" | "forward" | "backward":
                self._goal = goals.phase(argument)
            case "u", _ if argument.split()[0].partition(":")[0] == "lambda":
                self._goal = goals.condition(argument, self._plain)
            case "u", _:
                self._goal = self._named(argument, event.node)
            case "c", "":
                self._let_go()
            case "q", "":
                self._let_go()
                self._exit(0)
            case "p", "":
                self._print(event)
                return False
            case "d", "":
                self._pdb(event)
                return False
            case "help" | "h" | "?", _:
                self._console.say(HELP)
                return False
            case "c" | "q" | "p" | "d", _:
                raise Mistake(f"{command} takes no argument. To compute with the node's tensors, use d.")
            case _:
                raise Mistake(f"{command!r} is not a command. The commands are n, u, c, p, d, q and help")
        return True

    def _named(self, name: str, node: NodeView) -> Goal:
        core = self._core
        known = self._seen | self._functions | core.names.all()
        goal = goals.Named(name, known, self._seen, "op" in (core.settings.nodes, node.kind), node.step)
        self._seen.add(name)  # asked for a second time, it is waited for
        return goal

    def _let_go(self) -> None:
        self._goal = None
        if session.current:
            session.current.core.set_observing(self, False)

    def _print(self, event: Event) -> None:
        word = "value" if event.node.phase == "forward" else "gradient"
        numbered = len(event.outputs) > 1 or event.node.output
        outputs = {f"{word} {node.output}" if numbered else word: tensor for node, tensor in event.outputs}
        for label, tensor in (event.inputs | outputs).items():
            self._console.say(display.tensor(label, self._array(tensor)))

    def _pdb(self, event: Event) -> None:
        values = [tensor for _, tensor in event.outputs]
        scope: dict[str, Any] = dict(node=event.node, value=values[0], values=values, inputs=[])
        for label, tensor in event.inputs.items():
            scope.setdefault("batch" if label.startswith("batch ") else "inputs", []).append(tensor)
        scope |= goals.libraries()
        self._console.say(f"pdb has {', '.join(scope)}; up reaches your own frames, and c comes back here")
        self._console.pdb(scope)

    def _array(self, tensor: Any) -> NDArray[Any] | None:
        adapter = self._core.adapters.owner_of(tensor)
        return adapter.to_array(tensor) if adapter else None

    def _plain(self, tensor: Any) -> NDArray[Any] | None:
        return None if (array := self._array(tensor)) is None else display.plain(array)


class ModelDebugger(Debugger):
    """Stops only at the nodes that ran through one debugged model, and at their gradients."""

    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._inside = threading.local()
        self._calls: weakref.WeakSet[Call] = weakref.WeakSet()
        self._owners: dict[str, int] = {}
        """The step in which each module last ran, for the gradients of its parameters."""
        self._twin: Callable[[], object] = lambda: None

    def wrap(self, model: Any, attach: Callable[[Observer], None]) -> Any:
        def around(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if self._goal is None or getattr(self._inside, "is_true", False):
                return function(*args, **kwargs)
            attach(self)
            self._axes.model_called(tensor for _, tensor in self._core.adapters.tensors_in((args, kwargs)))
            self._inside.is_true = True
            try:
                with uncompiled():
                    result = function(*args, **kwargs)
            finally:
                self._inside.is_true = False
            if not self._seen and not hasattr(model, "named_modules"):
                self._console.say("no node ran, so there was no stop: put @tracer.node on the functions to stop at")
                self._let_go()
            return result

        twin = twin_of(model, around)
        self._twin = weakref.ref(twin)
        return twin

    def observe(self, event: Event) -> None:
        node, call = event.node, event.call
        if getattr(self._inside, "is_true", False):
            if call:
                self._calls.add(call)
                self._owners[call.node.site.name] = node.step
        elif node.phase == "forward":
            if self._twin() is None and not self._calls:
                self._let_go()
            return
        elif call not in self._calls if call else self._owners.get(node.name.rpartition(".")[0]) != node.step:
            return
        elif call:  # a GAN's generator gets its gradients in a later step
            self._owners[call.node.site.name] = node.step
        super().observe(event)


def open_at_alarm(functions: set[str], *alarm: Any) -> None:
    """For on_alarm="debug". A debugger that is already stepping takes the alarm, so that there is one prompt."""
    assert session.current is not None
    attached = (observer for observer in session.current.core.observers.all if isinstance(observer, Debugger))
    (next(attached, None) or Debugger(Console(), sys.exit, functions)).open_at(*alarm)
