"""Runs a graph of Dynamo's op by op, each from a frame that stands at the op's own line."""

import functools
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import fx

from tracer.adapters.torch import markers
from tracer.adapters.torch.compiled.plan import body_of, is_checkpoint
from tracer.core import source

Line = tuple[str | None, int | None]
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, at_mark: Callable[[Any], None]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._at_mark = at_mark
        self.latest: deque[tuple[Line, Any]] = deque(maxlen=1)
        """The line and the arguments of the last op to begin."""

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call_"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is markers.marker:
            return None if isinstance(node.meta[markers.KEY], str) else self._at_mark(args)
        if is_checkpoint(node.target):
            inner = Interpreter(body_of(node), self._at_mark)
            inner.latest = self.latest
            return inner.run(*args[1:])
        lines = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
        line = next((line for line in reversed(lines) if not source.is_library(line[0])), (None, None))
        self.latest.append((line, (args, kwargs)))
        return at_line(*line)(getattr(self, node.op), (node.target, args, kwargs), {})


@functools.lru_cache(4096)
def at_line(file: str | None, line: int | None) -> Callable[..., Any]:
    """Makes a call from a frame that stands at this line, which is how the checks learn an op's line."""
    call = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
    if file and line:
        call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=line)
    return call
