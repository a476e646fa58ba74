"""Compares full tensors element by element. Only those are put together whose bytes differ."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from analysis import progress
from analysis.comparison.pairing import Pairing
from analysis.comparison.result import Divergence, divergence_at
from analysis.errors import NotFound
from analysis.source import Source, dataset
from analysis.tensors import read_tensor

_KEY = ["step", "rank", "node", "phase", "output"]


def first_difference(pairing: Pairing, steps: pd.DataFrame, rtol: float, atol: float) -> Iterator[Divergence]:
    if steps.empty or not (pairing.a.files("tensors") and pairing.b.files("tensors")):
        return
    left, right = _digests(pairing.a, steps.step), _digests(pairing.b, steps.step_b)
    right = right.rename(columns={name: f"{name}_b" for name in ("step", "rank", "position", "digest")})
    both = steps[steps.columns.drop("first")].merge(left).merge(right)
    both = both[both.digest != both.digest_b].sort_values(["step", "rank", "position", "output"])
    for row in progress.each(both.to_dict("records"), "comparing tensors"):
        try:
            a, b = read(pairing.a, row, ""), read(pairing.b, row, "_b")
        except NotFound:  # a chunk is still on its way, or was dropped: the statistics must do
            continue
        difference, evidence = distance(a, b, atol)
        if difference > rtol:
            yield divergence_at(row, row["phase"], row["node"], row["output"], row["position"], difference, evidence)
            return


def _digests(source: Source, steps: "pd.Series[int]") -> pd.DataFrame:
    where = (pc.field("step") >= steps.min()) & (pc.field("step") <= steps.max())
    positions: dict[tuple[Any, ...], int] = {}
    digests: dict[tuple[Any, ...], Any] = {}
    files = dataset([file.path for file in source.files("tensors")], "tensors").get_fragments(where)
    for file in progress.each(files, "reading tensors"):
        with pq.ParquetFile(file.path) as parquet:
            for group in file.subset(where).row_groups:
                for chunk in parquet.read_row_group(group.id).filter(where).to_pylist():
                    key = tuple(chunk[name] for name in _KEY)
                    positions.setdefault(key, chunk["position"])
                    digests.setdefault(key, hashlib.sha256(str(chunk["shape"]).encode())).update(chunk["data"])
    rows = [(*key, positions[key], digest.hexdigest()) for key, digest in digests.items()]
    return pd.DataFrame(rows, columns=[*_KEY, "position", "digest"])


def read(source: Source, row: dict[Any, Any], side: str) -> NDArray[Any]:
    """A's tensor, with the `side` "", or B's, with "_b"; in double precision, and without a GradScaler's scale."""
    node, output = row.get(f"node{side}", row["node"]), row.get(f"output{side}", row["output"])
    array = read_tensor(source, node, row[f"step{side}"], row["phase"], output, row[f"rank{side}"])
    array = array.astype(complex if np.iscomplexobj(array) else float)
    scale = row[f"loss_scale{side}"]
    return array / scale if row["phase"] == "backward" and pd.notna(scale) else array


def distance(a: NDArray[Any], b: NDArray[Any], atol: float) -> tuple[float, str]:
    """The largest gap, as a share of the largest element."""
    if a.shape != b.shape:
        return np.inf, f"Its shape is {list(a.shape)} in A, and {list(b.shape)} in B."
    is_equal = (a == b) | (np.isnan(a) & np.isnan(b))
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(is_equal, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))
    if gaps.max(initial=0) <= atol:
        return 0, ""
    index = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    peak = max(abs(array[np.isfinite(array)]).max(initial=0) for array in (a, b))
    return float(gaps[index] / (peak or 1)), (
        f"{np.count_nonzero(gaps):,} of {a.size:,} elements differ, most at {list(index)}: "
        f"{a[index]:.7g} in A and {b[index]:.7g} in B."
    )
