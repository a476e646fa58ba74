"""The file of `save_graph`: a zip archive, not compressed, of one JSON document and the tensors' bytes."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.protocol import files
from tracer.protocol.dtypes import numpy_dtype

FORMAT, VERSION = "nodetrace graph", 1
_DOCUMENT = "graph.json"
_TEXT, _NUMBER = (str, type(None)), (int, type(None))
_FIELDS: dict[str, dict[str, Any]] = {
    "nodes": dict(node=str, kind=str, position=int, inputs=[str], line=_NUMBER)
    | dict.fromkeys(["parent", "module", "op", "file"], _TEXT),
    "shapes": dict(node=str, output=int, shape=[int], dtype=str),
    "tensors": dict(name=str, kind=str, shape=[int], dtype=str),
}

Rows = list[dict[str, Any]]
Tensors = dict[str, dict[str, NDArray[Any]]]
"""By kind, which is "parameter" or "buffer", and then by name."""


def write(path: Path, nodes: Rows, shapes: Rows, tensors: Tensors) -> None:
    """An earlier file stays until the new one is whole."""
    arrays = [(kind, name, array) for kind, named in tensors.items() for name, array in named.items()]
    listed = [dict(name=name, kind=kind, shape=array.shape, dtype=array.dtype.name) for kind, name, array in arrays]
    document: dict[str, Any] = dict(format=FORMAT, version=VERSION)
    for table, rows in dict(nodes=nodes, shapes=shapes, tensors=listed).items():
        document[table] = [{name: row.get(name) for name in _FIELDS[table]} for row in rows]
    with files.replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_DOCUMENT, json.dumps(document))
        for number, (_, _, array) in enumerate(arrays):
            archive.writestr(f"tensors/{number}", np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def read(path: Path) -> tuple[Rows, Rows, Tensors]:
    """Checks every field and checksum. Nothing is unpickled or evaluated."""
    with path.open("rb") as file:
        is_ours = _DOCUMENT.encode() in file.read(30 + len(_DOCUMENT))  # the first member's header
        problem = "is not a file of tracer.save_graph"
        try:
            with zipfile.ZipFile(file) as archive:
                document = json.loads(_member(archive, _DOCUMENT))
                is_ours = isinstance(document, dict) and document.get("format") == FORMAT
                if is_ours and document["version"] == VERSION:
                    return _rows(document, "nodes"), _rows(document, "shapes"), _tensors(archive, document)
                if is_ours:
                    problem = f"has format version {document['version']!r:.20}, and this nodetrace reads {VERSION}"
        except Exception as error:  # zipfile and json have many ways to refuse
            if is_ours:
                problem = f"is damaged: {f'{error} is missing' if isinstance(error, KeyError) else error!s:.200}"
    raise ValueError(f"{path} {problem}")


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if name not in archive.NameToInfo:
        raise KeyError(name)
    if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:  # so that no file takes more memory than its size
        raise ValueError(f"{name} is compressed")
    return archive.read(name)


def _rows(document: dict[str, Any], table: str) -> Rows:
    rows: Rows = list(document[table])
    for row in rows:
        for name, kind in _FIELDS[table].items():
            value = row[name]
            is_list = isinstance(kind, list) and isinstance(value, list) and all(isinstance(v, *kind) for v in value)
            if not (is_list or (not isinstance(kind, list) and isinstance(value, kind))):
                raise ValueError(f"a row of {table} has {value!r:.50} as its {name}")
    return rows


def _tensors(archive: zipfile.ZipFile, document: dict[str, Any]) -> Tensors:
    tensors: Tensors = dict(parameter={}, buffer={})
    for number, row in enumerate(_rows(document, "tensors")):
        data, dtype = _member(archive, f"tensors/{number}"), numpy_dtype(row["dtype"])
        if len(data) != math.prod(row["shape"]) * dtype.itemsize:
            raise ValueError(f"{row['name']} has {len(data):,} bytes, which do not fit its shape")
        tensors[row["kind"]][row["name"]] = np.frombuffer(bytearray(data), dtype).reshape(row["shape"])
    return tensors
