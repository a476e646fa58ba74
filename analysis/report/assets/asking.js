// Getting a page's data: from what is packed into it, or from the collector.

async function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function ask(path, patience_ms) {
  let response, text;
  try {
    response = await fetch(path, { signal: AbortSignal.timeout(patience_ms) });
    text = await response.text();
  } catch {
    throw new Error("the collector does not answer");
  }
  if (response.ok) return text;
  throw new Error(new DOMParser().parseFromString(text, "text/html").getElementById("trouble").textContent);
}

function complain(error) {
  byId("trouble").hidden = !error;
  byId("trouble").textContent = error ? `This page is out of date: ${error.message}` : "";
}

// A click is lost if its element is replaced, or moved, between the press and the release. So updates wait for this.
let release = Promise.resolve();
const pointerIsUp = () => release;
addEventListener("pointerdown", () => {
  release = new Promise((resolve) => {
    for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => setTimeout(resolve), { once: true });
    setTimeout(resolve, 10_000); // a context menu takes the release
  });
}, true);
