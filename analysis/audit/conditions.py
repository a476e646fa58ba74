"""Whether an expression meets an advisory's conditions. A record has only static types, so it may not tell."""

import enum
import fnmatch
from collections.abc import Iterable
from typing import Any

from analysis.graph import Output

Expression = dict[str, Any]
"""`op` and `type`, and perhaps `value` and `inputs`."""


class Answer(enum.IntEnum):
    NO, MAYBE, YES = range(3)


def meets(root: Expression, conditions: Iterable[dict[str, Any]]) -> Answer:
    answers = []
    for condition in conditions:
        parts = [root]
        for step in filter(None, condition.get("at", "").split(".")):
            parts = [
                part for whole in parts for at, part in enumerate(whole.get("inputs", ())) if step in ("*", str(at))
            ]
        answers.append(max((_meets(part, condition, root) for part in parts), default=Answer.NO))
    return min(answers, default=Answer.YES)


def _meets(part: Expression, condition: dict[str, Any], root: Expression) -> Answer:
    dtype, shape = Output.parse(part["type"])
    tests = []
    for key, text in (("op", part["op"]), ("dtype", dtype)):
        globs = condition.get(key, "*")
        tests.append(any(fnmatch.fnmatchcase(text, g.lower()) for g in ([globs] if isinstance(globs, str) else globs)))
    wanted = condition.get("shape", ["*"] * len(shape))
    tests.append(condition.get("ndim", len(shape)) == len(wanted) == len(shape))
    sizes = [(size, actual) for size, actual in zip(wanted, shape, strict=False) if size != "*"]
    tests.append(all(actual in (size, None) for size, actual in sizes))
    if "broadcast" in condition:
        pairs = zip(reversed(shape), reversed(Output.parse(root["type"]).shape), strict=False)
        tests.append(any(size == 1 != whole for size, whole in pairs) == condition["broadcast"])
    if "value" in condition:
        tests.append(_value(part) == condition["value"])
    return Answer.NO if not all(tests) else Answer.MAYBE if any(actual is None for _, actual in sizes) else Answer.YES


def _value(part: Expression) -> float | None:
    """A constant, also one that is spread over axes."""
    if part["op"] in ("dimshuffle", "alloc") and part.get("inputs"):
        return _value(part["inputs"][0])
    try:
        return float(str(part["value"]).replace("True", "1").replace("False", "0"))
    except (KeyError, ValueError):
        return None
