// The list of runs. Only the rows that have changed are replaced, so the filter, the order and the ticks stay.

const body = byId("runs");
const headers = [...document.querySelectorAll("th")];
const ticked = new Set();
let order = { column: 3, sign: -1 };

function arrange() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const key = (row) => row.cells[order.column]?.dataset.order ?? row.cells[order.column]?.textContent ?? "";
  const rows = [...body.rows].sort((a, b) => order.sign * key(a).localeCompare(key(b), "en", { numeric: order.column !== 3 }));
  if (rows.some((row, at) => body.rows[at] !== row)) body.append(...rows);
  for (const row of rows) {
    row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
    for (const box of row.querySelectorAll("input")) box.checked = ticked.has(row.dataset.id);
  }
  headers.forEach((header, at) => (header.ariaSort = at === order.column ? (order.sign > 0 ? "ascending" : "descending") : null));
  byId("compare").disabled = ticked.size < 2;
  byId("list").hidden = !rows.length;
  byId("empty").hidden = rows.length > 0;
}

function update(html) {
  const fresh = make("tbody", {});
  fresh.innerHTML = html; // escaped by the template
  const old = new Map([...body.rows].map((row) => [row.dataset.id, row]));
  for (const row of [...fresh.rows]) {
    const known = old.get(row.dataset.id);
    old.delete(row.dataset.id);
    if (!known) body.append(row);
    else if (known.innerHTML !== row.innerHTML) known.replaceChildren(...row.children);
  }
  for (const [id, row] of old) ticked.delete(id), row.remove();
  arrange();
}

async function poll() {
  const began = performance.now();
  try {
    if (!document.hidden) {
      const html = await ask("/rows", 60_000);
      await pointerIsUp();
      update(html);
    }
    complain(null);
  } catch (error) {
    complain(error);
  }
  setTimeout(poll, Math.max(2000, 10 * (performance.now() - began)));
}

headers.forEach((header, column) => {
  header.firstElementChild.onclick = () => {
    order = { column, sign: column === order.column ? -order.sign : column < 3 || column === 4 ? 1 : -1 };
    arrange();
  };
});
byId("filter").oninput = arrange;
body.onchange = ({ target }) => {
  ticked[target.checked ? "add" : "delete"](target.closest("tr").dataset.id);
  arrange();
};
byId("compare").onclick = () => location.assign(`/compare?${new URLSearchParams([...ticked].map((id) => ["run", id]))}`);
arrange();
setTimeout(poll, 2000);
