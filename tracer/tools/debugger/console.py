"""The debugger's two streams, and pdb on them."""

import pdb
import sys
from typing import Any

from tracer.core import source
from tracer.protocol.text import printable


class _Pdb(pdb.Pdb):
    def get_stack(self, *args: Any) -> Any:
        """Without our frames and the framework's, so that `up` is the user's code."""
        stack = [entry for entry in super().get_stack(*args)[0] if not source.is_library(entry[0].f_code.co_filename)]
        return stack, len(stack) - 1


class Console:
    """None stands for the standard stream of the moment, which a notebook or a test may have replaced."""

    def __init__(self, in_stream: Any = None, out_stream: Any = None) -> None:
        streams = ("in_stream", in_stream, ["readline"]), ("out_stream", out_stream, ["write", "flush"])
        for name, stream, methods in streams:
            if stream is not None and not all(hasattr(stream, method) for method in methods):
                raise TypeError(f"{name} needs {' and '.join(methods)}(), which {type(stream).__name__} lacks")
        self._in = None if in_stream is sys.stdin else in_stream
        self._out = None if out_stream is sys.stdout else out_stream

    def say(self, text: str) -> None:
        self._write("".join(printable(line) + "\n" for line in text.split("\n")))

    def ask(self, prompt: str) -> str | None:
        """None at the end of input."""
        if self._in is not None or self._out is not None:
            self._write(prompt)
            prompt = ""
        if self._in is not None:
            return str(self._in.readline()) or None
        try:
            return input(prompt)  # unlike sys.stdin, this reaches Jupyter's input box, and edits lines in a terminal
        except (EOFError, OSError, RuntimeError, ValueError):  # at its end, captured, absent, or closed
            return None

    def pdb(self, scope: dict[str, Any]) -> None:
        """Shows one frame without tracing it, so that each command that would resume comes back to us."""
        is_standard = self._in is None and self._out is None
        streams = {} if is_standard else dict(stdin=self._in or sys.stdin, stdout=self._out or sys.stdout)
        shell, tracing = _Pdb(nosigint=True, **streams), sys.gettrace()  # type: ignore[arg-type]
        shell.reset()
        frame = eval(compile("_frame()", "<node>", "eval"), dict(scope, _frame=sys._getframe))
        try:
            shell.interaction(frame, None)
        finally:
            sys.settrace(tracing)

    def _write(self, text: str) -> None:
        stream = sys.stdout if self._out is None else self._out
        stream.write(text)
        stream.flush()
