// Draws the curves of several runs together.

document.head.append(make("script", {}, await unpack("library")));
const compared = JSON.parse(await unpack("data"));

view.onChange = () => {
  const charts = compared.charts.map(({ title, unit, lines }) => ({
    title,
    ...(unit ? SECONDS : {}),
    lines: lines.map((series) => ({ label: `run ${series.run + 1}`, caption: compared.names[series.run], tone: `line${series.run}`, series, y: series.median })),
  }));
  drawCharts(byId("curves"), "the runs", charts, "update");
};
view.onChange();
