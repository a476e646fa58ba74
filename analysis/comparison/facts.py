"""What differs beside the values: the graphs, the times, and how the runs were started."""

import shlex

import pandas as pd

from analysis.comparison.pairing import Pairing
from analysis.info import read_info
from analysis.source import Source

CHANGED = ["node", "what", "a", "b"]
_TIMED_STEPS = 500
_SLOWER = 1.5
_MAX_DRIFT = 2
_NODES = "SELECT node, any_value(op) AS op, any_value(kind) AS kind FROM nodes WHERE rank IN (SELECT unnest($ranks)) "
_NODES += "GROUP BY node ORDER BY min((step, position))"
_FORMS = """
    SELECT node, output, list(DISTINCT shape::VARCHAR ORDER BY shape::VARCHAR) AS shape,
        list(DISTINCT dtype ORDER BY dtype) AS dtype
    FROM (SELECT DISTINCT node, output FROM shapes) CROSS JOIN pairs
        ASOF JOIN (FROM shapes WHERE phase = 'forward') USING (rank, node, output, step)
    GROUP BY ALL
"""
_TIMES = """
    SELECT node, phase, quantile_cont(self_ns, 0.25) AS low, median(self_ns) AS self_ns,
        quantile_cont(self_ns, 0.75) AS high
    FROM timings JOIN pairs USING (step, rank) GROUP BY node, phase HAVING count(*) >= 5
"""


def structure(pairing: Pairing) -> tuple[list[str], list[str], int, pd.DataFrame]:
    """The nodes of A alone and of B alone, the number that both have, and those whose op, shapes or dtypes differ."""
    a, b = (
        source.sql(_NODES, dict(ranks=[pair[side] for pair in pairing.ranks])).set_index("node")
        for side, source in enumerate((pairing.a, pairing.b))
    )
    # What one run did not record is no difference between the programs.
    a, b = a[a.kind.isin(b.kind)], b[b.kind.isin(a.kind)]
    ops = a.join(b.add_suffix("_b"), how="inner").dropna(subset=["op", "op_b"])
    changes = [(node, "op", op, op_b) for node, op, op_b in ops[["op", "op_b"]].itertuples() if op != op_b]
    # In a step that a run passed over, its latest shapes are those of another batch.
    recorded = pairing.steps[(pairing.steps.level > 0) & (pairing.steps.level_b > 0)]
    left, right = (source.sql(_FORMS, pairs=steps) for source, steps in _sides(pairing, _sample(recorded, 50)))
    for row in left.merge(right, on=["node", "output"], suffixes=("", "_b")).to_dict("records"):
        for what in ("shape", "dtype"):
            if list(row[what]) != list(row[f"{what}_b"]):
                name = f"{what} of output {row['output']}" if row["output"] else what
                changes.append((row["node"], name, " or ".join(row[what]), " or ".join(row[f"{what}_b"])))
    order = {node: position for position, node in enumerate(a.index)}
    changes.sort(key=lambda change: (order.get(change[0], -1), change[1]))
    only_a, only_b = (list(own.index.difference(other.index, sort=False)) for own, other in ((a, b), (b, a)))
    return only_a, only_b, len(a) - len(only_a), pd.DataFrame(changes, columns=CHANGED)


def slower(pairing: Pairing, names: dict[str, str] | None = None) -> pd.DataFrame:
    """The nodes whose quickest quarter in B is well above their slowest quarter in A. `names` takes B's to A's."""
    timed = pairing.steps[pairing.steps.step.isin(pairing.a.sql("SELECT DISTINCT step FROM timings").step)]
    left, right = (source.sql(_TIMES, pairs=steps) for source, steps in _sides(pairing, _sample(timed, _TIMED_STEPS)))
    if names is not None:
        right = right[right.node.isin(names)].assign(node=lambda rows: rows.node.map(names).astype(left.node.dtype))
    times = left.merge(right, on=["node", "phase"], suffixes=("", "_b"))
    times = times.assign(ratio=times.self_ns_b / times.self_ns.clip(lower=1), extra=times.self_ns_b - times.self_ns)
    drift = min(max(times.ratio.median(), 1), _MAX_DRIFT)  # a busier machine slows all nodes alike
    matters = times.extra > max(times.self_ns.sum() / 50, 50e3)
    times = times[matters & (times.low_b > _SLOWER * drift * times.high)].sort_values("extra", ascending=False)
    rows = times.rename(columns={"self_ns": "a_ns", "self_ns_b": "b_ns"})
    return rows[["node", "phase", "a_ns", "b_ns", "ratio"]].reset_index(drop=True)


def setup(pairing: Pairing) -> pd.DataFrame:
    left, right = _setup_of(pairing.a), _setup_of(pairing.b)
    rows = [(what, left.get(what), right.get(what)) for what in left | right if left.get(what) != right.get(what)]
    return pd.DataFrame(rows, columns=["what", "a", "b"], dtype=object)


def _setup_of(source: Source) -> dict[str, str | None]:
    """With the length, since runs that agree in the steps that they share may not have got equally far."""
    info, steps = read_info(source), source.sql("SELECT count(DISTINCT train_step) AS n FROM steps").n[0]
    started = {"git commit": info.git_commit, "host": info.host, "kernel": info.kernel, "ranks": str(len(info.ranks))}
    ended = {"state": info.state, "training steps": f"{steps:,}"}
    return {"command": shlex.join(info.command), **info.versions, **started, **ended}


def _sample(steps: pd.DataFrame, count: int) -> pd.DataFrame:
    return steps.sample(min(count, len(steps)), random_state=0)


def _sides(pairing: Pairing, steps: pd.DataFrame) -> list[tuple[Source, pd.DataFrame]]:
    right = steps[["step_b", "rank_b"]].set_axis(["step", "rank"], axis="columns")
    return [(pairing.a, steps[["step", "rank"]]), (pairing.b, right)]
