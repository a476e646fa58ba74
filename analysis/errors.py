"""What analysis says when something is not there, or cannot be read."""

import difflib
from collections.abc import Iterable


class NotFound(LookupError, ValueError):
    """There is no such store, run, node or row. The message says what there is.

    Example:

        try:
            run.tensor("Net.haed", step=0)
        except analysis.NotFound as error:
            print(error)  # ... Did you mean 'Net.head'?
    """


class DamagedFile(OSError, ValueError):
    """A file of a run cannot be read as Parquet. The message names it."""


def near(wanted: str, names: Iterable[str]) -> str:
    """A sentence that suggests up to five of `names`."""
    names = list(dict.fromkeys(names))
    word = wanted.strip("*").lower()
    containing = sorted((name for name in names if word in name.lower()), key=len)
    if close := list(dict.fromkeys(containing[:3] + difflib.get_close_matches(wanted[:200], names, 5)))[:5]:
        return f"Did you mean {', '.join(map(repr, close))}?"
    return (
        f"There are {', '.join(map(repr, names[:5]))}{', ...' if len(names) > 5 else '.'}"
        if names
        else "There are none."
    )
