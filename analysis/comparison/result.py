"""What a comparison found, as data and as text."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from analysis.comparison import name_map, table
from analysis.units import duration
from tracer.protocol.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LISTED = 10


@dataclass(frozen=True)
class Divergence:
    step: int
    """A's step. `step_b` is B's, and both have this `train_step`."""
    phase: str
    node: str | None
    """None if only the loss differs."""
    output: int
    position: int
    rank: int
    step_b: int
    train_step: int | None
    difference: float
    """Relative to the tensor's size; infinite if shapes or the counts of NaN and Inf differ."""
    evidence: str
    node_b: str | None = None
    """The name in B of the node that has the name `node` in A."""
    tolerance: float = 0.0
    """What the difference was held against."""
    cause: str | None = None
    """A likely cause, if the evidence shows one."""


def divergence_at(
    pair: Any, phase: str, node: str | None, output: int, position: int, difference: float, evidence: str
) -> Divergence:
    train_step = None if pd.isna(pair["train_step"]) else int(pair["train_step"])
    place = pair["step"], phase, node, output, position, pair["rank"], pair["step_b"], train_step
    difference = math.inf if math.isnan(difference) else difference
    return Divergence(*place, difference, evidence, pair.get("node_b", node), float(pair["tolerance"]))


@dataclass(frozen=True, repr=False, eq=False)
class Diff:
    labels: tuple[str, str]
    rtol: float | Literal["auto"]
    first: Divergence | None
    growth: pd.DataFrame
    """For each pair of steps: the tensors `compared`, those `differing`, the `largest` difference, and both losses.

    `parameters` and `parameters_differing` count the parameters' values among those tensors.
    """
    only_a: list[str]
    only_b: list[str]
    shared: int
    """How many nodes both runs have."""
    changed: pd.DataFrame
    """Nodes whose op, shape or dtype differs."""
    slower: pd.DataFrame
    setup: pd.DataFrame
    """Differences in the command line, versions, commit, host, state and length."""
    match: str
    """How the nodes were paired: by "names", by "values", or by a "map" first."""
    pairs: pd.DataFrame
    """For each pair of nodes: the difference in both passes, the share of it that is new there, and the tolerance."""

    @property
    def differs(self) -> bool:
        """Whether the values or the graphs do. Times and set-up do not count, nor do a port's nodes with no partner."""
        if self.match != "names":
            return bool(self.first or (self.only_a and self.only_b and not self.shared))
        return bool(self.first or self.only_a or self.only_b or len(self.changed))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plots how the difference between the two runs grows over the steps.

        Example:

            analysis.diff(a, b).plot().figure.savefig("difference.png")
        """
        from analysis.plots import lines

        return lines.plot_difference(self, ax)

    def plot_depth(self, ax: "Axes | None" = None) -> "Axes":
        """Plots the difference of each pair of nodes, from the first layer to the last, with the tolerance.

        Example:

            analysis.diff(a, b, "auto", match="values").plot_depth().figure.savefig("depth.png")
        """
        from analysis.plots import depth

        return depth.plot_depth(self, ax)

    def save_map(self, path: str | os.PathLike[str]) -> None:
        """Writes the pairs as a name map, which you can edit and give to another diff.

        Example:

            analysis.diff(a, b, match="values").save_map("names.toml")
            analysis.diff(a, b, name_map="names.toml")
        """
        name_map.save(path, dict(zip(self.pairs.node, self.pairs.node_b, strict=True)) | dict.fromkeys(self.only_a))

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        yield from (f"A  {self.labels[0]}", f"B  {self.labels[1]}", "")
        yield from self._parting(self.first) if self.first else [self._agreement()]
        if self.match != "names" or self.rtol == "auto":
            yield from self._pairs()
        alone = "only" if self.match == "names" else "no partner,"
        sections = {
            f"{alone} in A": self.only_a,
            f"{alone} in B": self.only_b,
            "changed": [f"{node}: {what} {a} -> {b}" for node, what, a, b in self.changed.to_numpy()],
            "slower in B": [
                f"{node}, {phase}: {duration(a)} -> {duration(b)}" for node, phase, a, b, _ in self.slower.to_numpy()
            ],
            "set-up": [f"{what}: {a or 'none'} -> {b or 'none'}" for what, a, b in self.setup.to_numpy()],
        }
        for title, lines in sections.items():
            if lines:
                yield from ("", title, *(f"  {line}" for line in lines[:_LISTED]))
                yield from [f"  and {len(lines) - _LISTED:,} more"] * (len(lines) > _LISTED)

    def _pairs(self) -> Iterator[str]:
        if self.pairs.forward.notna().any():
            how = dict(names="names", values="values", map="the name map first")[self.match]
            shown = table.excerpt(self.pairs, self.first.node if self.first else None)
            yield from ("", f"{self.shared:,} pairs of nodes, by {how}", *table.lines(shown))
            yield from ["  `--table`, or `pairs` in Python, has all of them."] * (len(shown) < len(self.pairs))

    def _tolerance(self) -> str:
        if self.rtol != "auto":
            return f"rtol={self.rtol:g}"
        used = self.pairs.tolerance.dropna()
        if used.empty:
            return "rtol=auto"
        low, high = f"{used.min():.2g}", f"{used.max():.2g}"
        return f"rtol=auto ({low if low == high else f'{low} to {high}'} in the forward pass)"

    def _agreement(self) -> str:
        steps, tensors = self.growth.step.nunique(), self.growth.compared.sum()
        if tensors:
            with_tensors = self.growth.step[self.growth.compared > 0].nunique()
            rest = f"; the other {steps - with_tensors:,} have no tensors to compare" * (steps > with_tensors)
            return f"no difference above {self._tolerance()} in {tensors:,} tensors of {_steps(with_tensors)}{rest}"
        if self.growth.loss.notna().any() and self.growth.loss_b.notna().any():
            return f"the losses of {_steps(steps)} agree. {advice(self)}"
        return f"no values to compare. {advice(self)}"

    def _parting(self, first: Divergence) -> Iterator[str]:
        aliases = [f"B's step {first.step_b}"] * (first.step != first.step_b)
        aliases += [f"training step {first.train_step}"] * (first.train_step not in (None, first.step))
        place = f"step {first.step}" + f" ({', '.join(aliases)})" * bool(aliases)
        place += f", rank {first.rank}" * (self.growth["rank"].nunique() > 1)
        what = f"{first.phase}, {first.node}" if first.node else "the loss"
        yield f"first difference: {place}, {what}{f', output {first.output}' * (first.output > 0)}"
        if first.node_b != first.node:
            yield f"  In B it is {first.node_b}."
        limit = f"the tolerance of {first.tolerance:.2g}" if self.rtol == "auto" else self._tolerance()
        size = f"The relative difference is {first.difference:.2g}, above {limit}."
        yield f"  {first.evidence} {size}" if math.isfinite(first.difference) else f"  {first.evidence}"
        if first.cause:
            yield f"  Likely cause: {first.cause}"
        later = self.growth[(self.growth.step >= first.step) & (self.growth["rank"] == first.rank)]
        if (later := later[later.compared > 0]).empty:
            yield f"  {advice(self)}"
            return
        # Ranks differ in their batches by design; what matters there is whether they stay one model.
        if len(moved := self.growth.step[self.growth.parameters_differing > 0]):
            yield from [f"  The parameters first differ in step {moved.min()}."] * bool(moved.min() > first.step)
        elif self.match == "names" and (count := self.growth.step[self.growth.parameters > 0].nunique()):
            yield f"  The parameters' statistics agree in {'all ' * (count > 1)}{_steps(count)}."
        has_losses = bool(self.growth[["loss", "loss_b"]].notna().any(axis=None))  # runs of inference have none
        heading = f"  {'step':>8}  {'tensors that differ':>19}  {'largest':>8}"
        yield from ("", heading + f"  {'loss A':>10}  {'loss B':>10}" * has_losses)
        # Steps ever further apart, since a difference tends to grow by a factor in each.
        for row in later.iloc[sorted({round(len(later) ** (at / 6)) - 1 for at in range(7)})].to_dict("records"):
            losses = "".join(f"  {row[name]:>10.6g}" for name in ("loss", "loss_b") if has_losses)
            counts = f"{row['differing']:,} of {row['compared']:,}"
            yield f"  {row['step']:>8}  {counts:>19}  {row['largest']:>8.2g}{losses}"


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def advice(diff: Diff) -> str:
    """What to do if no tensors could be compared."""
    if diff.only_a and diff.only_b and not diff.shared:
        if diff.match == "values":
            return "No node has a partner: record both runs at level 1000, with the same weights and batch."
        return (
            "The runs have no node name in common: tracer.watch(model, name) gives both models one name, "
            'and --match values, or match="values" in Python, pairs the nodes of a port.'
        )
    return "Record both runs at level 1000 to compare their nodes."
