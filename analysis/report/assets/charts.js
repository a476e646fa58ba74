// Charts over steps. Plotly reads markup in its labels, so no user's text is handed to it.

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

const SECONDS = { unit: "s", format: ".3~s", fromZero: true };
const BYTES = { unit: "B", format: ".3~s", fromZero: true };

// A line is {label, tone, series, y}. A user's name for it goes into `caption`, which only the legend shows.
// With `low` and `high` in place of `y` it is a band.
function traces({ label, tone, width = 1.5, isSilent, isMinimum, series, y, low, high }, hovertemplate) {
  const shared = { x: series.step, mode: "lines" };
  if (y) {
    const mode = y.filter((number) => number !== null).length < 25 ? "lines+markers" : "lines";
    const style = { line: { color: color(tone), width }, marker: { size: 4 } };
    return [{ ...shared, ...style, y, mode, name: label, ...(isSilent ? { hoverinfo: "skip" } : { hovertemplate }) }];
  }
  const edge = { ...shared, line: { color: `${color(tone)}66`, width: 0.75 } }; // or a narrow spike would not show
  return [
    { ...edge, y: low, ...(isMinimum ? { name: "least", hovertemplate } : { hoverinfo: "skip" }) },
    { ...edge, y: high, name: "most", hovertemplate, fill: "tonexty", fillcolor: `${color(tone)}2b` },
  ];
}

// The part of a line that the zoom shows, so that the y axis fits that part. A line needs two points.
function withinZoom(line) {
  const [from, to] = view.zoom ?? [-Infinity, Infinity];
  const { step } = line.series;
  let [first, end] = [step.filter((x) => x < from).length, step.filter((x) => x <= to).length];
  if (end - first < 2) [first, end] = [Math.max(first - 1, 0), end + 1];
  const cut = (numbers) => numbers?.slice(first, end);
  const isMinimum = line.low === line.series.min;
  return { ...line, isMinimum, series: { step: cut(step) }, y: cut(line.y), low: cut(line.low), high: cut(line.high) };
}

function markers(steps, name, tone, symbol, height) {
  const style = { mode: "markers", marker: { color: color(tone), symbol, size: 7 }, cliponaxis: false };
  return { ...style, x: steps, y: steps.map(() => height), yaxis: "y2", hovertemplate: `${name}<extra></extra>` };
}

// Logarithmic where one spike, or a fall through many orders, would flatten the rest.
function yAxis({ lines, unit, format, fromZero }) {
  const numbers = lines.flatMap((line) => line.y ?? [...line.low, ...line.high]).filter((number) => number !== null);
  const [least, middle, most] = [0, numbers.length >> 1, -1].map((at) => numbers.sort((a, b) => a - b).at(at));
  const axis = { visible: numbers.length > 0, fixedrange: true, ticklabelstandoff: 5, ticksuffix: unit };
  if (least > 0 && (most > 15 * middle || middle > 1000 * least)) {
    const [low, high] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
    const stride = Math.ceil((high - low) / 6);
    const powers = Array.from({ length: 8 }, (_, at) => low + at * stride);
    const tickvals = powers.flatMap((power) => (high - low < 4 ? [1, 3] : [1]).map((digit) => Number(`${digit}e${power}`)));
    return { ...axis, type: "log", tickvals, tickformat: format ?? ".4~g" };
  }
  // Plotly would draw a constant such as a learning rate from -1 to 1, where it looks like 0.
  const rangemode = fromZero || (least && most - least < Math.abs(least) / 50 && (format || least === most)) ? "tozero" : "normal";
  if (least && least === most) Object.assign(axis, { range: [0, 2 * least].sort((a, b) => a - b) });
  return { ...axis, type: "linear", rangemode, nticks: 5, tickformat: format, exponentformat: "e", minexponent: 4 };
}

// The charts of one subject share their steps, so that a spike in one stands over its trace in the next.
function xAxis(charts, unit) {
  const { zoom } = view;
  const ends = ({ series }) => [series.step[0], series.step.at(-1)];
  const steps = charts.flatMap(({ lines, marks }) => [...lines.flatMap(ends), ...Object.values(marks).flat()]);
  const [first, last] = zoom ?? [Math.min(...steps), Math.max(...steps)];
  const room = zoom ? 0 : Math.max((last - first) / 50, 0.2);
  const labels = { tickformat: ",d", tickprefix: `${unit} `, showtickprefix: "first", ticklabelstandoff: 4 };
  const ticks = last - first < 6 ? { dtick: 1 } : { nticks: 6 };
  return { ...labels, ...ticks, range: [first - room, last + room], showgrid: false, showline: true };
}

