"""Chains of small elementwise ops that one kernel could replace."""

from collections import defaultdict
from typing import Any

import pandas as pd

from analysis.errors import NotFound
from analysis.selection import check_rank
from analysis.source import Source

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "pow", "abs", "sign", "sgn", "sqrt", "rsqrt", "reciprocal", "square", "exp"),
    *("exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh"),
    *("cosh", "tanh", "atanh", "erf", "erfc", "sigmoid", "logsigmoid", "logit", "relu", "leaky_relu", "elu", "celu"),
    *("gelu", "silu", "mish", "softplus", "hardtanh", "hardsigmoid", "hardswish", "threshold", "clamp", "clamp_min"),
    *("clamp_max", "maximum", "minimum", "where", "masked_fill", "lerp", "addcmul", "addcdiv", "floor", "ceil"),
    *("round", "trunc", "remainder", "fmod", "floor_divide", "nan_to_num", "xlogy", "logaddexp", "eq", "ne", "lt"),
    *("le", "gt", "ge", "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("bitwise_not", "to", "clone"),
}
_VIEWS = {"view", "t", "transpose", "permute", "expand", "squeeze", "unsqueeze", "slice", "select", "alias"}
_VIEWS |= {"split", "split_with_sizes", "chunk", "unbind", "reshape", "flatten"}
_MAX_LAUNCH_NS = 10e3
"""Where even the quickest ops take longer, they are busy with their elements."""
_COLUMNS = ["node", "ops", "repeats", "time_ns", "launch_share", "saving_ns", "source", "nodes"]

_OPS = """
    WITH sample AS (SELECT DISTINCT step FROM timings WHERE rank = $rank ORDER BY hash(step) LIMIT 200),
    times AS (
        SELECT node, median(self_ns) FILTER (phase = 'forward') AS forward,
            median(self_ns) FILTER (phase = 'backward') AS backward,
            count(*) FILTER (phase = 'forward') / (SELECT count(*) FROM sample) AS forward_rate,
            count(*) FILTER (phase = 'backward') / (SELECT count(*) FROM sample) AS backward_rate
        FROM timings SEMI JOIN sample USING (step) WHERE rank = $rank GROUP BY node
    )
    SELECT node, op, inputs, file, line, times.* EXCLUDE (node) FROM nodes LEFT JOIN times USING (node)
    WHERE rank = $rank AND kind = 'op' ORDER BY step, position
"""


def candidates(source: Source, rank: int, min_launch_share: float) -> pd.DataFrame:
    if not 0 <= min_launch_share <= 1:
        raise ValueError(f"min_launch_share must be between 0 and 1, not {min_launch_share!r}")
    check_rank(source, rank)
    ops = source.sql(_OPS, dict(rank=rank)).drop_duplicates("node").set_index("node")
    if ops.forward.isna().all():
        raise NotFound(
            f'run {source.id} has no timed ops on rank {rank}. tracer.configure(nodes="op") and '
            "tracer.set_node_timing(True) record them."
        )
    ops = _with_costs(ops).to_dict("index")
    # The steps of a recurrence and the layers of a stack repeat a chain, and one change to the code fuses them all.
    repeats = defaultdict(list)
    for chain in _chains(ops):
        repeats[tuple((ops[node]["op"], _line(ops[node])) for node in chain)].append(chain)
    rows = pd.DataFrame([_candidate(ops, chains) for chains in repeats.values()], columns=_COLUMNS)
    rows = rows[(rows.launch_share >= min_launch_share) & (rows.saving_ns > 0)]
    return rows.sort_values("saving_ns", ascending=False, ignore_index=True)


def _with_costs(ops: pd.DataFrame) -> Any:
    """An op's time in a mean step, and the part of it that is its launch: what the run's quickest ops take."""
    ceiling_ns = max(_MAX_LAUNCH_NS, ops.forward[ops.op.isin(_VIEWS)].median())  # a view is nothing but a launch
    launch_ns = float(min(ops.forward[ops.op.isin(_ELEMENTWISE)].quantile(0.25), ceiling_ns))
    ops = ops.fillna(dict.fromkeys(["forward", "backward", "forward_rate", "backward_rate"], 0))
    launch = ops.forward.clip(upper=launch_ns)
    backward_launch = ops.backward.clip(upper=2 * launch_ns)  # a derivative is about two ops
    return ops.assign(
        forward_launch=launch,
        time_ns=ops.forward * ops.forward_rate + ops.backward * ops.backward_rate,
        launch_ns=launch * ops.forward_rate + backward_launch * ops.backward_rate,
    )


def _chains(ops: dict[str, Any]) -> list[list[str]]:
    """Connected ops of one stage. A stage counts the other ops upstream, so no matmul has to run inside a chain."""
    stages: dict[str, int] = {}
    chain_of: dict[str, list[str]] = {}
    for node, op in ops.items():
        inputs = [name for name in op["inputs"] if name in stages]
        stages[node] = max((stages[name] for name in inputs), default=0)
        if op["op"] not in _ELEMENTWISE and op["op"] not in _VIEWS:
            stages[node] += 1
            continue
        feeders = [chain_of[name] for name in inputs if name in chain_of and stages[name] == stages[node]]
        chain = chain_of[node] = max(feeders, key=len, default=[])
        chain.append(node)
        for other in feeders:
            if other is not chain:
                chain += other
                chain_of.update(dict.fromkeys(other, chain))
                other.clear()
    members = defaultdict(list)
    for node, chain in chain_of.items():
        if ops[node]["op"] in _ELEMENTWISE:
            members[id(chain)].append(node)
    return [chain for chain in members.values() if len(chain) > 1]


def _candidate(ops: dict[str, Any], chains: list[list[str]]) -> list[Any]:
    first, nodes = chains[0], [node for chain in chains for node in chain]
    costs = "time_ns", "launch_ns", "forward", "forward_launch"
    time_ns, launch_ns, forward, forward_launch = (sum(ops[node][cost] for node in nodes) for cost in costs)
    source = list(dict.fromkeys(filter(None, (_line(ops[node]) for node in first))))
    saving_ns = launch_ns * (1 - 1 / len(first))  # one launch remains
    names = [ops[node]["op"] for node in first]
    return [first[0], names, len(chains), time_ns, forward_launch / (forward or 1), saving_ns, source, nodes]


def _line(op: dict[str, Any]) -> str | None:
    return None if pd.isna(op["line"]) else f"{op['file']}:{op['line']:.0f}"
