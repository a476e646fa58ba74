// The charts of the whole run: its losses, its step times, its memory and its scalars.

const FIRST_SCALARS = 6;
const isCurve = (series) => series.step.length > 1;

// One series gets a band for its range. Several get a colour each.
function curveLines(allSeries, ranks) {
  if (allSeries.length > 1) {
    return allSeries.map((series, at) => ({ label: `line ${at + 1}`, caption: series.name, tone: `line${at % 8}`, series, y: series.median }));
  }
  const [series] = allSeries;
  const band = { label: "range", tone: "forward", series, low: series.min, high: series.max };
  return [...(series.width > 1 || ranks > 1 ? [band] : []), { label: "median", tone: "forward", series, y: series.median }];
}

function drawCurves({ curves, alarms, findings, ranks }) {
  const kinds = {
    loss: { title: "Loss" },
    time: { title: "Step time", ...SECONDS },
    memory: { title: "Process memory", ...BYTES },
  };
  const shown = curves.filter(isCurve).sort((a, b) => (b.name === "training") - (a.name === "training"));
  const groups = Map.groupBy(shown, (series) => series.chart);
  const charts = Object.entries(kinds)
    .filter(([name]) => groups.has(name))
    .map(([name, kind]) => ({ lines: curveLines(groups.get(name), ranks), faults: groups.get(name), marks: markedSteps({ alarms, findings }), ...kind }));
  byId("course").hidden = !charts.length;
  drawCharts(byId("curves"), "the run", charts);
  const covered = coverage(shown, ranks);
  byId("curves-note").textContent = `${covered && `${covered}. `}Drag across a chart to zoom in, and double-click to go back.`;
}

function drawScalars({ scalars, ranks }) {
  const more = byId("more-scalars");
  const shown = more.ariaPressed === "true" ? scalars : scalars.slice(0, FIRST_SCALARS);
  byId("scalars").hidden = !scalars.length;
  more.hidden = scalars.length <= FIRST_SCALARS;
  more.textContent = `Show all ${scalars.length}`;
  more.onclick = () => {
    more.ariaPressed = more.ariaPressed !== "true";
    view.onChange();
  };
  drawCharts(byId("scalar-curves"), "the scalars", shown.map((series) => ({ title: series.name, lines: curveLines([series], ranks), faults: series })));
}
