"""Whether an expression meets an advisory's conditions. A record has only static types, so it may not tell."""

import enum
import fnmatch
from collections.abc import Iterable
from typing import Any

from analysis.graph import parse_output

Expression = dict[str, Any]
"""`op` and `type`, and perhaps `signature`, `value` and `inputs`."""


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
    dtype, shape = parse_output(part["type"])
    texts = dict(op=part["op"], dtype=dtype, signature=part.get("signature") or _leaf_signature(part))
    tests = [_is_like(text, condition[key]) for key, text in texts.items() if text and key in condition]
    is_untold = any(key in condition and not text for key, text in texts.items())
    if "value" in condition:
        tests.append(_value(part) == condition["value"])
    if not dtype:  # a pass need not give its nodes a type
        is_untold |= not condition.keys().isdisjoint(("ndim", "shape", "broadcast"))
        return Answer.NO if not all(tests) else Answer.MAYBE if is_untold else Answer.YES
    wanted = condition.get("shape", ["*"] * len(shape))
    tests.append(condition.get("ndim", len(shape)) == len(wanted) == len(shape))
    sizes = [(size, actual) for size, actual in zip(wanted, shape, strict=False) if size != "*"]
    tests.append(all(actual in (size, None) for size, actual in sizes))
    if "broadcast" in condition:
        pairs = zip(reversed(shape), reversed(parse_output(root["type"]).shape), strict=False)
        tests.append(any(size == 1 != whole for size, whole in pairs) == condition["broadcast"])
    is_untold |= any(actual is None for _, actual in sizes)
    return Answer.NO if not all(tests) else Answer.MAYBE if is_untold else Answer.YES


def _leaf_signature(part: Expression) -> str | None:
    return part["op"] if part["op"] in ("input", "shared", "constant") else None


def _is_like(text: str, globs: str | list[str]) -> bool:
    return any(
        fnmatch.fnmatchcase(text.lower(), glob.lower()) for glob in ([globs] if isinstance(globs, str) else globs)
    )


def _value(part: Expression) -> float | None:
    """A constant, also one that is spread over axes."""
    if part["op"] in ("dimshuffle", "alloc", "expand") and part.get("inputs"):
        return _value(part["inputs"][0])
    try:
        return float(str(part["value"]).replace("True", "1").replace("False", "0"))
    except (KeyError, ValueError):
        return None
