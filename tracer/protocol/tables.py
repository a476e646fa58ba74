"""The tables of a run and their columns. docs/reference/format.md is tested against this file."""

import enum
import struct
from dataclasses import dataclass
from typing import Any

FORMAT_VERSION = 1
PHASES = ("forward", "backward")
FORWARD, BACKWARD = range(2)
STEP_KINDS = ("training", "evaluation", "generation")
OUTSIDE = "(outside the modules)"
"""In `costs`, the node that stands for all ops that run in no module, such as a functional loss."""
RECORDED_PACKAGES = ("pytensor", "pymc", "numba", "numpy", "torch", "triton", "jax", "jaxlib", "flax")
"""Those whose versions a graph record may have: each has those of its own framework that are loaded."""
UNSTORED_ROWS = "unstored rows"
"""The topic of the note with which a rank ends, if failed writes kept some of its rows from the store."""
LOST_ROWS = "lost rows"
"""The topic of a note on rows that a spool should have had."""


class Priority(enum.IntEnum):
    """What survives when a sender is full: the lowest is dropped first and sent last."""

    TENSORS = 0
    MEASUREMENTS = 1
    FACTS = 2


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, str]
    priority: Priority
    packed: bool = False
    """Whether rows travel as fixed-width records, which is cheap enough for a row per node and step."""

    def arrow_schema(self, pa: Any) -> Any:
        """Takes the pyarrow module, which the tracer itself never loads."""
        lists = {"list<int64>": pa.list_(pa.int64()), "list<string>": pa.list_(pa.string())}
        return pa.schema((name, lists.get(kind) or pa.type_for_alias(kind)) for name, kind in self.columns.items())

    def record_fields(self) -> list[tuple[str, str]]:
        """A packed row's fields as `struct` codes. The batch holds the rank; `node` indexes its names."""
        codes = {"int32": "i", "int64": "q", "float64": "d"}
        special = {"node": "i", "phase": "B"}
        return [(name, special.get(name) or codes[kind]) for name, kind in self.columns.items() if name != "rank"]

    def record_dtype(self) -> list[tuple[str, str]]:
        """The same, as NumPy takes them."""
        return [(name, "<" + code) for name, code in self.record_fields()]


_STEP = dict(step="int64", rank="int32")
_NODE = _STEP | dict(position="int32", node="string", phase="string")
_TENSOR = _NODE | dict(output="int32")
_SOURCE = dict(module="string", op="string", file="string", line="int32")
_CHUNK = dict(shape="list<int64>", dtype="string", offset_bytes="int64", size_bytes="int64", data="binary")

STATISTICS = dict(
    numel="int64",
    abs_sum="float64",
    mean="float64",
    rms="float64",
    min="float64",
    max="float64",
    zero_count="int64",
    nan_count="int64",
    inf_count="int64",
    fingerprint="float64",
)

