"""A stored tensor as a histogram and as a picture."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from analysis.plots import canvas
from analysis.source import Source
from analysis.tensors import read_tensor

_BINS = 80
_PIXELS = 400
_MAX_TILES = 64
_BAD_COLOR = "#18c964"


def plot_histogram(source: Source, ax: Axes | None, node: str, step: int, phase: str, output: int, rank: int) -> Axes:
    array, title = _read(source, node, step, phase, output, rank)
    finite = array[np.isfinite(array)].astype(float)
    ax = canvas.prepare(ax, title, f"value{_non_finite(array, 'not shown')}", "elements")
    if finite.size:
        margin = 0 if np.ptp(finite) > 1e-9 * abs(finite).max() else max(abs(finite).max() / 100, 0.5)
        counts, edges = np.histogram(finite, _BINS, (finite.min() - margin, finite.max() + margin))
        ax.stairs(counts, edges, fill=True)
        if counts.max() > 200:  # or single outliers would be too low to see
            ax.set(yscale="log", ylim=(0.5, None))
    ax.grid(axis="y", alpha=0.25)
    return ax


def plot_image(source: Source, ax: Axes | None, node: str, step: int, phase: str, output: int, rank: int) -> Axes:
    array, title = _read(source, node, step, phase, output, rank)
    squeezed = np.atleast_2d(array.squeeze())
    matrices = squeezed.reshape(-1, *squeezed.shape[-2:])
    if len(matrices) == 1:
        x, y, (height, width), picture = "column", "row", squeezed.shape, _pooled(squeezed, _PIXELS)
    else:
        # Those with a NaN or an Inf are sure of a place.
        shown = np.sort(np.argsort(np.isfinite(matrices).all(axis=(1, 2)), kind="stable")[:_MAX_TILES])
        picture = _tiled(matrices[shown], squeezed.shape[-3] if squeezed.ndim > 3 else None)
        count = f"{len(shown)} of {len(matrices):,}" if len(shown) < len(matrices) else len(shown)
        x, y, (height, width) = f"{count} matrices of {matrices.shape[1]} by {matrices.shape[2]}", "", picture.shape
    finite = array[np.isfinite(array)]
    is_signed = finite.min(initial=0) < 0
    is_square = 1 <= width / height <= 6  # the pixels
    inches = min(0.9 + 8.8 * height / width, 5) if is_square else 5
    ax = canvas.prepare(ax, title, x + _non_finite(array, "in green"), y, height=inches)
    peak = float(abs(finite).max(initial=0)) or 1
    norm = CenteredNorm(halfrange=peak) if is_signed else Normalize(0, peak)
    colors = matplotlib.colormaps["RdBu_r" if is_signed else "magma"].with_extremes(
        bad="0.75" if is_signed else "white"
    )
    pixels = colors(norm(picture))
    pixels[~np.isfinite(np.ma.filled(picture, 0))] = matplotlib.colors.to_rgba(_BAD_COLOR)
    aspect: Any = "equal" if is_square else "auto"
    ax.imshow(pixels, aspect=aspect, interpolation="nearest", extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    ax.figure.colorbar(matplotlib.cm.ScalarMappable(norm, colors), ax=ax, pad=0.02, aspect=30)
    ax.spines[:].set_visible(False)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        if len(matrices) > 1:
            axis.set_ticks([])
    return ax


def _read(source: Source, node: str, step: int, phase: str, output: int, rank: int) -> tuple[NDArray[Any], str]:
    array = read_tensor(source, node, step, phase, output, rank)
    if not array.size:
        raise ValueError(f"this tensor of {node} has no elements to plot: its shape is {list(array.shape)}")
    name = "gradient of " * (phase == "backward") + canvas.shortened(node) + f", output {output}" * (output > 0)
    title = f"{name}, step {step:,}{f', rank {rank}' * (rank > 0)}: {array.dtype.name}{list(array.shape)}"
    if np.iscomplexobj(array):
        array, title = abs(array), f"{title}, magnitude"
    array = array.astype(np.float64 if array.itemsize > 4 else np.float32, copy=False)
    if (peak := abs(array[np.isfinite(array)]).max(initial=0)) > 1e30:  # the width of its range could overflow
        unit = 10.0 ** int(math.log10(peak))
        return array / unit, f"{title}, in units of {unit:.0e}"
    return array, title


def _non_finite(array: NDArray[Any], remark: str) -> str:
    counts = {"NaN": np.isnan(array).sum(), "Inf": np.isinf(array).sum()}
    listed = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return f" ({listed} {remark})" if listed else ""


def _pooled(matrix: NDArray[Any], pixels: int) -> NDArray[Any]:
    """Each pixel is the most extreme element that it stands for, so that a single outlier or NaN stays."""
    for axis, length in enumerate(matrix.shape):
        starts = np.arange(0, length, math.ceil(length / pixels))
        high, low = np.maximum.reduceat(matrix, starts, axis), np.minimum.reduceat(matrix, starts, axis)
        matrix = np.where(-low > high, low, high)
    return matrix


def _tiled(matrices: NDArray[Any], channels: int | None) -> Any:
    """A row for each example if its channels fit, or else a picture about twice as wide as high. Gaps are masked."""
    count, height, width = matrices.shape
    columns = min(max(round(math.sqrt(2 * count * height / width)), 1), count)
    columns = channels if channels and 4 <= channels <= 16 else columns
    rows = math.ceil(count / columns)
    tiles = [_pooled(matrix, max(_PIXELS // max(rows, columns // 2), 1)) for matrix in matrices]
    height, width = (length + 1 for length in tiles[0].shape)
    picture = np.ma.masked_array(np.zeros((rows * height, columns * width)), True)
    for index, tile in enumerate(tiles):
        top, left = index // columns * height, index % columns * width
        picture[top : top + height - 1, left : left + width - 1] = tile
    return picture[:-1, :-1]
