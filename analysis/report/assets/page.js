// Starts the page: from the data packed into it, or else from the collector, again and again.

const LIVE_MS = 2000;
const ENDED_MS = 10000;

async function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function ask(path) {
  const response = await fetch(path).catch(() => Promise.reject(new Error("the collector does not answer")));
  const text = await response.text();
  if (response.ok) return text;
  throw new Error(new DOMParser().parseFromString(text, "text/html").getElementById("trouble").textContent);
}

function complain(error) {
  byId("trouble").hidden = !error;
  byId("trouble").textContent = error ? `This page is out of date: ${error.message}` : "";
}

let run;
const wanted = () => new URLSearchParams(location.hash.slice(1)).get("node");
const detail = new Detail();
const tree = new Tree((name) => {
  history.replaceState(null, "", `#node=${encodeURIComponent(name)}`);
  showNode(name).catch(complain);
});

async function showNode(name) {
  tree.select(tree.nodes.get(name));
  await showHistory();
}

async function showHistory() {
  const name = tree.selected;
  const found = run.histories?.filter((series) => series.node === name) ?? JSON.parse(await ask(`history?node=${encodeURIComponent(name)}`));
  if (name === tree.selected) detail.show(tree.nodes.get(name), found, run.ranks);
}

async function show(next) {
  for (const [id, html] of Object.entries(next.sections ?? {})) {
    if (html === run?.sections[id]) continue;
    const opened = [...byId(id).querySelectorAll("details[open]")].map((details) => details.id);
    byId(id).innerHTML = html; // escaped by the template
    for (const details of byId(id).querySelectorAll("details")) details.open = opened.includes(details.id);
  }
  run = next;
  drawCurves(run);
  byId("nodes").hidden = !run.nodes.length;
  tree.update(run.nodes);
  if (tree.nodes.has(tree.selected)) await showHistory();
  else if (tree.nodes.has(wanted())) await follow();
  else if (run.nodes.length) await showNode((run.nodes.find((node) => node.alarms) ?? tree.roots[0]).node);
}

async function follow() {
  if (!tree.nodes.has(wanted())) return;
  await showNode(wanted());
  byId("nodes").scrollIntoView();
}

// A run that is slow to read is asked for less often, so that watching it takes a small share of the machine.
async function poll(last) {
  const began = performance.now();
  try {
    if (!document.hidden || !run) {
      const text = await ask("data");
      if (text !== last) await show(JSON.parse(text));
      last = text;
      complain(null);
    }
  } catch (error) {
    complain(error);
  }
  setTimeout(poll, Math.max(run?.state === "finished" ? ENDED_MS : LIVE_MS, 4 * (performance.now() - began)), last);
}

document.querySelector("main").ariaBusy = true;
document.head.append(make("script", {}, await unpack("library")));
addEventListener("hashchange", () => follow().catch(complain));
addEventListener("click", ({ target }) => target.href === location.href && follow().catch(complain));
matchMedia("(prefers-color-scheme: dark)").onchange = () => show(run).catch(complain);
await (byId("data") ? show(JSON.parse(await unpack("data"))) : poll());
document.querySelector("main").ariaBusy = false;
