// The foldable, searchable tree. Only unfolded rows are elements, so that a large graph stays quick.

const FIRST_ROWS = 40;
const MORE_ROWS = 1000;

class Tree {
  nodes = new Map();
  roots = [];
  folds = new Map(); // what the reader chose, by name: true for open
  searchFolds = new Map();
  selected = null;
  limit = MORE_ROWS;
  isRanked = false; // a flat list by self time, in place of the tree

  constructor(onChoose) {
    this.onChoose = onChoose;
    byId("search").oninput = () => {
      this.searchFolds.clear();
      this.limit = MORE_ROWS;
      this.draw();
    };
    byId("unfold").onclick = () => this.setOpen(this.nodes.values(), true);
    byId("fold").onclick = () => this.setOpen(this.nodes.values(), false);
    byId("slowest").onclick = () => {
      this.isRanked = !this.isRanked;
      byId("tree").scrollTop = 0;
      if (this.isRanked) this.draw();
      else this.select(this.nodes.get(this.selected));
    };
  }

  update(rows) {
    this.nodes = new Map(rows.map((row) => [row.node, { ...row, children: [], up: null }]));
    this.roots = [];
    for (const node of this.nodes.values()) {
      const parent = this.nodes.get(node.parent);
      node.up = parent && parent !== node && !ancestors(parent).includes(node) ? parent : null;
      (node.up?.children ?? this.roots).push(node);
    }
    for (const node of this.nodes.values()) {
      for (const above of ancestors(node)) {
        above.holdsAlarm ||= Boolean(node.alarms);
        above.holdsFinding ||= Boolean(node.findings);
      }
    }
    let [level, shown] = [this.roots, this.roots.length];
    for (let next; (next = level.flatMap((node) => node.children)).length; level = next) {
      if ((shown += next.length) > FIRST_ROWS && level !== this.roots) break;
      for (const node of level) node.startsOpen = true;
    }
    this.longest = rows.reduce((longest, row) => Math.max(longest, row.total_ns ?? 0), 0);
    this.largestShare = rows.reduce((largest, row) => Math.max(largest, row.share ?? 0), 0);
    byId("slowest").hidden = !this.largestShare;
    this.draw();
  }

  isOpen(node) {
    return this.query ? (this.searchFolds.get(node.node) ?? true) : (this.folds.get(node.node) ?? Boolean(node.startsOpen));
  }

  setOpen(nodes, isOpen) {
    for (const node of nodes) (this.query ? this.searchFolds : this.folds).set(node.node, isOpen);
    this.draw();
  }

  get query() {
    return byId("search").value.trim().toLowerCase();
  }

  select(node) {
    this.selected = node.node;
    this.isRanked &&= Boolean(node.calls);
    if (!this.search().kept.has(node)) byId("search").value = "";
    for (const above of ancestors(node)) for (const folds of [this.folds, this.searchFolds]) folds.set(above.node, true);
    const place = this.visible(this.search().kept).findIndex(([shown]) => shown === node);
    this.limit = Math.max(this.limit, place + FIRST_ROWS);
    this.draw();
    const [row, tree] = [byId("tree").querySelector("[aria-selected=true]"), byId("tree")];
    const offset = row.getBoundingClientRect().top - tree.getBoundingClientRect().top;
    if (offset < row.offsetHeight || offset > tree.clientHeight - row.offsetHeight) tree.scrollTop += offset - tree.clientHeight / 2;
  }

  search() {
    const parts = this.query.split("*");
    const matches = (text) => parts.reduce((at, part) => (at < 0 || (at = text.indexOf(part, at)) < 0 ? -1 : at + part.length), 0) >= 0;
    const found = [...this.nodes.values()].filter((node) => [node.node, node.op ?? ""].some((text) => matches(text.toLowerCase())));
    return { found: new Set(found), kept: new Set(this.isRanked ? found : found.flatMap((node) => [node, ...ancestors(node)])) };
  }

  visible(kept, nodes = this.roots, depth = 0) {
    if (this.isRanked) return [...kept].filter((node) => node.calls).sort((a, b) => b.share - a.share).map((node) => [node, 0]);
    const below = (node) => (this.isOpen(node) ? this.visible(kept, node.children, depth + 1) : []);
    return nodes.filter((node) => kept.has(node)).flatMap((node) => [[node, depth], ...below(node)]);
  }

