"""What the tracer needs to know of IPython."""

import sys
from typing import Any


def shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


class _Cells:
    count = 0


def current_cell() -> int:
    """A number that rises with each cell; constant outside IPython."""
    return _Cells.count


def next_cell(info: object) -> None:
    _Cells.count += 1
