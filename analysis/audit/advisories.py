"""Reads advisories: TOML, which is data and never code."""

import fnmatch
import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from analysis.errors import near
from tracer.protocol.tables import RECORDED_PACKAGES

SHIPPED = Path(__file__).with_name("advisories.toml")
_MAX_BYTES = 4 << 20
_DTYPES = sorted({np.dtype(code).name for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"})
_DTYPES += [name for name in dir(ml_dtypes) if re.match(r"b?float\d", name)]
_TEXT, _SWITCH, _GLOBS = (str, "a string"), (bool, "true or false"), (str | list, "a glob or a list of globs")
_KEYS: dict[str, tuple[Any, str]] = dict.fromkeys(
    ["id", "package", "versions", "rewrite", "op", "summary", "link"], _TEXT
)
_KEYS |= dict(depends_on_values=_SWITCH, when=(list, "a list of tables"))
_CONDITION_KEYS: dict[str, tuple[Any, str]] = dict(at=_TEXT, op=_GLOBS, dtype=_GLOBS, broadcast=_SWITCH)
_CONDITION_KEYS |= dict(signature=_GLOBS)
_CONDITION_KEYS |= dict(ndim=(int, "a whole number"), shape=(list, "a list of sizes"), value=(int | float, "a number"))


@dataclass(frozen=True)
class Advisory:
    id: str
    package: str
    versions: SpecifierSet
    link: str
    rewrite: str | None = None
    op: str | None = None
    summary: str = ""
    depends_on_values: bool = False
    when: tuple[dict[str, Any], ...] = ()


def read_advisories(path: Path) -> list[Advisory]:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{path} is over {_MAX_BYTES >> 20} MiB, which is too much for advisories")
    try:
        text = data.decode(json.detect_encoding(data))
        document = tomllib.loads(text)
    except (UnicodeError, RecursionError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path}: {error}") from None
    tables = document.pop("advisory", None)
    if document or not isinstance(tables, list) or not tables:
        stray = f"{next(iter(document))!r} is outside any advisory. " if document else ""
        raise ValueError(f"{path}: {stray}Begin each advisory with the line [[advisory]].")
    lines = [text.count("\n", 0, m.start()) + 1 for m in re.finditer(r"^[ \t]*\[\[\s*advisory\s*\]\]", text, re.M)]
    found = []
    for number, table in enumerate(tables):
        try:
            found.append(_advisory(table, f"{path.stem}-{number + 1}"))
        except ValueError as error:
            line = f" (from line {lines[number]})" if len(lines) == len(tables) else ""
            raise ValueError(f"{path}, advisory {number + 1}{line}: {error}") from None
    return found


def _advisory(table: Any, default_id: str) -> Advisory:
    _check(table, _KEYS)
    if missing := [key for key in ("package", "versions", "link") if not table.get(key)]:
        raise ValueError(f"{missing[0]} is missing")
    if table["package"].lower() not in RECORDED_PACKAGES:
        raise ValueError(f"package must be one of {', '.join(RECORDED_PACKAGES)}, not {table['package']!r}")
    if ("rewrite" in table) == ("op" in table):
        raise ValueError("give either rewrite or op")
    try:
        versions = SpecifierSet(table["versions"], prereleases=True)
    except InvalidSpecifier:
        raise ValueError(f'versions must be such as ">=2.33, <3.3.1" or "==3.0.7", not {table["versions"]!r}') from None
    for number, condition in enumerate(when := table.get("when", [])):
        try:
            _check_condition(condition)
        except ValueError as error:
            raise ValueError(f"condition {number + 1}: {error}") from None
    given = dict(id=default_id) | table | dict(package=table["package"].lower(), versions=versions, when=tuple(when))
    return Advisory(**given)


def _check_condition(condition: Any) -> None:
    _check(condition, _CONDITION_KEYS)
    if not re.fullmatch(r"(([0-7]|\*)(\.([0-7]|\*)){0,2})?", condition.get("at", "")):
        raise ValueError(f'at must be up to three inputs (0 to 7, or *), such as "0.1", not {condition["at"]!r}')
    if not set(condition) - {"at"}:
        raise ValueError("it tests nothing")
    for key in ("op", "dtype", "signature"):
        if isinstance(globs := condition.get(key), list) and not (globs and all(isinstance(g, str) for g in globs)):
            raise ValueError(f"{key} must be a glob or a list of globs, not {globs!r}")
    dtypes = condition.get("dtype", [])
    for glob in [dtypes] if isinstance(dtypes, str) else dtypes:
        if not fnmatch.filter(_DTYPES, glob.lower()):
            raise ValueError(f"no dtype is like {glob!r}. {near(glob, _DTYPES)}")
    if not all(size == "*" or (type(size) is int and size >= 0) for size in condition.get("shape", ())):
        raise ValueError(f'shape must list sizes, or "*" for any, not {condition["shape"]!r}')


def _check(table: Any, keys: dict[str, tuple[Any, str]]) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"it must be a table, not {table!r}")
    for key, value in table.items():
        if key not in keys:
            raise ValueError(f"there is no key {key!r}. {near(key, keys)}")
        kind, words = keys[key]
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise ValueError(f"{key} must be {words}, not {value!r}")
