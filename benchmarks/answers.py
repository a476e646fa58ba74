"""Time of findings, diff and each plot on a made-up run, by default of 10M rows in `values`."""

import argparse
import time
from pathlib import Path

import duckdb
import matplotlib.pyplot as plt
import pyarrow as pa
import pyarrow.parquet as pq
from processes import scratch

import analysis
from tracer.protocol import paths
from tracer.protocol.tables import FORMAT_VERSION, TABLES

PLOTS = ("timing", "values", "flame", "heatmap", "gradient_flow", "loss", "system", "ranks")
_QUERIES = dict(
    runs=f"SELECT rank, 'finished' AS state, 1 AS time_ns, {FORMAT_VERSION} AS format_version FROM ranks",
    nodes="SELECT 0 AS step, *, true AS trainable FROM graph, ranks",
    steps="""
        SELECT step, rank, step * 1e8 AS start_ns, 1e8 + is_odd * 1e9 AS duration_ns, step AS train_step,
            step AS updates, 1 + 100 / (step + 50) + noise(step) / 10 + is_odd * 20 AS loss, 1000 AS level,
            2e6 AS wait_ns FROM clock
    """,
    system="""
        SELECT step, rank, step * 1e8 AS time_ns, 80 + 20 * noise(step + rank) AS cpu_percent,
            2e9 + rank * 1e8 + 1e8 * noise(step) AS rss_bytes FROM clock WHERE step % 10 = 0
    """,
    values="""
        SELECT *, 0 AS output, 100 AS numel, 80 * rms AS abs_sum, 0 AS mean, -3 * rms AS min, 3 * rms AS max,
            0 AS zero_count, 0 AS nan_count, 0 AS inf_count, rms * noise(step) AS fingerprint
        FROM (SELECT *, (1 + noise(id) + noise(step + id) / 10) * if(is_guilty, 50, 1) AS rms FROM events)
    """,
    timings="""
        SELECT *, step * 1e8 + position AS start_ns, size * 2e4 + is_guilty * 1e9 AS total_ns,
            1e4 * (1 + noise(id) * 0.8 + noise(step + id) / 5) + is_guilty * 1e9 AS self_ns
        FROM events WHERE kind = 'module'
    """,
)


def generate(store, run, nodes, steps, ranks=1):
    """Blocks of five layers with a weight each. In the middle step, Net.1.2 is slow and large, and the loss spikes."""
    graph, blocks = [], max(nodes // 11, 2)
    for block in (f"Net.{number}" for number in range(blocks)):
        for layer in (f"{block}.{number}" for number in range(5)):
            graph += [(f"{layer}.weight", "parameter", layer, 0), (layer, "module", block, 1)]
        graph.append((block, "module", "Net", 6))
    graph.append(("Net", "module", None, 6 * blocks + 1))
    rows = [
        dict(id=at, position=at, node=node, kind=kind, parent=parent, size=size, module=(parent or "")[4:])
        for at, (node, kind, parent, size) in enumerate(graph)
    ]
    with duckdb.connect() as connection:
        connection.register("listed", pa.Table.from_pylist(rows))
        connection.execute(f"""
            SET enable_progress_bar = false;
            CREATE TABLE graph AS FROM listed;
            CREATE MACRO noise(x) AS hash(x) % 1000 / 1000;
            CREATE VIEW ranks AS FROM range({ranks}) AS r(rank);
            CREATE TABLE clock AS
                SELECT *, (step = {steps // 2})::INT AS is_odd FROM range({steps}) AS s(step), ranks ORDER BY step;
            CREATE VIEW events AS
                SELECT * REPLACE (if(phase = 'forward', id, {2 * len(graph)} - id) AS position),
                    (is_odd = 1 AND node = 'Net.1.2' AND phase = 'forward')::INT AS is_guilty
                FROM clock, graph, (VALUES ('forward'), ('backward')) AS p(phase)
        """)
        for table, query in _QUERIES.items():
            folder, schema = paths.sealed_dir(Path(store), table, run), TABLES[table].arrow_schema(pa)
            folder.mkdir(parents=True)
            length = max(1_000_000 // (2 * len(graph) * ranks), 1) if table in ("values", "timings") else steps
            for number, start in enumerate(range(0, steps, length), 1):
                where = "true" if table == "runs" else f"step >= {start} AND step < {start + length} ORDER BY step"
                part = connection.sql(f"FROM ({query}) WHERE {where}").to_arrow_table()
                columns = [part[name] if name in part.column_names else pa.nulls(len(part)) for name in schema.names]
                part = pa.table(columns, schema.names).cast(schema, safe=False)
                pq.write_table(part, folder / paths.file_name(0, number, number), row_group_size=100_000)
    return analysis.open_run(store, run)


def timed(name, call):
    began_at = time.monotonic()
    result = call()
    print(f"{name}: {time.monotonic() - began_at:.2f} s", flush=True)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=2512)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--pictures", type=Path, help="save the plots in this directory")
    options = parser.parse_args()
    plt.switch_backend("agg")
    with scratch() as store:
        run = generate(store, "r-1", options.nodes, options.steps, options.ranks)
        print(f"{run.sql('SELECT count(*) AS n FROM values').n[0]:,} rows of values")
        print(*timed("findings", run.findings).message, sep="\n")
        timed("diff", lambda: analysis.diff(run, run))
        for name in PLOTS:
            ax = timed(f"plot_{name}", getattr(run, f"plot_{name}"))
            if options.pictures:
                ax.figure.savefig(options.pictures / f"{name}.png")
