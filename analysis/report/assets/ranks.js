// Each rank by itself, with the odd one marked.

const NAMED_RANKS = 8;
const middleOf = (numbers) => numbers.toSorted((a, b) => a - b)[(numbers.length - 1) >> 1];

// The rank that is far from all others, if there is one. Of two ranks, neither can be told to be the odd one.
function oddRank(allSeries, column) {
  if (allSeries.length < 3) return null;
  const byStep = Map.groupBy(allSeries.flatMap((series) => series.step.map((step, at) => [step, series[column][at]])), ([step]) => step);
  const usual = new Map([...byStep].map(([step, points]) => [step, middleOf(points.map(([, y]) => y).filter((y) => y !== null))]));
  const distance = (series) => {
    const gaps = series.step.map((step, at) => Math.abs(series[column][at] - usual.get(step)) / (Math.abs(usual.get(step)) + Math.abs(series[column][at]) || 1));
    return gaps.filter(Number.isFinite).reduce((sum, gap) => sum + gap, 0) / gaps.length;
  };
  const [farthest, next] = allSeries.map((series) => [distance(series), series.rank]).sort((a, b) => b[0] - a[0]);
  return farthest[0] > Math.max(3 * next[0], 0.1) ? farthest[1] : null;
}

// `blamed` is the rank that the run's first alarm, finding or failure names.
function rankChart(title, allSeries, column, blamed, format = {}) {
  const odd = oddRank(allSeries, column) ?? blamed;
  const isNamed = allSeries.length <= NAMED_RANKS;
  const lines = allSeries.map((series, at) => {
    if (series.rank === odd) return { label: `rank ${odd} (stands out)`, tone: "alarm", width: 2.5, series, y: series[column] };
    const label = isNamed ? `rank ${series.rank}` : at === Number(allSeries[0].rank === odd) ? "the other ranks" : undefined;
    return { label, tone: isNamed ? `line${at}` : "quiet", width: isNamed ? 1.5 : 0.75, isSilent: !isNamed, series, y: series[column] };
  });
  return { title, ...format, lines: lines.toSorted((a, b) => (a.tone === "alarm") - (b.tone === "alarm")) };
}

function drawRanks({ of_each_rank: allSeries, blamed_rank: blamed }) {
  byId("ranks").hidden = allSeries.length < 2;
  if (allSeries.length < 2) return;
  const kinds = { loss: ["Loss of each rank"], time: ["Step time of each rank", SECONDS], wait: ["Wait for data of each rank", SECONDS] };
  const present = Object.entries(kinds).filter(([column]) => allSeries.some((series) => series[column].some((y) => y !== null)));
  drawCharts(byId("rank-curves"), "each rank", present.map(([column, [title, format]]) => rankChart(title, allSeries, column, blamed, format)));
}

function rankChartsOf(histories, blamed) {
  const titles = { "values forward": "Output rms", "values backward": "Gradient rms", "timings forward": "Forward self time", "timings backward": "Backward self time" };
  const groups = Map.groupBy(histories, (series) => `${series.table} ${series.phase}`);
  const present = Object.entries(titles).filter(([key]) => groups.has(key));
  return present.map(([key, title]) => rankChart(`${title} of each rank`, groups.get(key), "y", blamed, key.startsWith("timings") ? SECONDS : {}));
}
