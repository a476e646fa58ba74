"""Gives each series a key that the tracker accepts, and that no other series has."""

import itertools
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class KeyRules:
    refused: str
    """A regular expression for what a key cannot have. Each match becomes an underscore."""
    reserved: tuple[str, ...] = ()
    ignores_case: bool = False
    is_path: bool = False
    """True if a key names a file, so that `val` and `val/loss` cannot both exist."""
    max_bytes: int = 1000


class Keys:
    def __init__(self, rules: KeyRules, given: dict[str, str]) -> None:
        """`given` has the key of each series so far, by its origin and name. New keys are added to it."""
        self._rules = rules
        self._given = given
        self._taken: set[str] = set()
        self._folders: set[str] = set()
        for key in (*rules.reserved, *given.values()):
            self._take(key)

    def of(self, origin: str, name: str) -> str:
        """`origin` tells apart series of one name, such as our `loss` and one that the program logs."""
        series = f"{origin}:{name}"
        if series not in self._given:
            self._given[series] = self._free_key(self.clean(name))
            self._take(self._given[series])
        return self._given[series]

    def clean(self, name: str) -> str:
        key = re.sub(self._rules.refused, "_", name)
        if self._rules.is_path:
            key = "/".join(
                part if part.strip(".") and not part.startswith("..") else f"_{part}" for part in key.split("/")
            )
        spelled, half = key.encode(errors="replace"), self._rules.max_bytes // 2 - 2
        if len(spelled) > self._rules.max_bytes:  # the end says what is measured, so the middle goes
            key = (spelled[:half] + b"..." + spelled[-half:]).decode(errors="ignore")
        return key

    def _free_key(self, key: str) -> str:
        if self._rules.is_path:
            for slash in re.finditer("/", key):
                if self._fold(key[: slash.start()]) in self._taken:
                    key = f"{key[: slash.start()]}.{key[slash.end() :]}"
        candidates = itertools.chain([key], (f"{key}_{number}" for number in itertools.count(2)))
        return next(
            own for own in candidates if not (self._fold(own) in self._taken or self._fold(own) in self._folders)
        )

    def _take(self, key: str) -> None:
        self._taken.add(self._fold(key))
        if self._rules.is_path:
            self._folders.update(self._fold(key[: slash.start()]) for slash in re.finditer("/", key))

    def _fold(self, key: str) -> str:
        return key.casefold() if self._rules.ignores_case else key
