// What the reader has chosen: a node, a step and a range of steps. It is kept in the address, so that a link shows the same.

const view = {
  onChange() {},

  get node() {
    return this.read("node");
  },
  get step() {
    return /^\d+$/.test(this.read("step")) ? Number(this.read("step")) : null;
  },
  get zoom() {
    const ends = (this.read("steps") ?? "").split(":").map(parseFloat);
    return ends.length === 2 && ends[0] < ends[1] ? ends : null;
  },

  read: (name) => new URLSearchParams(location.hash.slice(1)).get(name),

  // The address with these changes. A value of null removes its key.
  with(changes) {
    const all = { ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))), ...changes };
    const parts = Object.entries(all).filter(([, value]) => value != null);
    return `#${parts.map(([name, value]) => `${name}=${encodeURIComponent(value).replaceAll("%3A", ":")}`).join("&")}`;
  },

  set(changes) {
    history.replaceState(null, "", this.with(changes));
  },

  setZoom(range) {
    this.set({ steps: range?.map((end) => Number(end.toFixed(1))).join(":") });
    setTimeout(() => this.onChange()); // once Plotly is done with the gesture
  },
};
