"""Which ranks, steps and nodes an export takes: those asked for, or else as many as a tracker can show."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.dataset as ds

from analysis.errors import NotFound
from analysis.info import RunInfo
from analysis.selection import check_rank, node_names, select
from analysis.source import Source
from tracer.protocol import globs

MAX_RANKS = 8
MAX_MODULES = 100
MAX_PARAMETERS = 50
MAX_NODE_STEPS = 2000
_STRIDES = (1, 3, 11, 31, 101, 307, 1009, 3001, 10007)
"""Primes, so that they do not keep time with `every`, with gradient accumulation, or with a GAN's turns."""


@dataclass(frozen=True)
class Request:
    steps: int | slice | None = None
    ranks: list[int] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        steps: object = self.steps
        if isinstance(steps, slice):
            steps = f"{steps.start or 0}:{'' if steps.stop is None else steps.stop}"
        flags = [] if steps is None else [f"--steps {steps}"]
        flags += [f"--rank {rank}" for rank in sorted(set(self.ranks))]
        return " ".join(flags + [f"--nodes {glob!r}" for glob in sorted(set(self.nodes))])

    def check(self, source: Source) -> None:
        """Raises NotFound for what the run does not have."""
        for rank in self.ranks:
            check_rank(source, rank)
        select(source, "values", dict(nodes=self.nodes or None))
        if self.steps is not None:
            chosen = select(source, "steps", dict(steps=self.steps)).for_arrow()
            if not len(source.read("steps", chosen, ["step"])):
                raise NotFound(f"run {source.id} has no step in {Request(self.steps)}")


@dataclass
class Defaults:
    """What was decided for the user. It holds when the export goes on, so that no series begins or ends halfway."""

    main_rank: int
    """Its series have no rank in their names."""
    stride: int = 1
    """Up to `thinned_until`, only each step that this divides has its nodes' series."""
    thinned_until: int = -1
    modules: dict[str, bool] = field(default_factory=dict)
    """Each node that is no parameter, and whether it is exported."""
    parameters: dict[str, bool] = field(default_factory=dict)


def decide(source: Source, info: RunInfo, request: Request, takes_every_step: bool) -> Defaults:
    defaults = Defaults(main_rank=min(request.ranks or info.ranks))
    if request.steps is None and not takes_every_step:
        query = "SELECT count(DISTINCT step), max(step) FROM (SELECT step FROM values UNION SELECT step FROM timings)"
        count, last = source.sql(query).iloc[0]
        if count > MAX_NODE_STEPS:
            defaults.stride = next((n for n in _STRIDES if count / n <= MAX_NODE_STEPS), _STRIDES[-1])
            defaults.thinned_until = int(last)
    return defaults


class Choice:
    """Makes the filters, for Arrow."""

    def __init__(self, source: Source, request: Request, defaults: Defaults) -> None:
        self._source = source
        self._request = request
        self._defaults = defaults
        self._steps = select(source, "steps", dict(steps=slice(0, None) if request.steps is None else request.steps))

    def of_alarms(self) -> Any:
        steps = self._steps.for_arrow()
        return steps & ds.field("rank").isin(self._request.ranks) if self._request.ranks else steps

    def of_scalars(self) -> Any:
        first = self._defaults.main_rank
        return self.of_alarms() & ds.field("rank").isin(self._request.ranks or range(first, first + MAX_RANKS))

    def of_nodes(self, names: Iterable[str]) -> Any:
        """`names` are the nodes of the rows at hand."""
        ranks = ds.field("rank").isin(self._request.ranks or [self._defaults.main_rank])
        chosen = self._chosen(list(names))
        return self._steps.for_arrow() & ranks & (ds.field("node").isin(chosen) if chosen else ds.scalar(False))

    def left_out(self, info: RunInfo) -> list[str]:
        """A sentence for each default that has left something out, and for what was asked for in vain."""
        defaults, sentences = self._defaults, []
        decided = [*defaults.modules.values(), *defaults.parameters.values()]
        if not all(decided):
            sentences.append(
                f"{sum(decided):,} of the {len(decided):,} nodes are exported. --nodes '*' exports them all."
            )
        if defaults.stride > 1:
            sentences.append(
                f"up to step {defaults.thinned_until}, nodes are exported for only one step in {defaults.stride}. "
                "`--steps 0:` exports every step."
            )
        if len(info.ranks) > 1 and not self._request.ranks:
            scalars = f", and the loss and scalars for {MAX_RANKS} ranks" * (len(info.ranks) > MAX_RANKS)
            sentences.append(f"nodes are exported for rank {defaults.main_rank}{scalars}. --rank chooses others.")
        if self._request.nodes and (known := node_names(self._source)):
            unmatched = [glob for glob in self._request.nodes if not any(globs.matches(name, [glob]) for name in known)]
            sentences += [f"the run has no node {glob!r} so far." for glob in unmatched]
        return sentences + [f"the run has no rank {n} so far." for n in self._request.ranks if n not in info.ranks]

    def _chosen(self, names: list[str]) -> list[str]:
        if self._request.nodes:
            return [name for name in names if globs.matches(name, self._request.nodes)]
        modules, parameters = self._defaults.modules, self._defaults.parameters
        if new := [name for name in names if name not in modules and name not in parameters]:
            self._decide_on_nodes(new)
        return [name for name in names if modules.get(name) or parameters.get(name)]

    def _decide_on_nodes(self, new: list[str]) -> None:
        """Outer modules come before inner ones, and weights before biases."""
        rows = self._source.read("nodes", columns=["node", "kind", "parent"]).to_pylist()
        parents = {row["node"]: row["parent"] for row in rows}
        parameters = dict.fromkeys(row["node"] for row in rows if row["kind"] == "parameter")
        modules = [name for name in dict.fromkeys([*parents, *new]) if name not in parameters]
        _admit(modules, self._defaults.modules, MAX_MODULES, lambda name: _depth(name, parents))
        _admit(parameters, self._defaults.parameters, MAX_PARAMETERS, lambda name: name.endswith("bias"))


def _admit(names: Iterable[str], decided: dict[str, bool], limit: int, tier_of: Callable[[str], int]) -> None:
    """Takes whole tiers while they fit, and evenly spaced nodes of the next one.

    Nodes that first run later, as a GAN's second model does, get as much room again.
    """
    tiers = defaultdict[int, list[str]](list)
    for name in names:
        if name not in decided:
            tiers[tier_of(name)].append(name)
    room = min(limit, 2 * limit - sum(decided.values()))
    for _, tier in sorted(tiers.items()):
        taken = set(np.linspace(0, len(tier) - 1, min(room, len(tier))).round().astype(int).tolist())
        decided.update((name, at in taken) for at, name in enumerate(tier))
        room -= len(taken)


def _depth(name: str, parents: dict[str, str | None]) -> int:
    around: set[str] = set()
    while (parent := parents.get(name)) and parent not in around:
        around.add(name := parent)
    return len(around)
