"use strict";
// Elements, numbers and small charts. Text only ever becomes a text node, never markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node[key] = value;
    else if (value !== null) node.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child !== null) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
function refill(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}

function real(value) {
  if (value === null || !Number.isFinite(value)) return "\u2013";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e5)) return value.toExponential(1).replace("+", "");
  return String(size >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
}
const grouped = new Intl.NumberFormat("en-US");
const whole = (value) => grouped.format(value);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const median = (values) => Float64Array.from(values).sort()[values.length >> 1] ?? NaN;
const times = (ratio) => (ratio < 1 ? "1/" : "\u00d7") + real(Number(Math.max(ratio, 1 / ratio).toPrecision(2)));
// Control characters are spelled out, as some would hide or reorder the text around them.
const visible = (text) => text.replace(/[\p{Cc}\p{Cf}\p{Cs}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
const badge = (text, kind, title = null) => html("span", { class: `badge ${kind}`, title }, text);

// Shows `describe(x, y)` at the pointer. Both run from 0 to just under 1 across the node.
function withTip(node, describe) {
  const tip = byId("tip");
  node.onmousemove = (event) => {
    event.stopPropagation();
    const text = describe(...placeIn(node, event));
    tip.hidden = !text;
    tip.textContent = text;
    tip.style.left = 0;
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  };
  node.onmouseleave = () => (tip.hidden = true);
  return node;
}

function placeIn(node, event) {
  const box = node.getBoundingClientRect();
  const shares = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height];
  return shares.map((share) => Math.min(Math.max(share, 0), 1 - 1e-9));
}

const WIDTH = 342;
const HEIGHT = 64;

// `heights` run from 0 to 1. A bar that holds anything stays visible.
function barsPath(heights, kind = "fill") {
  const pitch = WIDTH / heights.length;
  const width = pitch > 4 ? pitch - 1 : pitch;
  const bar = (height, i) =>
    height > 0 ? `M${(i * pitch).toFixed(2)} ${HEIGHT}v${-Math.max(height * HEIGHT, 1).toFixed(1)}h${width.toFixed(2)}V${HEIGHT}z` : "";
  return svg("path", { class: kind, d: Array.from(heights, bar).join("") });
}

// Square roots, so that tails show beside a peak.
function rooted(shares) {
  const tallest = largest(shares) || 1;
  return shares.map((share) => Math.sqrt(share / tallest));
}

function chart(marks, [left, right], columns, describe) {
  const node = svg(
    "svg",
    { viewBox: `0 -12 ${WIDTH} ${HEIGHT + 28}`, role: "img" },
    marks,
    svg("path", { class: "rule", d: `M0 ${HEIGHT + 0.5}h${WIDTH}` }),
    svg("text", { y: HEIGHT + 14 }, left),
    svg("text", { x: WIDTH, y: HEIGHT + 14, "text-anchor": "end" }, right),
  );
  return withTip(node, (x) => describe(Math.floor(x * columns)));
}

// Where a value lies between the least and the largest of `values`, from 0 to 1. A log scale spans
// at least `leastRatio`, so that what is flat looks flat. With `root`, heights go by the square root.
function scaleFor(values, log, leastRatio = 1, root = false) {
  const usable = values.filter((value) => (log ? value > 0 : Number.isFinite(value)));
  let [low, high] = [smallest(usable), largest(usable)];
  const missing = log ? Math.sqrt((leastRatio * low) / high) : 0;
  if (missing > 1) [low, high] = [low / missing, high * missing];
  const position = log ? Math.log : (value) => (root ? Math.sign(value) * Math.sqrt(Math.abs(value)) : value);
  const share = (value) => {
    if (log && value <= 0) return 0;
    return high > low ? (position(value) - position(low)) / (position(high) - position(low)) : 0.5;
  };
  return { low, high, share };
}

// Lines and bands over equal columns, as wide as the parent. NaN is no value. The scale's ends are
// written to the right of it, where the parent must leave room.
function plot({ height, lines, bands = [], faults = [], log = false, leastRatio, root, describe }) {
  const all = [...lines.map((each) => each.values), ...bands.flatMap((each) => [each.low, each.high])];
  const scale = scaleFor(all.flatMap((values) => [...values]), log, leastRatio, root);
  const columns = all[0].length;
  const points = (values) => Array.from(values, (value, i) => (Number.isNaN(value)
    ? null
    : `${((1000 * (i + 0.5)) / columns).toFixed(1)} ${(96 - 92 * scale.share(value)).toFixed(1)}`)).filter(Boolean);
  const path = (kind, corners, end) => (corners.length ? svg("path", { class: kind, d: `M${corners.join("L")}${end}` }) : null);
  const strip = Array.from(faults, (count, i) => (count > 0 ? `M${(1000 * i) / columns} 95h${Math.max(1000 / columns, 3)}v5H${(1000 * i) / columns}z` : ""));
  const picture = svg(
    "svg",
    { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img" },
    bands.map(({ low, high, kind = "" }) => path(`band ${kind}`, [...points(high), ...points(low).reverse()], "z")),
    lines.map(({ values, kind = "" }) => path(`line ${kind}`, points(values), "h0")),
    strip.some(Boolean) ? svg("path", { class: "fault", d: strip.join("") }) : null,
  );
  const ends = scale.high > scale.low ? [scale.high, scale.low] : ["", all.some((values) => values.includes(0)) ? 0 : scale.low, ""];
  const labels = html("div", { class: "scale" }, ends.map((end) => html("span", {}, end === "" ? "" : real(end))));
  const node = html("div", { class: "plot", style: `height:${height}px` }, picture, labels);
  return Object.assign(withTip(node, (x) => describe(Math.floor(x * columns))), { scale });
}

// `colourOf(row, column)` gives red, green, blue and alpha, or null.
function heatMap(rows, columns, colourOf) {
  const image = new ImageData(columns, rows);
  for (let cell = 0; cell < rows * columns; cell++) {
    const colour = colourOf(Math.floor(cell / columns), cell % columns);
    if (colour) image.data.set(colour, 4 * cell);
  }
  const canvas = html("canvas", { width: columns, height: rows, role: "img", "aria-label": "Heat map" });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

const SEQUENTIAL = [[68, 1, 84, 255], [59, 82, 139, 255], [33, 145, 140, 255], [94, 201, 98, 255], [253, 231, 37, 255]];
// Clear in the middle, so that what is usual takes the colour of a light or a dark page.
const DIVERGING = [
  [30, 110, 245, 255], [50, 135, 245, 150], [50, 135, 245, 0],
  [245, 150, 20, 0], [245, 150, 20, 175], [240, 105, 0, 255],
];
const FAULT = [235, 30, 70, 255];
const ZERO = [120, 126, 138, 255];
const NO_DATA = [120, 126, 138, 60];
const css = ([red, green, blue, alpha]) => `rgb(${red} ${green} ${blue} / ${alpha / 255})`;

function colourAt(palette, share) {
  const place = Math.min(Math.max(share, 0), 1) * (palette.length - 1);
  const i = Math.min(Math.floor(place), palette.length - 2);
  return palette[i].map((part, k) => part + (palette[i + 1][k] - part) * (place - i));
}

// Full at `limit` times, or at that fraction.
function ratioColour(ratio, limit) {
  const share = Math.log(ratio) / Math.log(limit);
  return share < 0 ? colourAt(DIVERGING.slice(0, 3), 1 + share) : colourAt(DIVERGING.slice(3), share);
}
