"""One run: its tables, its tensors and its plots."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Unpack, cast

import pandas as pd
from numpy.typing import NDArray

from analysis import display, findings, fusion, histograms, tensors, timing, training
from analysis.dask_frames import read_with_dask
from analysis.graph import Graph
from analysis.graph_sources import read_graph
from analysis.info import RunInfo, read_info
from analysis.plots import Plots
from analysis.selection import Filters, select
from analysis.source import Source

Engine = Literal["pandas", "dask"]
_EXECUTION_ORDER = ("step", "rank", "position", "output", "time_ns", "offset_bytes")


class Run(Plots):
    """A stored run, from `analysis.open_run`. Each table is a method that returns a pandas DataFrame.

    Those methods and most plots take these filters, which are applied before loading:

        steps=range(100)          Minibatches, counted from 0: a number, a range, a slice or a list.
        updates=10                The steps of these optimizer updates, counted from 1.
        during="training"         Only steps of this kind, or of "evaluation" or "generation".
        nodes="Net.encoder.*"     Modules and parameters: a name, a glob or a list of them.
        phase="backward"          "forward" for outputs and parameters, or "backward" for their gradients.
        rank=0                    Processes of a distributed job: a number or a list.

    With `engine="dask"`, a table is a Dask DataFrame, for runs that do not fit in memory.

    Example:

        run.values(nodes="Net.encoder.*", phase="backward", updates=range(100, 200))
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.id: str = source.id
        self.dir: Path = source.dir
        self.name: str | None = self.info.name

    def __repr__(self) -> str:
        return f"<Run {self.id}{f' {self.name!r}' if self.name else ''} in {self.dir}>"

    def _repr_html_(self) -> str:
        return display.as_html(self)

    @property
    def info(self) -> RunInfo:
        """The command line, host, versions and git commit, and the state as it is now.

        Example:

            print(run.info.outcome, run.info.git_commit)
        """
        return read_info(self._source)

    def nodes(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """Each node (a module's call, a parameter or an op), once for each rank, with the step that first ran it.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.nodes(nodes="Net.encoder.*")
        """
        return self._table("nodes", engine, filters)

    def graph(self, rank: int = 0) -> Graph:
        """The nodes with their shapes, inputs and clients (the nodes that use them). `print` gives the tree.

        Example:

            print(run.graph())
        """
        return read_graph(self._source, rank)

    def shapes(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """Each tensor's shape and dtype: a row when it is first seen, and another whenever its shape changes.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.shapes(nodes="Net.head")
        """
        return self._table("shapes", engine, filters)

    def values(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """The statistics of each tensor in each step, such as `min`, `max` and `rms`. Needs trace level 1000.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.values(nodes="Net.head", phase="backward").plot(x="step", y="rms")
        """
        return self._table("values", engine, filters)

    def tensors(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """The stored chunks of full tensors, as bytes. To get a tensor as an array, use `run.tensor`.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.tensors(steps=0).node.unique()
        """
        return self._table("tensors", engine, filters)

    def timings(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """The time of each node in each step, forward and backward. Needs `tracer.set_node_timing(True)`.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.timings(phase="forward").groupby("node").self_ns.median()
        """
        return self._table("timings", engine, filters)

    def alarms(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """The alarms of checked mode: a row for each cause, and another each time that its count doubles.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.alarms()[["step", "node", "message"]]
        """
        return self._table("alarms", engine, filters)

    def evidence(self, alarm_id: int, rank: int = 0) -> dict[str, NDArray[Any]]:
        """The inputs of the op (`input 0`, ...) and of the model (`batch 0`, ...) when an alarm first occurred.

        Example:

            run.evidence(run.alarms().alarm_id.iloc[0])["input 0"]
        """
        return tensors.read_evidence(self._source, alarm_id, rank)

    def graphs(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """Each node of each compiled function, before and after rewriting. Needs `tracer.set_graph_recording(True)`.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.graphs().query("stage == 'after'")
        """
        return self._table("graphs", engine, filters, ("step", "rank", "graph", "stage", "position"))

    def rewrites(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """Each change that a compiler made to a function's graph. Needs `tracer.set_graph_recording(True)`.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.rewrites().groupby("graph").size()
        """
        return self._table("rewrites", engine, filters, ("step", "rank", "graph", "position"))

    def steps(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """Each step's time and loss.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.steps(during="training").plot(x="step", y="loss")
        """
        return self._table("steps", engine, filters)

    def losses(self, **filters: Unpack[Filters]) -> pd.DataFrame:
        """The loss of each whole update, which is the sum over its micro-batches. Updates count from 1, as in the log
        of Hugging Face's Trainer. The column `trains` names the model that a loss trains, as in a GAN.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.losses().groupby("trains").loss.last()
        """
        where, parameters = select(self._source, "steps", filters).for_sql()
        return self.sql(
            f"SELECT * EXCLUDE (series) FROM {training.LOSSES} WHERE {where} ORDER BY step, rank", parameters
        )

    def scalars(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """The numbers of `tracer.log`, the learning rates, the gradient norms and the loss in evaluation.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.scalars().query("name == 'lr'").value
        """
        return self._with_update(self._table("scalars", engine, filters))

    def updates(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """How far each update has moved each parameter: `update_rms`, and its `ratio` to the parameter's rms.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.updates().groupby("node").ratio.median()
        """
        return self._with_update(self._table("updates", engine, filters))

    def costs(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """Each node's `flops` and `saved_bytes`, in the first step and whenever the shapes change.

        Needs `tracer.set_node_costs(True)`.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.costs(steps=0).nlargest(5, "saved_bytes")
        """
        return self._table("costs", engine, filters)

    def histograms(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """How many of a tensor's values have each binary exponent, from `lowest` up.

        Needs `tracer.configure(histograms=...)`.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.histograms(nodes="Net.head", phase="backward")
        """
        return self._table("histograms", engine, filters)

    def out_of_range(self, dtype: Any = "float16", *, scale: float = 1, **filters: Unpack[Filters]) -> pd.DataFrame:
        """For each tensor, the shares of its values that would underflow or overflow in `dtype`, after they have been
        multiplied by `scale`. Zeros, NaN and Inf do not count. It needs histograms.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.out_of_range("float16", scale=1024, phase="backward")
        """
        return histograms.out_of_range(self._source, dtype, scale, filters)

    def spikes(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """Each jump of the loss or the gradient norm. Needs `tracer.configure(keep_batches=True)` or checked mode.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.spikes()[["step", "value", "worst_samples"]]
        """
        return self._table("spikes", engine, filters)

    def batch(self, step: int, rank: int = 0) -> dict[str, NDArray[Any]]:
        """The batch that was stored at a spike: the model's inputs and, if known, `target` and `sample_loss`.

        Example:

            run.batch(step=run.spikes().step.iloc[0])["sample_loss"].argmax()
        """
        return tensors.read_batch(self._source, step, rank)

    def system(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """CPU, memory and I/O, each second.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.system(rank=0).tail()
        """
        return self._table("system", engine, filters)

    def notes(self, *, engine: Engine = "pandas", **filters: Unpack[Filters]) -> pd.DataFrame:
        """The tracer's messages about this run, such as that rows were dropped or that a module could not be traced.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            print(run.notes().to_string())
        """
        return self._table("notes", engine, filters)

    def tensor(self, node: str, step: int, phase: str = "forward", output: int = 0, rank: int = 0) -> NDArray[Any]:
        """A full tensor as a NumPy array, bit for bit. Needs trace level 1000000.

        bfloat16 and float8 come as the types of `ml_dtypes`.

        Example:

            run.tensor("Net.head.weight", step=2, phase="backward")  # that weight's gradient
        """
        return tensors.read_tensor(self._source, node, step, phase, output, rank)

    def sql(self, query: str, parameters: Any = None) -> pd.DataFrame:
        """Runs DuckDB's SQL on this run's tables, without loading them.

        Example:

            run.sql("SELECT node, max(rms) FROM values GROUP BY node")
        """
        return self._source.sql(query, parameters)

    def timing_summary(self, **filters: Unpack[Filters]) -> pd.DataFrame:
        """Each node's calls and mean times. The node that took the most time of its own comes first.

        `help(analysis.Run)` lists the filters, such as `steps=` and `rank=`.

        Example:

            run.timing_summary(during="training")
        """
        return timing.timing_summary(self._source, filters)

    def findings(self) -> pd.DataFrame:
        """What looks wrong, worst first, each with its evidence and a next step. A healthy run has no row.

        Example:

            run.findings()[["kind", "node", "message"]]
        """
        return findings.find(self._source)

    def fusion_candidates(self, *, rank: int = 0, min_launch_share: float = 0.5) -> pd.DataFrame:
        """Chains of small elementwise ops, by the time that fusing them would save in a step. Needs timed op nodes.

        Example:

            run.fusion_candidates()[["node", "ops", "saving_ns"]]
        """
        return fusion.candidates(self._source, rank, min_launch_share)

    def _with_update(self, rows: pd.DataFrame) -> pd.DataFrame:
        return training.with_update(self._source, rows)

    def _table(
        self, table: str, engine: Engine, filters: Filters, by: Sequence[str] = _EXECUTION_ORDER
    ) -> pd.DataFrame:
        if engine not in ("pandas", "dask"):
            raise ValueError(f"engine must be 'pandas' or 'dask', not {engine!r}")
        where = select(self._source, table, filters).for_arrow()
        if engine == "dask":
            return cast(pd.DataFrame, read_with_dask(self._source, table, where))
        rows = self._source.read(table, where)
        order = [(name, "descending" if name == "stage" else "ascending") for name in by if name in rows.column_names]
        return cast(pd.DataFrame, rows.sort_by(order).to_pandas())
