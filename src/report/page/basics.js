// The page's scripts are joined in the order that CMakeLists.txt gives. This one has what all use.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const state = { signature: 0, device: 0 };

const byId = (id) => document.getElementById(id);
const signature = () => report.signatures[state.signature];
const callSeconds = (of = signature()) => of.seconds;

// Text reaches the page only through these, as text nodes and attribute values: never as markup.
function furnish(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return furnish(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const span = (className, ...children) => html("span", { class: className }, children);
const small = (...children) => html("small", {}, children);
const code = (text) => html("code", {}, text);
const quiet = (...children) => html("p", { class: "quiet" }, children);

// Numbers

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const most = (items, of) => items.reduce((best, item) => Math.max(best, of(item)), 0);
const indexOfMost = (numbers) => numbers.indexOf(most(numbers, (number) => number));
const range = (length) => Array.from({ length }, (_, i) => i);
const numberText = (number) => Math.round(number).toLocaleString("en");
const counted = (number, noun) => `${numberText(number)} ${noun}${number === 1 ? "" : "s"}`;
const threeDigits = (value) => (value >= 100 ? numberText(value) : String(+value.toPrecision(3)));

function bytesText(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${threeDigits(bytes / 1024 ** power)}\u00a0${units[power]}`;
}

function secondsText(seconds) {
  if (seconds >= 1 || seconds === 0) return `${threeDigits(seconds)}\u00a0s`;
  if (seconds >= 1e-3) return `${threeDigits(seconds * 1e3)}\u00a0ms`;
  return `${threeDigits(seconds * 1e6)}\u00a0µs`;
}

function percentText(part, whole) {
  const percent = whole > 0 ? (100 * part) / whole : 0;
  return `${percent < 1 ? +percent.toPrecision(1) : Math.round(percent)}%`;
}

// The mesh

const numDevices = report.devices.length;
const axisByName = new Map();
report.mesh.reduceRight((stride, axis) => {
  axisByName.set(axis.name, { ...axis, stride });
  return stride * axis.size;
}, 1);

const numShards = (axes) => axes.reduce((product, name) => product * axisByName.get(name).size, 1);
const axesText = (axes) => axes.join("+");

// What a place along some axes, major to minor, adds to a device's number.
function deviceOffset(axes, place) {
  let offset = 0;
  for (const { size, stride } of axes.map((name) => axisByName.get(name)).reverse()) {
    offset += (place % size) * stride;
    place = Math.floor(place / size);
  }
  return offset;
}

const splittingAxes = report.mesh.filter((axis) => axis.size > 1).map((axis) => axis.name);
const meshColumns = numShards(splittingAxes.slice(-1));
const meshRows = numDevices / meshColumns;

// Null without stages.
function stageOf(device) {
  const axis = axisByName.get(report.pipeline);
  return axis ? Math.floor(device / axis.stride) % axis.size : null;
}

// A column of the mesh has one hue, and a row one lightness.
function deviceColour(device) {
  const column = device % meshColumns;
  const row = Math.floor(device / meshColumns);
  const lightness = meshRows === 1 ? 75 : 68 + (20 * row) / (meshRows - 1);
  return `oklch(${lightness}% ${0.135 - (lightness - 68) / 330} ${250 + (360 * column) / meshColumns})`;
}

function deviceChip(device) {
  return html("span", { class: "chip", style: `background:${deviceColour(device)}` }, device);
}

// Tensors

const layoutOf = (tensor) => report.layouts[tensor.layout];
const splitAxes = (layout) => layout.cuts.flatMap((cut) => cut.axes);
const isReplicated = (layout) => layout.cuts.length === 0 && layout.partial.length === 0;
const nameOf = (tensor) =>
  tensor.output === null ? tensor.node : `${tensor.node}:${tensor.output}`;
const sizeText = (size) => (size < 0 ? "?" : String(size));

function shapeView(tensor, layout = layoutOf(tensor)) {
  const sizes = (tensor.shape ?? []).map((size, d) => {
    const cut = layout.cuts.find((each) => each.dimension === d);
    const text = sizeText(size);
    return [d > 0 && " × ", cut ? span("cut", text, small(`÷ ${axesText(cut.axes)}`)) : text];
  });
  return span(
    "shape",
    sizes.length > 0 ? sizes : tensor.shape ? "scalar" : "unknown rank",
    layout.partial.length > 0 && [" ", span("tag", `partial ${layout.reduction}`)],
  );
}

const reshardedTag = (tensor) =>
  tensor.resharded.length > 0 && [" ", span("shape tag", "resharded")];

let tensorByNode = new Map();

function indexNodes() {
  tensorByNode = new Map();
  report.tensors.forEach((tensor, index) => {
    if (tensor.signature === state.signature && !tensorByNode.has(tensor.node))
      tensorByNode.set(tensor.node, index);
  });
}

function tensorLink(index, text = nameOf(report.tensors[index])) {
  return html("button", { class: "name link", onclick: () => explain(index) }, text);
}

// A node without results has nothing to link to.
function nodeLink(node) {
  return tensorByNode.has(node) ? tensorLink(tensorByNode.get(node), node) : span("name", node);
}

// Lists

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()];
}

// What the names of repeated layers have in common. TensorFlow numbers all but the first.
const withoutNumbers = (name) => name.replace(/_?\d+/g, "");

// "l*_w1", for l0_w1 and l1_w1.
function commonName(names) {
  const parts = names.map((name) => name.split(/(\d+)/));
  const fullest = parts.reduce((best, each) => (each.length > best.length ? each : best));
  if (parts.some((each) => each.length < fullest.length))
    return fullest.join("").replace(/_?\d+/g, "*");
  return parts[0]
    .map((part, i) => (i % 2 === 1 && parts.some((each) => each[i] !== part) ? "*" : part))
    .join("");
}

// Each word of a query must occur, in any case. A `*` separates words too.
function matcher(query) {
  const words = query
    .toLowerCase()
    .split(/[\s*]+/)
    .filter(Boolean);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}

// Makes the first page of a list, and a button that makes the next.
function paged(items, view, pageSize, first = 0) {
  const end = Math.min(first + pageSize, items.length);
  const views = items.slice(first, end).map((item) => view(item));
  if (end === items.length) return views;
  const showMore = ({ currentTarget: button }) => {
    const next = paged(items, view, Math.min(2 * pageSize, 500), end);
    button.replaceWith(...next);
    (next[0].querySelector("summary, button") ?? next[0]).focus();
  };
  const label = `Show more (${numberText(items.length - end)} left)`;
  return [...views, html("button", { class: "more link", onclick: showMore }, label)];
}

// What is inside exists only while it is open.
function fold(rowClass, cells, inside) {
  const body = html("div", { class: "inside" });
  const ontoggle = ({ target }) => fill(body, target.open && inside());
  return html("details", { ontoggle }, html("summary", { class: `row ${rowClass}` }, cells), body);
}

// `parts` are pairs of a colour's class and an amount.
function bar(whole, ...parts) {
  const width = (amount) => `width:${whole > 0 ? (100 * amount) / whole : 0}%`;
  return span(
    "bar",
    parts.map(([tint, amount]) => html("span", { class: tint, style: width(amount) })),
  );
}

function titles(rowClass, texts, firstNumber) {
  const cells = texts.map((text, i) => span(i >= firstNumber ? "number" : "", text));
  return html("div", { class: `row titles ${rowClass}` }, cells);
}

function goTo(id) {
  byId(id).tabIndex = -1;
  byId(id).focus({ preventScroll: true });
  byId(id).scrollIntoView();
}
