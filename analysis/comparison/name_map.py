"""A name map says which node of B stands for which of A. This reads it, applies its globs, and writes it."""

import itertools
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

from analysis.errors import NotFound, near

NameMap = Mapping[str, str | None]
_Found = dict[tuple[str, ...], str]
_EXAMPLE = '"Net.blocks.*.fc" = "Port.layers.*.up"'
_HEADER = '# A name map for collector diff --map: "node in A" = "node in B". An empty name means no partner.\n'


def load(given: NameMap | str | os.PathLike[str]) -> NameMap:
    if not isinstance(given, Mapping | str | os.PathLike):
        raise TypeError(f"name_map must be a dict or the path of a file, not {given!r:.100}")
    entries = given if isinstance(given, Mapping) else _read(Path(given))
    for name, partner in entries.items():
        if not (isinstance(name, str) and isinstance(partner, str | None)):
            raise TypeError(f"a name map takes names to names, not {name!r:.100} to {partner!r:.100}")
    return entries


def _read(path: Path) -> NameMap:
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"the name map {path} is not UTF-8 text: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"cannot read the name map {path}: {error}. Give each name once, as in {_EXAMPLE}") from None
    if not entries:
        raise ValueError(f"the name map {path} has no entry, such as {_EXAMPLE}")
    for name, partner in entries.items():
        if not isinstance(partner, str):
            raise ValueError(f"in the name map {path}, put both names of {name!r} in quotes, as in {_EXAMPLE}")
    return entries


def save(path: str | os.PathLike[str], partners: NameMap) -> None:
    lines = [f"{_quoted(name)} = {_quoted(partner or '')}\n" for name, partner in partners.items()]
    Path(path).write_text(_HEADER + "".join(lines), encoding="utf-8")


def _quoted(name: str) -> str:
    escaped = json.dumps(name, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in escaped)


def resolve(entries: NameMap, names: Sequence[str], names_b: Sequence[str]) -> dict[str, str | None]:
    """The partner, or None, of each node of A that the map covers. Whole names win over globs, and then the first."""
    known, known_b = dict.fromkeys(names), dict.fromkeys(names_b)
    partners: dict[str, str | None] = {}
    taken: dict[str, str] = {}
    for pattern, pattern_b in sorted(entries.items(), key=lambda entry: entry[0] not in known):
        if pattern in known_b and pattern not in known:
            raise NotFound(f"the name map's {pattern!r} is a node of B. Write A's name first, and then B's.")
        found = _find(pattern, known, "A")
        if not pattern_b:
            partners = dict.fromkeys(found.values()) | partners
            continue
        found_b = _find(pattern_b, known_b, "B")
        if pattern_b in known_b and len(found) == 1:
            pairs = [(name, pattern_b) for name in found.values()]
        else:
            pairs = _join(found, found_b) or _join(_varying(found), _varying(found_b))
        if not pairs:
            raise NotFound(
                f"the name map's {pattern!r} and {pattern_b!r} pair no nodes, since each * must stand for the same "
                f"text on both sides. They match {next(iter(found.values()))!r} and {next(iter(found_b.values()))!r}."
            )
        for name, partner in pairs:
            if partner in taken and pattern in known:
                raise ValueError(f"the name map gives {partner!r} to both {taken[partner]!r} and {name!r}")
            if name not in partners and partner not in taken:
                partners[name], taken[partner] = partner, name
    return partners


def _join(found: _Found, found_b: _Found) -> list[tuple[str, str]]:
    return [(name, found_b[parts]) for parts, name in found.items() if parts in found_b]


def _varying(found: _Found) -> _Found:
    """Without each * that always stands for one text, such as the model's name in "*.h.*.attn"."""
    varies = [len(set(texts)) > 1 for texts in zip(*found, strict=True)]
    return {tuple(itertools.compress(parts, varies)): name for parts, name in found.items()}


def _find(pattern: str, names: Mapping[str, None], side: str) -> _Found:
    """The names that match, by the text that each * stands for."""
    if pattern in names:
        return {(): pattern}
    expression = re.compile("(.*?)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    if found := {match.groups(): name for name in names if (match := expression.fullmatch(name))}:
        return found
    raise NotFound(f"the name map's {pattern!r} matches no node of {side}. {near(pattern, names)}")
