"""Reads runs into pandas, and plots them.

Example:

    run = analysis.open_run("traces")
    run.plot_timing()
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from analysis.catalog import list_runs, open_run
    from analysis.comparison import diff
    from analysis.errors import NotFound
    from analysis.graph_sources import load_graph
    from analysis.run import Run

__all__ = ["NotFound", "Run", "diff", "list_runs", "load_graph", "open_run"]
_MODULES = dict(
    NotFound="errors", Run="run", diff="comparison", list_runs="catalog", load_graph="graph_sources", open_run="catalog"
)


def __getattr__(name: str) -> Any:
    """Imports the public names when one is first used, so that `collector where` need not wait for pandas."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"analysis.{_MODULES[name]}"), name)
    if name.isidentifier() and importlib.util.find_spec(f"analysis.{name}"):
        return importlib.import_module(f"analysis.{name}")
    raise AttributeError(f"module 'analysis' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
