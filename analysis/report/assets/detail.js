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
    "In float16": node.in_float16?.join("\n"),
    Mask: node.is_mask && "Its output has Inf that does no harm, as an attention mask has.",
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
  const of = (table) => history.filter((series) => series.table === table).sort((a, b) => b.phase?.localeCompare(a.phase));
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
  for (const series of of("updates")) charts.push({ title: "Update ratio", lines: [{ label: "ratio", tone: "forward", series, y: series.ratio }] });
  const sizes = of("histograms").filter((series) => series.output === output);
  const bands = sizes.map((series) => ({ tone: series.phase, series, low: series.low, high: series.high }));
  if (sizes.length) charts.push({ title: "Sizes of the values: the commonest, and their range", lines: [...bands, ...byPhase(sizes, "commonest")] });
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
  return charts;
}

class Detail {
  head = make("div", { class: "head" });
  choice = make("select", { "aria-label": "Output" });
  byRank = make("button", { title: "Draw a line for each rank" }, "By rank");
  charts = make("div", {});
  note = make("p", { class: "quiet" });

  constructor(onByRank) {
    byId("detail").append(this.head, make("div", { class: "choices" }, this.choice, this.byRank), this.charts, this.note);
    this.byRank.onclick = () => {
      this.byRank.ariaPressed = !this.isByRank;
      onByRank();
    };
  }

  get isByRank() {
    return this.byRank.ariaPressed === "true";
  }

  // `history` and `ofRanks` are null while they are on their way.
  show(node, history, ofRanks, run) {
    const outputs = [...new Set((history ?? []).map((series) => series.output))].filter(Number.isInteger).sort((a, b) => a - b);
    if (this.name !== node.node || this.choice.length !== outputs.length) {
      this.choice.replaceChildren(...outputs.map((output) => new Option(`Output ${output}`, output)));
    }
    if (this.node !== node) this.head.replaceChildren(make("h3", {}, node.node), ...nodeMarks(node), nodeFacts(node));
    [this.name, this.node] = [node.node, node];
    this.choice.hidden = outputs.length < 2 || this.isByRank;
    this.byRank.hidden = run.ranks < 2;
    this.choice.onchange = () => this.show(node, history, ofRanks, run);
    const output = Number(this.choice.value);
    const shown = this.isByRank ? ofRanks : history;
    const charts = this.isByRank ? rankChartsOf(shown ?? [], run.blamed_rank) : nodeCharts(node, shown ?? [], output, run.ranks);
    const marks = { ...markedSteps(node), chosen: view.step === null ? [] : [view.step] };
    drawCharts(this.charts, `${node.node} ${output}`, charts.map((chart) => ({ ...chart, marks })));
    const covered = coverage(shown ?? [], this.isByRank ? 1 : run.ranks);
    if (shown === null) this.note.textContent = "Its history has not come yet.";
    else if (shown.length) this.note.textContent = covered && `${covered}: their largest rms, their mean time and share of zeros, and their extremes as a band.`;
    else this.note.textContent = "This node has no history. It gets one at level 1000 or with node timing, unless include or exclude leave it out.";
  }
}
