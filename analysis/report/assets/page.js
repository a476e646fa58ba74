// Shows a run: from the data packed into the page, or else from the collector.

const PATIENCE_MS = 300_000; // for a whole run, or all of one node's rows

let run;
let shownNode = { name: null, history: [], ranks: null };
const tail = new Tail();
const detail = new Detail(() => loadRanks().catch(complain));
const tree = new Tree((name) => choose(name, null));
const heatMap = new HeatMap((name, step) => {
  choose(name, step);
  byId("nodes").scrollIntoView();
});

function choose(node, step) {
  view.set({ node, step });
  byId("missing").hidden = true;
  showNode(node).catch(complain);
}

// The name and the facts come at once, and never with the charts of the node before.
async function showNode(name) {
  tree.select(tree.nodes.get(name));
  if (name !== shownNode.name) {
    shownNode = { name, history: null, ranks: null };
    tail.forget(["values", "timings"]);
  }
  drawNode();
  await loadHistory();
}

async function historyOf(name, packed, path) {
  return run[packed]?.filter((series) => series.node === name) ?? JSON.parse(await ask(`${path}?node=${encodeURIComponent(name)}`, PATIENCE_MS));
}

async function loadHistory() {
  const wanted = shownNode;
  wanted.isLoading = true;
  try {
    wanted.history = await historyOf(wanted.name, "histories", "history");
  } finally {
    wanted.isLoading = false;
  }
  await loadRanks();
}

async function loadRanks() {
  const wanted = shownNode;
  if (detail.isByRank) wanted.ranks = await historyOf(wanted.name, "rank_histories", "ranks");
  await pointerIsUp();
  drawNode();
}

function drawNode() {
  const node = tree.nodes.get(shownNode.name);
  if (node) detail.show(node, shownNode.history && historyWithTail(shownNode.history, tail, node.is_mask), shownNode.ranks, run);
}

function drawRun() {
  const whole = withTail(run, tail);
  drawCurves(whole);
  drawScalars(whole);
  drawRanks(whole);
  drawNode();
}

const shownSections = new Map();

function showSections(sections) {
  for (const [id, html] of Object.entries(sections)) {
    if (html === shownSections.get(id)) continue;
    shownSections.set(id, html);
    const opened = [...byId(id).querySelectorAll("details[open]")].map((details) => details.id);
    byId(id).innerHTML = html; // escaped by the template
    for (const details of byId(id).querySelectorAll("details")) details.open = opened.includes(details.id);
  }
}

async function show(next) {
  run = next;
  drawRun();
  heatMap.update(run.heat);
  byId("nodes").hidden = !run.nodes.length;
  tree.update(run.nodes);
  document.querySelector("main").ariaBusy = false;
  if (tree.nodes.has(view.node) && view.node !== shownNode.name) return follow();
  sayIfMissing();
  if (tree.nodes.has(shownNode.name)) await loadHistory();
  else if (run.nodes.length) await showNode((run.nodes.find((node) => node.alarms) ?? tree.roots[0]).node);
}

function sayIfMissing() {
  byId("missing").hidden = view.node === null || tree.nodes.has(view.node);
  byId("missing").textContent = `This run has no node “${view.node}”${run.state === "live" ? " so far" : ""}.`;
}

async function follow() {
  sayIfMissing();
  if (!tree.nodes.has(view.node)) return;
  const loaded = showNode(view.node);
  byId("nodes").scrollIntoView();
  await loaded;
}

view.onChange = () => {
  drawRun();
  heatMap.draw();
};
document.querySelector("main").ariaBusy = true;
document.head.append(make("script", {}, await unpack("library")));
addEventListener("hashchange", () => run && (view.onChange(), follow().catch(complain)));
addEventListener("click", (event) => {
  const node = new URLSearchParams(event.target.closest?.("a[href^='#node=']")?.hash.slice(1)).get("node");
  if (node === null || !run || event.ctrlKey || event.metaKey) return;
  event.preventDefault(); // the link would drop the zoom
  view.set({ node, step: null });
  follow().catch(complain);
});
matchMedia("(prefers-color-scheme: dark)").onchange = () => run && view.onChange();
if (byId("data")) await show(JSON.parse(await unpack("data")));
else new Live().start();