  draw() {
    const { found, kept } = this.search();
    const visible = this.visible(kept);
    const rows = visible.slice(0, this.limit).map(([node, depth]) => this.row(node, depth, found.has(node), kept));
    const label = this.query ? `${count(found.size)} of ${count(this.nodes.size)} nodes match` : "Node";
    const head = make("div", { class: "row head" }, make("span", { class: "toggle" }), make("span", { class: "op" }, label));
    if (this.longest) head.append(this.isRanked ? "Mean self time, and share" : "Mean time, with children");
    byId("slowest").ariaPressed = byId("unfold").disabled = byId("fold").disabled = this.isRanked;
    const more = make("button", {}, `Show more of the other ${count(visible.length - rows.length)}`);
    more.onclick = () => {
      this.limit += MORE_ROWS;
      this.draw();
    };
    const focused = document.activeElement.dataset.node;
    byId("tree").replaceChildren(head, ...rows, ...(visible.length > rows.length ? [make("p", {}, more)] : []));
    (rows.find((row) => row.dataset.node === this.selected) ?? rows[0])?.setAttribute("tabindex", 0);
    rows.find((row) => row.dataset.node === focused)?.focus({ preventScroll: true });
  }

  row(node, depth, isFound, kept) {
    const isOpen = !this.isRanked && node.children.some((child) => kept.has(child)) ? this.isOpen(node) : null;
    const badge = (tone, text) => make("span", { class: `badge ${tone}` }, text);
    const name = this.isRanked ? node.node : shortName(node);
    const saysOp = name.replace(/^.*\/|#\d+$/g, "") === node.op;
    const [time_ns, part] = this.isRanked ? [node.self_ns, node.share / this.largestShare] : [node.total_ns, node.total_ns / this.longest];
    const toggle = make("span", { class: "toggle", style: `margin-left: ${14 * Math.min(depth, 12)}px` });
    const aria = { role: "treeitem", "aria-level": depth + 1, "aria-expanded": isOpen, "aria-selected": node.node === this.selected };
    const row = make(
      "div",
      { class: `row ${isFound ? "" : "context"} ${this.isRanked ? "ranked" : ""}`, "data-node": node.node, title: node.node, tabindex: -1, ...aria },
      toggle,
      make("bdi", { class: "name" }, name),
      node.alarms ? badge("alarm", "alarm") : isOpen === false && node.holdsAlarm && badge("alarm", "alarm inside"),
      node.findings ? badge("finding", "finding") : isOpen === false && node.holdsFinding && badge("finding", "finding inside"),
      make("bdi", { class: "op" }, node.kind === "parameter" ? "parameter" : !saysOp && node.op),
      make("span", { class: "shape" }, node.outputs && `[${node.outputs[0].shape.join(", ")}]`),
      this.longest && make("span", { class: "time" }, node.calls && duration(time_ns)),
      this.isRanked && make("span", { class: "share" }, `${(100 * node.share).toFixed(1)}%`),
      this.longest && make("span", { class: "bar" }, make("i", { style: `width: ${100 * part || 0}%` })),
    );
    row.onclick = ({ target }) => (target === toggle && isOpen !== null ? this.setOpen([node], !isOpen) : this.onChoose(node.node));
    row.onkeydown = (event) => {
      const action = {
        ArrowDown: () => row.nextSibling?.focus(),
        ArrowUp: () => row.previousSibling.focus(),
        ArrowRight: () => this.setOpen([node], true),
        ArrowLeft: () => this.setOpen([node], false),
        Enter: () => this.onChoose(node.node),
      }[event.key];
      if (action) event.preventDefault();
      action?.();
    };
    return row;
  }
}

function shortName({ node, up }) {
  const rest = up && node.startsWith(up.node) ? node.slice(up.node.length) : "";
  return /^[./]./.test(rest) ? rest.replace(/^\./, "") : node;
}

function ancestors(node) {
  return node.up ? [node.up, ...ancestors(node.up)] : [];
}
