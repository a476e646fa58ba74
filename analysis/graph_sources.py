"""Reads a graph from a run or from a saved file."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import pyarrow.dataset as ds

from analysis.graph import Graph, Node, Output
from analysis.selection import check_rank
from analysis.source import Source
from tracer.protocol import graph_file

Rows = list[dict[str, Any]]


def load_graph(path: str | os.PathLike[str]) -> Graph:
    """Opens a file that `tracer.save_graph` wrote. It needs neither the framework nor the model's code.

    Example:

        graph = analysis.load_graph("net.graph")
        graph.parameters["Net.head.weight"]
    """
    nodes, shapes, tensors = graph_file.read(Path(path).expanduser())
    graph = _from_rows(str(path), nodes, shapes)
    graph.parameters, graph.buffers = tensors["parameter"], tensors["buffer"]
    return graph


def read_graph(source: Source, rank: int) -> Graph:
    check_rank(source, rank)
    order, ours = [("step", "ascending"), ("position", "ascending")], ds.field("rank") == rank
    nodes = source.read("nodes", ours).sort_by(order)
    shapes = source.read("shapes", ours).sort_by(order).to_pylist()
    # An op of a gradient's own graph has only backward rows.
    forward = {row["node"] for row in shapes if row["phase"] == "forward"}
    shapes = [row for row in shapes if row["phase"] == "forward" or row["node"] not in forward]
    return _from_rows(f"run {source.id}", nodes.to_pylist(), shapes)


def _from_rows(title: str, nodes: Rows, shapes: Rows) -> Graph:
    outputs: dict[str, dict[int, Output]] = defaultdict(dict)
    for row in shapes:
        shape = tuple(size if size >= 0 else None for size in row["shape"])
        if (earlier := outputs[row["node"]].get(row["output"])) and len(earlier.shape) == len(shape):
            shape = tuple(size if size == before else None for size, before in zip(shape, earlier.shape, strict=True))
        outputs[row["node"]][row["output"]] = Output(row["dtype"], shape)

    def node(row: dict[str, Any]) -> Node:
        facts = {name: row[name] for name in ("kind", "op", "position", "module", "parent", "file", "line")}
        forms = [output for _, output in sorted(outputs[row["node"]].items())]
        return Node(row["node"], inputs=row["inputs"] or [], outputs=forms, **facts)

    return Graph(title, map(node, nodes))
