// The rows that have come since the whole run was last read, and how they lengthen the charts' series.

const TAIL_POINTS = 300;
const ROW_KEYS = { steps: [], system: ["rss_bytes"], scalars: ["name", "value"], values: ["phase", "output"], timings: ["phase"] };

class Tail {
  tables = new Map(Object.keys(ROW_KEYS).map((table) => [table, new Map()]));
  lastSteps = new Map(); // by rank

  add(tables) {
    for (const [table, rows] of Object.entries(tables)) {
      for (const row of rows) this.tables.get(table).set(["step", "rank", ...ROW_KEYS[table]].map((name) => row[name]).join(" "), row);
    }
    for (const { rank, step } of tables.steps ?? []) this.lastSteps.set(rank, step);
  }

  // No rank has sent all its rows from this step on. A few steps more allow for tables that are written later.
  firstOpenStep(otherwise) {
    return Math.max((this.lastSteps.size ? Math.min(...this.lastSteps.values()) : otherwise) - 5, 0);
  }

  forget(tables, before = Infinity) {
    for (const table of tables) for (const [key, row] of this.tables.get(table)) if (row.step < before) this.tables.get(table).delete(key);
  }

  rows(table) {
    return [...this.tables.get(table).values()].sort((a, b) => a.step - b.step);
  }
}

const finiteOf = (rows, read) => rows.map(read).filter(Number.isFinite).sort((a, b) => a - b);
const meanOf = (numbers) => (numbers.length ? numbers.reduce((sum, number) => sum + number) / numbers.length : null);
const sumOf = (rows, read) => rows.reduce((sum, row) => sum + read(row), 0);

// `summarise` gives a series' columns for the rows of one bucket.
function lengthened(series, rows, summarise) {
  const last = series.last ?? -1;
  const later = rows.filter((row) => row.step > last);
  if (!later.length) return series;
  const width = Math.ceil((later.at(-1).step - later[0].step + 1) / TAIL_POINTS);
  const buckets = [...Map.groupBy(later, (row) => Math.floor(row.step / width)).values()];
  const points = buckets.map((bucket) => ({ step: bucket[0].step, ...summarise(bucket) }));
  const columns = Object.keys(points[0]).map((name) => [name, [...(series[name] ?? []), ...points.map((point) => point[name] ?? null)]]);
  return { ...series, ...Object.fromEntries(columns), width: Math.max(series.width ?? 1, width) };
}

const curveOf = (read) => (rows) => {
  const numbers = finiteOf(rows, read);
  return { median: numbers[numbers.length >> 1], min: numbers[0], max: numbers.at(-1), faults: rows.length - numbers.length };
};

// Lengthens each of the series, and begins one for each new name.
function byName(allSeries, rows, nameOf, read, more = {}) {
  const groups = Map.groupBy(rows.filter((row) => read(row) !== null), nameOf);
  const fresh = [...groups.keys()].filter((name) => name != null && !allSeries.some((series) => series.name === name));
  const all = [...allSeries, ...fresh.map((name) => ({ name, ...more }))];
  return all.map((series) => lengthened(series, groups.get(series.name) ?? [], curveOf(read)));
}

function withTail(run, tail) {
  const steps = tail.rows("steps");
  const of = (chart) => run.curves.filter((series) => series.chart === chart);
  const takesTurns = of("loss").some((series) => series.name);
  const nextUpdate = new Map(); // by rank: a step's loss belongs to the optimizer that updates next
  for (const row of steps.toReversed()) row.series = takesTurns ? nextUpdate.set(row.rank, row.trains?.split(", ")[0] ?? nextUpdate.get(row.rank)).get(row.rank) : "";
  const curves = [
    ...byName(of("loss"), steps, (row) => row.series, (row) => row.loss, { chart: "loss" }),
    ...byName(of("time"), steps, (row) => row.kind, (row) => row.duration_ns / 1e9, { chart: "time" }),
    ...byName(of("memory"), tail.rows("system"), () => "", (row) => row.rss_bytes, { chart: "memory" }),
  ];
  const logged = tail.rows("scalars").filter((row) => !row.name.startsWith("bytes/"));
  const training = Map.groupBy(steps.filter((row) => row.train_step !== null), (row) => row.rank);
  const ofRank = (rows) => {
    const mean = (name) => meanOf(finiteOf(rows, (row) => row[name]));
    return { loss: mean("loss"), time: mean("duration_ns") / 1e9, wait: mean("wait_ns") && mean("wait_ns") / 1e9 };
  };
  const of_each_rank = run.of_each_rank.map((series) => lengthened(series, training.get(series.rank) ?? [], ofRank));
  return { ...run, curves, of_each_rank, scalars: byName(run.scalars, logged, (row) => row.name, (row) => row.value).slice(0, 60) };
}

function historyWithTail(history, tail, isMask) {
  const summaries = {
    values: (rows) => ({
      rms: finiteOf(rows, (row) => row.rms).at(-1),
      min: finiteOf(rows, (row) => row.min)[0],
      max: finiteOf(rows, (row) => row.max).at(-1),
      zeros: sumOf(rows, (row) => row.zero_count) / (sumOf(rows, (row) => row.numel) || 1),
      faults: sumOf(rows, (row) => row.nan_count + (isMask && row.phase === "forward" ? 0 : row.inf_count)),
    }),
    timings: (rows) => {
      const [own, total] = ["self_ns", "total_ns"].map((name) => finiteOf(rows, (row) => row[name] / 1e9));
      return { self: meanOf(own), max: own.at(-1), total: meanOf(total) };
    },
  };
  return history.map((series) => {
    if (!summaries[series.table]) return series;
    const rows = tail.rows(series.table).filter((row) => row.phase === series.phase && row.output === series.output);
    return lengthened(series, rows, summaries[series.table]);
  });
}
