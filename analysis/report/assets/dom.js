// Elements and numbers. Users' text enters the page only as text nodes and attribute values, through `make`.

const byId = (id) => document.getElementById(id);

function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value != null) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

const count = (number) => number.toLocaleString("en-US");

function duration(time_ns) {
  const [unit, size] = [["s", 1e9], ["ms", 1e6]].find(([, size]) => time_ns >= size) ?? ["µs", 1e3];
  return `${Number((time_ns / size).toPrecision(3))} ${unit}`;
}

function metric(number, unit) {
  const power = Math.min(Math.floor(Math.log10(Math.max(number, 1) * 1.0005) / 3), 6);
  return `${Number((number / 1000 ** power).toPrecision(3))} ${" kMGTPE"[power].trim()}${unit}`;
}
