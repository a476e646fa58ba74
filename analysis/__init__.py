"""Reads runs into pandas, and plots them.

Example:

    run = analysis.open_run("traces")
    run.plot_timing()
"""

from analysis.catalog import list_runs, open_run
from analysis.comparison import diff
from analysis.errors import NotFound
from analysis.graph_sources import load_graph
from analysis.run import Run

__all__ = ["NotFound", "Run", "diff", "list_runs", "load_graph", "open_run"]
