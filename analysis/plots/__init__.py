"""A run's `plot_*` methods. Each takes and returns an `Axes`, and loads matplotlib only when it is called."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Unpack

from analysis.selection import Filters
from analysis.source import Source

if TYPE_CHECKING:
    from matplotlib.axes import Axes

By = Literal["step", "update"]
"""What the x axis counts."""


class Plots:
    _source: Source

    def plot_timing(
        self,
        ax: "Axes | None" = None,
        *,
        time: Literal["self", "total"] = "self",
        top: int = 8,
        depth: int | None = None,
        by: By = "step",
        **filters: Unpack[Filters],
    ) -> "Axes":
        """The time of the `top` slowest nodes in each step. A node at `depth` stands for all that it calls.

        Example:

            run.plot_timing(top=5).figure.savefig("timing.png")
        """
        from analysis.plots import lines

        return lines.plot_timing(self._source, ax, time, top, depth, by, filters)

    def plot_values(
        self,
        ax: "Axes | None" = None,
        *,
        statistic: str = "abs_sum",
        top: int = 8,
        depth: int | None = None,
        by: By = "step",
        **filters: Unpack[Filters],
    ) -> "Axes":
        """A column of `values` in each step, for the first output of the `top` nodes where it is largest.

        Example:

            run.plot_values(statistic="max", phase="forward")
        """
        from analysis.plots import lines

        return lines.plot_values(self._source, ax, statistic, top, depth, by, filters)

    def plot_flame(
        self, ax: "Axes | None" = None, *, step: int | None = None, rank: int = 0, depth: int | None = None
    ) -> "Axes":
        """Where one step's time went, each node under its caller. The default is a step of median length.

        Example:

            run.plot_flame(step=2)
        """
        from analysis.plots import flame

        return flame.plot_flame(self._source, ax, step, rank, depth)

    def plot_heatmap(
        self,
        ax: "Axes | None" = None,
        *,
        statistic: str = "rms",
        relative: bool = False,
        top: int = 40,
        depth: int | None = None,
        **filters: Unpack[Filters],
    ) -> "Axes":
        """A column of `values`, or `self_ns` or `total_ns`, by node and step, with the alarms. One phase at a time.

        With `relative`, each node is divided by its median, which shows change where the nodes' sizes differ.

        Example:

            run.plot_heatmap(phase="backward", relative=True)
        """
        from analysis.plots import heatmap

        return heatmap.plot_heatmap(self._source, ax, statistic, relative, top, depth, filters)

    def plot_gradient_flow(
        self, ax: "Axes | None" = None, *, depth: int | None = None, **filters: Unpack[Filters]
    ) -> "Axes":
        """The size of each layer's gradient, from input to output, in up to five steps across the run.

        A layer's is the largest among its parameters. A node at `depth` stands for all the layers inside it.

        Example:

            run.plot_gradient_flow(depth=2)
        """
        from analysis.plots import flow

        return flow.plot_gradient_flow(self._source, ax, depth, filters)

    def plot_histogram(
        self, node: str, step: int, phase: str = "forward", output: int = 0, rank: int = 0, *, ax: "Axes | None" = None
    ) -> "Axes":
        """The elements of a tensor from level 1000000.

        Example:

            run.plot_histogram("Net.head", step=2)
        """
        from analysis.plots import tensor

        return tensor.plot_histogram(self._source, ax, node, step, phase, output, rank)

    def plot_image(
        self, node: str, step: int, phase: str = "forward", output: int = 0, rank: int = 0, *, ax: "Axes | None" = None
    ) -> "Axes":
        """A tensor from level 1000000 as a picture. With more than two axes, its matrices lie side by side.

        Example:

            run.plot_image("Net.head.weight", step=2)
        """
        from analysis.plots import tensor

        return tensor.plot_image(self._source, ax, node, step, phase, output, rank)

    def plot_loss(self, ax: "Axes | None" = None, *, by: By = "step", **filters: Unpack[Filters]) -> "Axes":
        """The loss of each step or of each whole update, with the alarms. A GAN gets a line for each model. Example:

        run.plot_loss(by="update")
        """
        from analysis.plots import scalars

        return scalars.plot_loss(self._source, ax, by, filters)

    def plot_scalars(
        self, names: str | Iterable[str], ax: "Axes | None" = None, *, by: By = "step", **filters: Unpack[Filters]
    ) -> "Axes":
        """The scalars with these names or globs. Several values in one step, or in one update, are averaged. Example:

        run.plot_scalars("grad_norm*")
        """
        from analysis.plots import scalars

        return scalars.plot_scalars(self._source, names, ax, by, filters)

    def plot_updates(
        self, ax: "Axes | None" = None, *, top: int = 8, by: By = "update", **filters: Unpack[Filters]
    ) -> "Axes":
        """The size of each update as a share of its parameter, for the `top` that are farthest from the rest. Example:

        run.plot_updates(nodes="*.weight")
        """
        from analysis.plots import scalars

        return scalars.plot_updates(self._source, ax, top, by, filters)

    def plot_exponents(self, ax: "Axes | None" = None, *, dtype: Any = "float16", **filters: Unpack[Filters]) -> "Axes":
        """The histograms of exponents over the steps, added up over the chosen nodes, against `dtype`'s range. Example:

        run.plot_exponents(nodes="Net.head", phase="backward", dtype="float8_e5m2")
        """
        from analysis.plots import exponents

        return exponents.plot_exponents(self._source, ax, dtype, filters)

    def plot_system(self, ax: "Axes | None" = None, **filters: Unpack[Filters]) -> "Axes":
        """Memory over time, with the CPU in a strip under it.

        Example:

            run.plot_system(rank=0)
        """
        from analysis.plots import ranks

        return ranks.plot_system(self._source, ax, filters)

    def plot_ranks(self, ax: "Axes | None" = None, **filters: Unpack[Filters]) -> "Axes":
        """Each rank's mean training step, split into waiting for data, forward, backward and the rest.

        Example:

            run.plot_ranks(steps=range(10, 100))
        """
        from analysis.plots import ranks

        return ranks.plot_ranks(self._source, ax, filters)
