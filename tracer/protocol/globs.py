"""How a pattern picks nodes, the same in the tracer and in analysis."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    # Equality too, so that a name with brackets in it selects itself.
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