function markedSteps({ alarms = [], findings = [] }) {
  const steps = (rows) => [...new Set(rows.map((row) => row.step))].filter(Number.isInteger);
  return { alarm: steps(alarms), finding: steps(findings).filter((step) => !steps(alarms).includes(step)) };
}

function legend({ lines, marks }, faults) {
  const key = (sign, label) => make("span", {}, sign, label);
  const sign = (text, tone) => make("span", { style: `color: var(--${tone})` }, text);
  const swatch = ({ tone, y }) => make("i", { class: y ? null : "band", style: `background: var(--${tone})` });
  const labelled = lines.filter((line) => line.label && (lines.length > 1 || line.caption || line.label === line.tone));
  const keys = labelled.map((line) => key(swatch(line), line.caption ?? line.label));
  if (faults.length) keys.push(key(sign("✕ ", "alarm"), "NaN or Inf"));
  for (const [tone, steps] of Object.entries(marks)) if (steps.length) keys.push(key(sign("▼ ", tone), tone === "chosen" ? `step ${count(steps[0])}` : tone));
  return keys;
}

function drawChart(figure, chart, xaxis) {
  const { title, marks, unit = "", format = ".4~g" } = chart;
  const lines = chart.lines.map(withinZoom);
  const faults = [chart.faults ?? []].flat().flatMap((series) => series.step.filter((_, at) => series.faults[at]));
  const data = lines.flatMap((line) => traces(line, `%{y:${format}}${unit}`));
  data.push(markers(faults, "NaN or Inf", "alarm", "x", 0.96));
  data.push(...Object.entries(marks).map(([tone, steps]) => markers(steps, tone, tone, "triangle-down", 1.04)));
  const axis = { gridcolor: color("line"), linecolor: color("line"), zeroline: false, automargin: true };
  const upright = { type: "line", yref: "paper", y0: 0, y1: 1, layer: "below" };
  const rule = (tone, x) => ({ ...upright, x0: x, x1: x, line: { color: color(tone), width: 1, dash: "dot" } });
  const layout = {
    margin: { l: 68, r: 10, t: 12, b: 26 },
    font: { family: "system-ui, sans-serif", size: 11, color: color("quiet") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: color("panel"), bordercolor: color("line"), font: { color: color("text") } },
    xaxis: { ...axis, ...structuredClone(xaxis) },
    yaxis: { ...axis, ...yAxis({ ...chart, lines, fromZero: chart.fromZero && !view.zoom }) },
    yaxis2: { overlaying: "y", range: [0, 1.05], visible: false, fixedrange: true },
    shapes: Object.entries(marks).flatMap(([tone, steps]) => steps.map((step) => rule(tone, step))),
  };
  const heading = make("b", {}, layout.yaxis.type === "log" ? `${title} (log scale)` : title);
  figure.firstChild.replaceChildren(heading, ...legend(chart, faults));
  Plotly.react(figure.lastChild, data, layout, { displayModeBar: false, responsive: true, showTips: false, doubleClick: false });
}

// A drag across one chart zooms all of the page. The zoom lasts until a double click.
function linkZoom(plot) {
  plot.on("plotly_relayout", (change) => "xaxis.range[0]" in change && view.setZoom([0, 1].map((end) => change[`xaxis.range[${end}]`])));
  plot.on("plotly_doubleclick", () => view.setZoom(null));
}

// Keeps the figures that `holder` has for the same `subject`, and draws into them.
function drawCharts(holder, subject, given, unit = "step") {
  const charts = given.map((chart) => ({ marks: {}, ...chart }));
  const old = new Map([...holder.children].map((figure) => [figure.dataset.key, figure]));
  const figures = charts.map(({ title }) => {
    const key = `${title} of ${subject}`;
    return old.get(key) ?? make("figure", { "data-key": key }, make("figcaption", {}), make("div", { class: "chart" }));
  });
  for (const figure of old.values()) if (!figures.includes(figure)) Plotly.purge(figure.lastChild);
  if (figures.length !== old.size || figures.some((figure, at) => holder.children[at] !== figure)) {
    holder.replaceChildren(...figures);
    for (const figure of figures) if (old.has(figure.dataset.key)) Plotly.Plots.resize(figure.lastChild);
  }
  const xaxis = xAxis(charts, unit);
  figures.forEach((figure, at) => {
    drawChart(figure, charts[at], xaxis);
    if (!old.has(figure.dataset.key)) linkZoom(figure.lastChild);
  });
}

// What a point stands for, if that is more than one measurement.
function coverage(allSeries, ranks) {
  const width = Math.max(1, ...allSeries.map((series) => series.width));
  const parts = [width > 1 && `up to ${count(width)} steps`, ranks > 1 && `${count(ranks)} ranks`].filter(Boolean);
  return parts.length && allSeries.length ? `A point covers ${parts.join(" of ")}` : "";
}
