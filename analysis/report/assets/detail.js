// One node: its facts, and its history as charts.

function nodeFacts(node) {
  const form = ({ dtype, shape, device, forms }) =>
    `${dtype}[${shape.join(", ")}] on ${device}${forms > 1 ? `, the usual one of ${count(forms)} shapes` : ""}`;
  const phases = ["forward", "backward"].filter((phase) => node[`${phase}_ns`] !== null);
  const facts = {
    Kind: node.op ? `${node.op} (${node.kind})` : node.kind,
    "Called at": node.file && `${node.file}:${node.line}`,
    [node.kind === "parameter" ? "Shape" : "Output"]: node.outputs?.slice(0, 8).map(form).join("\n"),
    [node.timed_in ? `Mean time in ${node.timed_in}` : "Mean time"]: node.calls && phases.map((phase) => `${duration(node[`${phase}_ns`])} ${phase}`).join(", "),
    "Self time": node.calls && `${duration(node.self_ns)}, ${(100 * node.share).toFixed(1)}% of all node time`,
    ...Object.fromEntries(Object.entries(node.other_times ?? {}).map(([kind, time_ns]) => [`Mean time in ${kind}`, duration(time_ns)])),
    FLOPs: node.total_flops && `${metric(node.total_flops, "FLOP")} with children${node.flops_per_s ? `; its own at ${metric(node.flops_per_s, "FLOP/s")}` : ""}`,
    "Saved for backward": node.total_saved_bytes && `${metric(node.saved_bytes, "B")}, and ${metric(node.total_saved_bytes, "B")} with children`,
    Calls: node.calls && count(node.calls),
    "NaN or Inf": node.first_fault != null && `first in step ${count(node.first_fault)}`,
  };
  const rows = Object.entries(facts).filter(([, text]) => text);
  return make("dl", { class: "facts" }, ...rows.flatMap(([label, text]) => [make("dt", {}, label), make("dd", {}, text)]));
}

function nodeMarks(node) {
  const mark = (tone) => ({ kind, text }) =>
    make("p", { class: "mark" }, make("span", { class: `badge ${tone}` }, kind?.replaceAll("_", " ")), text);
  return [...(node.alarms ?? []).slice(0, 8).map(mark("alarm")), ...(node.findings ?? []).slice(0, 8).map(mark("finding"))];
}

function nodeCharts(node, history, output, ranks) {
  const of = (table) => history.filter((series) => series.table === table).sort((a, b) => b.phase.localeCompare(a.phase));
  const byPhase = (allSeries, column) => allSeries.map((series) => ({ label: series.phase, tone: series.phase, series, y: series[column] }));
  const [timings, values] = [of("timings"), of("values").filter((series) => series.output === output)];
  const charts = values.map((series) => {
    const tone = series.phase;
    const rms = { label: "rms", tone, series, y: series.rms };
    if (tone === "forward") {
      const range = { label: "min to max", tone, series, low: series.min, high: series.max };
      return { title: node.kind === "parameter" ? "Value" : "Output", lines: [range, rms], faults: series };
    }
    const high = series.max.map((max, at) => (max === null ? null : Math.max(max, -series.min[at])));
    const range = { label: "up to the largest element", tone, series, low: series.rms, high };
    return { title: "Gradient", lines: [range, rms], faults: series, fromZero: true };
  });
  const sparse = values.filter((series) => series.zeros.some((share) => share >= 0.01));
  if (sparse.length) charts.push({ title: "Zeros", format: ".1~%", fromZero: true, lines: byPhase(sparse, "zeros") });
  if (timings.length) {
    const spikes = timings
      .filter((series) => series.width > 1 || ranks > 1)
      .map((series) => ({ tone: series.phase, series, low: series.self, high: series.max }));
    if (node.children.some((child) => child.kind !== "parameter")) {
      charts.push({ title: "Time with children", ...SECONDS, lines: byPhase(timings, "total") });
    }
    charts.push({ title: "Self time", ...SECONDS, lines: [...spikes, ...byPhase(timings, "self")] });
  }
  return charts.map((chart) => ({ ...chart, marks: markedSteps(node) }));
}

class Detail {
  head = make("div", { class: "head" });
  choice = make("select", { "aria-label": "Output" });
  charts = make("div", {});
  note = make("p", { class: "quiet" });

  constructor() {
    byId("detail").append(this.head, this.choice, this.charts, this.note);
  }

  show(node, history, ranks) {
    const outputs = [...new Set(history.map((series) => series.output))].filter(Number.isInteger).sort((a, b) => a - b);
    if (this.name !== node.node || this.choice.length !== outputs.length) {
      this.choice.replaceChildren(...outputs.map((output) => new Option(`Output ${output}`, output)));
    }
    if (this.name !== node.node) this.charts.zoom = null;
    this.name = node.node;
    this.choice.hidden = outputs.length < 2;
    this.choice.onchange = () => this.show(node, history, ranks);
    this.head.replaceChildren(make("h3", {}, node.node), ...nodeMarks(node), nodeFacts(node));
    const output = Number(this.choice.value);
    drawCharts(this.charts, `${node.node} ${output}`, nodeCharts(node, history, output, ranks));
    const covered = coverage(history, ranks);
    this.note.textContent = history.length
      ? covered && `${covered}: their largest rms, their mean time and share of zeros, and their extremes as a band.`
      : "This node has no history. It gets one at level 1000 or with node timing, unless include or exclude leave it out.";
  }
}
