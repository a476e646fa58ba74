// Charts over steps. Plotly reads markup in its labels, so no user's text is handed to it.

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// A line is {label, tone, series, y}; with `low` and `high` in place of `y` it is a band.
function traces({ label, tone, series, y, low, high, dash }, format) {
  const shared = { x: series.step, hovertemplate: format, mode: "lines" };
  if (y) {
    const mode = y.filter((number) => number !== null).length < 25 ? "lines+markers" : "lines";
    return [{ ...shared, y, mode, name: label, line: { color: color(tone), width: 1.5, dash }, marker: { size: 4 } }];
  }
  const edge = { ...shared, line: { color: color(tone), width: 0 } };
  return [
    { ...edge, y: low, name: "least", hoverinfo: low === series.min ? "all" : "skip", hovertemplate: low === series.min ? format : null },
    { ...edge, y: high, name: "most", fill: "tonexty", fillcolor: `${color(tone)}33` },
  ];
}

// Logarithmic where one spike, or a fall through many orders, would flatten the rest.
function scaleOf(lines) {
  const numbers = lines.flatMap((line) => line.y ?? [...line.low, ...line.high]).filter((number) => number !== null);
  const sizes = numbers.filter((number) => number > 0).sort((a, b) => a - b);
  const middle = sizes[sizes.length >> 1];
  const isSpread = sizes.at(-1) > 15 * middle || middle > 1000 * sizes[0];
  return { isLog: isSpread && sizes.length === numbers.length, isEmpty: !numbers.length };
}

function markers(steps, name, symbol, height) {
  const marker = { color: color("alarm"), symbol, size: 7 };
  return { x: steps, y: steps.map(() => height), yaxis: "y2", mode: "markers", marker, hovertemplate: `${name}<extra></extra>`, cliponaxis: false };
}

function drawChart(figure, { title, lines, unit = "", format, alarms = [] }) {
  const { isLog, isEmpty } = scaleOf(lines);
  const steps = lines.flatMap(({ series }) => [series.step[0], series.step.at(-1)]).concat(alarms);
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  const faults = [...new Set(lines.flatMap(({ series }) => series.step.filter((_, at) => series.faults?.[at])))];
  const numbers = format ?? (unit ? ".3~s" : ".4~g");
  const data = lines.flatMap((line) => traces(line, `%{y:${numbers}}${unit}`));
  data.push(markers(faults, "NaN or Inf", "x", 0.96), markers(alarms, "alarm", "triangle-down", 1.04));

  const key = (sign, label) => make("span", {}, sign, label);
  const sign = (text) => make("span", { style: "color: var(--alarm)" }, text);
  const swatch = ({ tone, y }) => make("i", { class: y ? null : "band", style: `background: var(--${tone})` });
  const keys = lines.filter((line) => line.label && lines.length > 1).map((line) => key(swatch(line), line.label));
  if (faults.length) keys.push(key(sign("✕ "), "NaN or Inf"));
  if (alarms.length) keys.push(key(sign("▼ "), "alarm"));
  figure.firstChild.replaceChildren(make("b", {}, title + (isLog ? " (log scale)" : "")), ...keys);

  const axis = { gridcolor: color("line"), linecolor: color("line"), zeroline: false, automargin: true };
  const room = Math.max((last - first) / 50, 0.2);
  const ticks = last - first < 6 ? { dtick: 1 } : { nticks: 6 };
  const layout = {
    uirevision: figure.dataset.key, // keeps the reader's zoom while rows arrive
    margin: { l: 52, r: 10, t: 12, b: 24 },
    font: { family: "system-ui, sans-serif", size: 11, color: color("quiet") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: color("panel"), bordercolor: color("line"), font: { color: color("text") } },
    xaxis: { ...axis, ...ticks, range: [first - room, last + room], showgrid: false, showline: true, tickformat: ",d", tickprefix: "step ", showtickprefix: "first" },
    yaxis: { ...axis, visible: !isEmpty, type: isLog ? "log" : "linear", nticks: 5, fixedrange: true, ticksuffix: unit, rangemode: unit || format ? "tozero" : "normal" },
    yaxis2: { overlaying: "y", range: [0, 1.05], visible: false, fixedrange: true },
    shapes: alarms.map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: color("alarm"), width: 1, dash: "dot" } })),
  };
  Object.assign(layout.yaxis, unit || format ? { tickformat: format ?? "~s" } : { exponentformat: "e", minexponent: 4 }, isLog && { minorloglabels: "complete" });
  Plotly.react(figure.lastChild, data, layout, { displayModeBar: false, responsive: true, showTips: false });
}

// Keeps the figures that `holder` has for the same `subject`, and draws into them.
function drawCharts(holder, subject, charts) {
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
  charts.forEach((chart, at) => drawChart(figures[at], chart));
}

// What a point stands for, if that is more than one measurement.
function coverage(allSeries, ranks) {
  const width = Math.max(1, ...allSeries.map((series) => series.width));
  const parts = [width > 1 && `up to ${count(width)} steps`, ranks > 1 && `all ${count(ranks)} ranks`].filter(Boolean);
  return parts.length && allSeries.length ? `A point covers ${parts.join(" of ")}` : "";
}

function drawCurves({ curves, alarms, ranks }) {
  const kinds = { loss: { title: "Loss" }, time: { title: "Step time", unit: "s" }, memory: { title: "Process memory", unit: "B" } };
  const shown = Object.entries(curves).filter(([, series]) => series.step.length > 1);
  const charts = shown.map(([name, series]) => {
    const band = { tone: "forward", series, low: series.min, high: series.max };
    const lines = [{ label: "median", tone: "forward", series, y: series.median }];
    if (series.width > 1 || ranks > 1) lines.unshift({ ...band, label: "range" });
    return { ...kinds[name], lines, alarms: name === "loss" ? alarms.map((alarm) => alarm.step) : [] };
  });
  byId("course").hidden = !charts.length;
  drawCharts(byId("curves"), "the run", charts);
  const covered = coverage(shown.map(([, series]) => series), ranks);
  byId("curves-note").textContent = `${covered && `${covered}. `}Drag across a chart to zoom in, and double-click to go back.`;
}
