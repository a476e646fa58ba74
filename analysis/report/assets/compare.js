// Draws the curves of several runs together.

document.head.append(make("script", {}, await unpack("library")));
const compared = JSON.parse(await unpack("data"));

view.onChange = () => {
  const charts = compared.charts.map(({ title, unit, lines }) => ({
    title,
    ...(unit ? SECONDS : {}),
    faults: lines,
    // Earlier runs are drawn wider, so that equal curves do not hide each other.
    lines: lines.map((series, at) => ({ label: `run ${series.run + 1}`, caption: compared.names[series.run], tone: `line${series.run}`, width: 1.5 + (lines.length - 1 - at) * 0.7, series, y: series.median })),
  }));
  drawCharts(byId("curves"), "the runs", charts, "update");
};
view.onChange();