# In the order of committing, so that a reader who sees a row also sees its run and its node.
TABLES = {
    table.name: table
    for table in (
        Table(
            "runs",
            dict(
                rank="int32",
                state="string",
                reason="string",
                time_ns="int64",
                name="string",
                format_version="int32",
                command="list<string>",
                cwd="string",
                host="string",
                pid="int64",
                versions="list<string>",
                git_commit="string",
                kernel="string",
                outcome="string",
                agent="string",
                spool="string",
            ),
            Priority.FACTS,
        ),
        Table(
            "nodes",
            _STEP
            | dict(position="int32", node="string", kind="string", parent="string", inputs="list<string>")
            | _SOURCE
            | dict(trainable="bool", contains="list<string>"),
            Priority.FACTS,
        ),
        Table("notes", _STEP | dict(time_ns="int64", topic="string", message="string"), Priority.FACTS),
        Table(
            "alarms",
            _NODE
            | dict(alarm_id="int64", count="int64", kind="string")
            | _SOURCE
            | dict(message="string", reached="string", index="list<int64>", time_ns="int64", replay="string"),
            Priority.FACTS,
        ),
        Table(
            "replicas",
            _STEP
            | dict(update="int64", node="string", module="string", ddp_group="int32", is_constant="bool")
            | dict(fingerprint="float64", norm="float64", gradient_fingerprint="float64")
            | dict(file="string", line="int32", code="string"),
            Priority.FACTS,
        ),
        Table(
            "places",
            _STEP
            | dict(event="string", time_ns="int64", since_ns="int64", phase="string", node="string", file="string")
            | dict(line="int32", in_collective="bool", is_host_ahead="bool", is_stalled="bool", excuse="string")
            | dict(phase_changes="int64")
            | dict(error="string", batch_shape="list<int64>", usual_batch_shape="list<int64>", rss_bytes="int64"),
            Priority.FACTS,
        ),
        Table("evidence", _STEP | dict(alarm_id="int64", name="string") | _CHUNK, Priority.MEASUREMENTS),
        Table(
            "rewrites",
            _STEP
            | dict(graph="string", position="int32", rewrite="string", scope="string", old="string", new="string")
            | dict(replaced="string", file="string", line="int32")
            | dict(module="string", defined_at="string", within="list<string>"),
            Priority.FACTS,
        ),
        Table(
            "graphs",
            _STEP
            | dict(graph="string", stage="string", position="int32", node="string", parent="string", op="string")
            | dict(signature="string", inputs="list<string>", outputs="list<string>", is_output="bool", value="string")
            | dict(phase="string", file="string", line="int32", lines="list<string>", rewrites="list<int64>")
            | dict(linker="string", versions="list<string>", events="int64", module="string"),
            Priority.FACTS,
        ),
        Table("shapes", _TENSOR | dict(shape="list<int64>", dtype="string", device="string"), Priority.MEASUREMENTS),
        Table("values", _TENSOR | STATISTICS, Priority.MEASUREMENTS, packed=True),
        Table(
            "timings",
            _NODE | dict(start_ns="int64", total_ns="int64", self_ns="int64"),
            Priority.MEASUREMENTS,
            packed=True,
        ),
        Table("scalars", _STEP | dict(time_ns="int64", name="string", value="float64"), Priority.FACTS),
        Table(
            "updates",
            _STEP | dict(node="string", update_rms="float64", rms="float64", ratio="float64"),
            Priority.MEASUREMENTS,
            packed=True,
        ),
        Table(
            "costs",
            _NODE | dict(flops="int64", total_flops="int64", saved_bytes="int64", total_saved_bytes="int64"),
            Priority.MEASUREMENTS,
        ),
        Table(
            "histograms",
            _TENSOR | dict(lowest="int32", counts="list<int64>", zero_count="int64", not_finite_count="int64"),
            Priority.MEASUREMENTS,
        ),
        Table("batches", _STEP | dict(name="string") | _CHUNK, Priority.MEASUREMENTS),
        Table(
            "spikes",
            _STEP
            | dict(signal="string", value="float64", usual="float64", is_kept="bool")
            | dict(worst_samples="list<int64>", worst_loss="float64", median_loss="float64"),
            Priority.FACTS,
        ),
        Table("tensors", _TENSOR | _CHUNK, Priority.TENSORS),
        Table(
            "steps",
            _STEP
            | dict(
                start_ns="int64",
                duration_ns="int64",
                train_step="int64",
                updates="int64",
                loss="float64",
                loss_scale="float64",
                level="int64",
                dropped_rows="int64",
                skipped_tensors="int64",
                wait_ns="int64",
                overhead_ns="int64",
                sender_ns="int64",
                kind="string",
                trains="string",
                flops="int64",
            ),
            Priority.FACTS,
        ),
        Table(
            "system",
            _STEP
            | dict(
                time_ns="int64",
                cpu_percent="float64",
                host_cpu_percent="float64",
                rss_bytes="int64",
                host_available_bytes="int64",
                read_bytes="int64",
                write_bytes="int64",
                device_memory_bytes="int64",
                device_reserved_bytes="int64",
                device_percent="float64",
            ),
            Priority.MEASUREMENTS,
        ),
    )
}


def _layout(fields: list[tuple[str, str]]) -> struct.Struct:
    return struct.Struct("<" + "".join(code for _, code in fields))


_VALUE_FIELDS = TABLES["values"].record_fields()
VALUE_KEY = _layout(_VALUE_FIELDS[: -len(STATISTICS)])
VALUE_STATISTICS = _layout(_VALUE_FIELDS[-len(STATISTICS) :])
TIMING = _layout(TABLES["timings"].record_fields())
UPDATE = _layout(TABLES["updates"].record_fields())
