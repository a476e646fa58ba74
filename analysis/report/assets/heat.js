// The heat map of layers against steps. It is a canvas, and the layers' names beside it are text nodes.

const MAPS = {
  gradient: { title: "Gradient size", means: "the rms of the gradient of each layer's output" },
  output: { title: "Output size", means: "the rms of each layer's output" },
  update: { title: "Update ratio", means: "the size of each update as a share of the layer's weight" },
  time: { title: "Time", means: "each layer's self time, forward and backward", format: (seconds) => duration(seconds * 1e9) },
};
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const BLUE_TO_RED = [[33, 102, 172], [146, 197, 222], [240, 240, 240], [244, 165, 130], [178, 24, 43]];
const BAD = -1;
const BAD_COLOR = "#ff4fa3";
const MAP_HEIGHT = 420;
const brief = (number) => (number >= 1e-3 && number < 1e4 ? String(Number(number.toPrecision(2))) : number.toExponential(1).replace(".0", ""));

function shade(colors, share) {
  const place = Math.min(Math.max(share, 0), 1) * (colors.length - 1);
  const [low, high] = [colors[Math.floor(place)], colors[Math.ceil(place)]];
  return `rgb(${low.map((part, at) => part + (high[at] - part) * (place % 1)).join(" ")})`;
}

class HeatMap {
  constructor(onChoose) {
    byId("heat-choice").onchange = byId("heat-relative").onchange = () => this.draw();
    const canvas = byId("heat-cells");
    canvas.onpointermove = (event) => (byId("heat-cell").textContent = this.describe(this.cellAt(event)));
    canvas.onpointerleave = () => (byId("heat-cell").textContent = this.describe(null));
    canvas.onclick = (event) => {
      const { layer, step } = this.cellAt(event);
      onChoose(layer.name, step);
    };
  }

  update(heat) {
    this.heat = heat;
    const names = Object.keys(MAPS).filter((name) => heat.maps[name]);
    const choice = byId("heat-choice");
    if (names.join() !== [...choice.options].map((option) => option.value).join()) {
      const chosen = choice.value;
      choice.replaceChildren(...names.map((name) => new Option(MAPS[name].title, name, false, name === chosen)));
    }
    byId("heat").hidden = !names.length;
    this.draw();
  }

  draw() {
    const map = this.heat?.maps[byId("heat-choice").value];
    if (!map) return;
    const [from, to] = view.zoom ?? [-Infinity, Infinity];
    const inside = map.step.flatMap((step, at) => (step + map.width - 1 >= from && step <= to ? [at] : []));
    this.map = map;
    this.columns = inside.length ? inside : map.step.map((_, at) => at);
    this.layers = this.heat.layers.map((name, at) => ({ name, cells: map.rows[at] })).filter((layer) => layer.cells);
    const isRelative = byId("heat-relative").checked;
    const shown = this.layers.map(({ cells }) => {
      const first = cells.filter((cell) => cell > 0).slice(0, 3).sort((a, b) => a - b);
      return this.columns.map((at) => (isRelative && cells[at] > 0 ? cells[at] / first[first.length >> 1] : cells[at]));
    });
    const powers = shown.flat().filter((cell) => cell > 0).map(Math.log10).sort((a, b) => a - b);
    let [low, high] = [powers[Math.floor(powers.length / 200)] ?? 0, powers.at(-1) ?? 0];
    high = isRelative ? Math.max(high, -low, 0.3) : Math.max(high, low + 0.3);
    if (isRelative) low = -high;
    const colors = isRelative ? BLUE_TO_RED : VIRIDIS;
    this.paint(shown, (cell) => (cell === BAD ? BAD_COLOR : shade(colors, (Math.log10(cell) - low) / (high - low))));
    this.label();
    const format = isRelative ? (factor) => `×${brief(factor)}` : (MAPS[byId("heat-choice").value].format ?? brief);
    const bar = make("i", { class: "scale", style: `background: linear-gradient(to right, ${colors.map((rgb) => `rgb(${rgb})`)})` });
    const bad = shown.flat().includes(BAD) && make("span", {}, make("i", { class: "swatch", style: `background: ${BAD_COLOR}` }), "NaN or Inf");
    byId("heat-scale").replaceChildren(format(10 ** low), bar, format(10 ** high), bad || "");
    byId("heat-cell").textContent = this.describe(null);
  }

  paint(shown, colorOf) {
    const canvas = byId("heat-cells");
    [canvas.width, canvas.height] = [this.columns.length, this.layers.length];
    canvas.style.height = `${Math.min(MAP_HEIGHT, 18 * this.layers.length)}px`;
    const context = canvas.getContext("2d");
    shown.forEach((cells, row) =>
      cells.forEach((cell, column) => {
        if (cell === null) return;
        context.fillStyle = colorOf(cell);
        context.fillRect(column, row, 1, 1);
      }),
    );
  }

  label() {
    const [rows, columns] = [this.layers.length, this.columns.length];
    const spaced = (length, most) => Array.from({ length }, (_, at) => at).filter((at) => at % Math.ceil(length / most) === 0);
    const name = (at) => make("span", { style: `top: ${(100 * (at + 0.5)) / rows}%` }, make("bdi", {}, this.layers[at].name));
    const step = (at) => make("span", { style: `left: ${(100 * at) / columns}%` }, `${at ? "" : "step "}${count(this.map.step[this.columns[at]])}`);
    byId("heat-layers").replaceChildren(...spaced(rows, MAP_HEIGHT / 15).map(name));
    byId("heat-steps").replaceChildren(...spaced(columns, 8).map(step));
  }

  cellAt({ clientX, clientY }) {
    const box = byId("heat-cells").getBoundingClientRect();
    const pick = (items, share) => items[Math.min(Math.max(Math.floor(share * items.length), 0), items.length - 1)];
    const [layer, at] = [pick(this.layers, (clientY - box.top) / box.height), pick(this.columns, (clientX - box.left) / box.width)];
    return { layer, step: this.map.step[at], value: layer.cells[at] };
  }

  describe(cell) {
    const { means, format = brief } = MAPS[byId("heat-choice").value];
    if (cell) {
      const value = cell.value === null ? "not recorded" : cell.value === BAD ? "NaN or Inf" : format(cell.value);
      return `${cell.layer.name}, step ${count(cell.step)}: ${value}`;
    }
    const median = this.map.width > 1 ? `, as the median of ${count(this.map.width)} steps` : "";
    const some = this.heat.layers.length < this.heat.layer_count ? ` It has ${this.heat.layers.length} of ${count(this.heat.layer_count)} layers.` : "";
    return `The map shows ${means}${median}.${some} Click a cell to open that layer at that step.`;
  }
}
