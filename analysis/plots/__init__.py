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
        """Plots the time of the `top` slowest nodes in each step.

        `time="self"` leaves out the nodes that a node calls. With `depth`, deeper nodes count toward their ancestor.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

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
        """Plots a column of `run.values()` in each step, for the first output of the `top` nodes where it is largest.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_values(statistic="max", phase="forward")
        """
        from analysis.plots import lines

        return lines.plot_values(self._source, ax, statistic, top, depth, by, filters)

    def plot_flame(
        self, ax: "Axes | None" = None, *, step: int | None = None, rank: int = 0, depth: int | None = None
    ) -> "Axes":
        """Plots where one step's time went, each node under its caller. The default is a step of median length.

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
        """Plots a column of `run.values()`, or `self_ns` or `total_ns`, by node and step, for one phase, with alarms.

        With `relative`, each node is divided by its median, which shows change where the nodes' sizes differ.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_heatmap(phase="backward", relative=True)
        """
        from analysis.plots import heatmap

        return heatmap.plot_heatmap(self._source, ax, statistic, relative, top, depth, filters)

    def plot_gradient_flow(
        self, ax: "Axes | None" = None, *, depth: int | None = None, **filters: Unpack[Filters]
    ) -> "Axes":
        """Plots the size of each layer's gradient, from input to output, in up to five steps across the run.

        For each layer, it takes the parameter with the largest gradient. With `depth`, deeper layers are merged.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_gradient_flow(depth=2)
        """
        from analysis.plots import flow

        return flow.plot_gradient_flow(self._source, ax, depth, filters)

    def plot_histogram(
        self, node: str, step: int, phase: str = "forward", output: int = 0, rank: int = 0, *, ax: "Axes | None" = None
    ) -> "Axes":
        """Plots a histogram of one tensor's elements. Needs trace level 1000000.

        Example:

            run.plot_histogram("Net.head", step=2)
        """
        from analysis.plots import tensor

        return tensor.plot_histogram(self._source, ax, node, step, phase, output, rank)

    def plot_image(
        self, node: str, step: int, phase: str = "forward", output: int = 0, rank: int = 0, *, ax: "Axes | None" = None
    ) -> "Axes":
        """Plots one tensor as a picture. With more than two axes, its matrices lie side by side. Needs level 1000000.

        Example:

            run.plot_image("Net.head.weight", step=2)
        """
        from analysis.plots import tensor

        return tensor.plot_image(self._source, ax, node, step, phase, output, rank)

    def plot_loss(self, ax: "Axes | None" = None, *, by: By = "step", **filters: Unpack[Filters]) -> "Axes":
        """Plots the loss of each step or of each whole update, with the alarms. A GAN gets a line for each model.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_loss(by="update")
        """
        from analysis.plots import scalars

        return scalars.plot_loss(self._source, ax, by, filters)

    def plot_scalars(
        self, names: str | Iterable[str], ax: "Axes | None" = None, *, by: By = "step", **filters: Unpack[Filters]
    ) -> "Axes":
        """Plots the scalars with these names or globs. Several values in one step, or in one update, are averaged.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_scalars("grad_norm*")
        """
        from analysis.plots import scalars

        return scalars.plot_scalars(self._source, names, ax, by, filters)

    def plot_updates(
        self, ax: "Axes | None" = None, *, top: int = 8, by: By = "update", **filters: Unpack[Filters]
    ) -> "Axes":
        """Plots each update's size relative to its parameter, for the `top` parameters farthest from the median.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_updates(nodes="*.weight")
        """
        from analysis.plots import scalars

        return scalars.plot_updates(self._source, ax, top, by, filters)

    def plot_exponents(self, ax: "Axes | None" = None, *, dtype: Any = "float16", **filters: Unpack[Filters]) -> "Axes":
        """Plots the exponents of the chosen nodes' values over the steps, against `dtype`'s range. Needs histograms.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_exponents(nodes="Net.head", phase="backward", dtype="float8_e5m2")
        """
        from analysis.plots import exponents

        return exponents.plot_exponents(self._source, ax, dtype, filters)

    def plot_system(self, ax: "Axes | None" = None, **filters: Unpack[Filters]) -> "Axes":
        """Plots memory over time, with the CPU in a strip under it.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_system(rank=0)
        """
        from analysis.plots import ranks

        return ranks.plot_system(self._source, ax, filters)

    def plot_ranks(self, ax: "Axes | None" = None, **filters: Unpack[Filters]) -> "Axes":
        """Plots each rank's mean training step, split into waiting for data, forward, backward and the rest.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.plot_ranks(steps=range(10, 100))
        """
        from analysis.plots import ranks

        return ranks.plot_ranks(self._source, ax, filters)
