"""The difference between two runs at each pair of nodes, in the order in which the nodes ran."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from analysis.comparison.result import Diff, advice
from analysis.errors import NotFound
from analysis.plots import canvas


def plot_depth(diff: Diff, ax: Axes | None) -> Axes:
    node = diff.first.node if diff.first else None
    pairs = diff.pairs[diff.pairs.forward.notna() & ((diff.pairs.kind != "parameter") | (diff.pairs.node == node))]
    if pairs.empty:
        raise NotFound(f"no tensors were compared. {advice(diff)}")
    pairs = pairs.reset_index(drop=True)
    place = f"first at {canvas.shortened(node)}" if node else "no node differs"
    ax = canvas.prepare(ax, f"Difference by depth: {place}", "pair of nodes, in forward order", "relative difference")
    numbers = pairs[["forward", "backward", "tolerance"]]
    finite = numbers.where(np.isfinite(numbers))
    handles: list[Any] = []
    for phase, color in dict(forward="C0", backward="C1").items():
        if numbers[phase].notna().any():
            handles += ax.plot(finite[phase], color=color, marker="." if len(pairs) < 200 else None, lw=1, label=phase)
    handles += ax.plot(finite.tolerance, color="0.4", linestyle=":", drawstyle="steps-mid", label="forward tolerance")
    if len(unlike := pairs.index[np.isinf(numbers.to_numpy()).any(axis=1)]):
        style: dict[str, Any] = dict(color=canvas.ALARM, transform=ax.get_xaxis_transform(), label="shape, NaN or Inf")
        handles += ax.plot(unlike, np.full(len(unlike), 0.98), "x", **style)
    for depth in pairs.index[pairs.node == node]:
        handles.append(ax.axvline(depth, color=canvas.ALARM, lw=1, zorder=1, label="first difference"))
    # Linear near 0, so that the nodes that agree exactly have a place.
    positive = finite.to_numpy()[finite.to_numpy() > 0]
    linear = 10 ** np.floor(np.log10(positive.min(initial=1e-2)))
    ax.set_yscale("symlog", linthresh=linear)
    ax.set_ylim(-linear / 5, 3 * positive.max(initial=linear))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(axis="y", alpha=0.25)
    canvas.legend(ax, handles)
    return ax
