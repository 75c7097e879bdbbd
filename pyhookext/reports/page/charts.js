"use strict";
// Elements, numbers and small charts. Text only ever becomes a text node, never markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node[key] = value;
    else if (value !== null) node.setAttribute(key, value);
  }
  for (const child of children.flat()) if (child !== null) node.append(child);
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

// Shows `describe(x, y)` at the pointer. Both run from 0 to just under 1 across the node.
function withTip(node, describe) {
  const tip = byId("tip");
  node.onmousemove = (event) => {
    const text = describe(...placeIn(node, event));
    tip.hidden = !text;
    tip.textContent = text;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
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

function sparkline({ shares }) {
  const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
  return svg("svg", box, barsPath(rooted(shares)));
}

function valuesChart({ low, high, shares }) {
  const edge = (i) => real(low + (high / shares.length - low / shares.length) * i);
  const describe = (i) => `${edge(i)} to ${edge(i + 1)}: ${percent(shares[i])}`;
  return chart([barsPath(rooted(shares))], [real(low), real(high)], shares.length, describe);
}

// The smallest and largest magnitude of each, as powers of two.
const FORMATS = { fp16: [-24, 16], e4m3: [-9, Math.log2(448)] };

function magnitudesChart({ first, shares }) {
  const from = Math.min(first, -30);
  const length = Math.max(first + shares.length, 22) - from;
  const padded = Array.from({ length }, (_, i) => shares[i + from - first] ?? 0);
  const marks = [barsPath(rooted(padded))];
  for (const [name, limits] of Object.entries(FORMATS)) {
    limits.forEach((exponent, upper) => {
      const x = ((exponent - from) / length) * WIDTH;
      marks.push(svg("path", { class: "limit", d: `M${x} 0V${HEIGHT}` }));
      // On a wide range the two formats' labels would collide.
      if (name === "fp16" || length < 80) {
        marks.push(svg("text", { x, y: -3, "text-anchor": "middle" }, length < 80 || upper ? name : ""));
      }
    });
  }
  const edge = (i) => real(2 ** (from + i));
  const describe = (i) => `${edge(i)} to ${edge(i + 1)}: ${percent(padded[i])}`;
  return chart(marks, [edge(0), edge(length)], length, describe);
}

// A strip under the axis, wherever there was NaN or infinity.
function faultMarks(series) {
  const strip = barsPath(Array.from(series.nonfinite, (count) => (count > 0 ? 3 / HEIGHT : 0)), "fault");
  return svg("g", { transform: "translate(0 4)" }, strip);
}

function seriesText(series, i) {
  const figures = [];
  if (series.rms[i] >= 0) figures.push(`RMS ${real(series.rms[i])}`, `peak ${real(series.absmax[i])}`);
  if (series.zeros[i] > 0) figures.push(`${percent(series.zeros[i])} zeros`);
  if (series.nonfinite[i] > 0) figures.push(`${whole(series.nonfinite[i])} non-finite`);
  return figures.join(", ") || "no data";
}

function historyChart(series, ends, nameColumn) {
  const positive = [...series.rms, ...series.absmax].filter((value) => value > 0);
  const [low, high] = [smallest(positive), largest(positive)];
  const span = Math.log(high / low) || 1;
  const columns = series.rms.length;
  const line = (values, kind) => {
    const point = (value, i) => {
      if (value < 0) return "";
      const y = value > 0 ? (1 - Math.log(value / low) / span) * (HEIGHT - 4) : HEIGHT;
      return `${values[i - 1] >= 0 ? "L" : "M"}${((i + 0.5) / columns) * WIDTH} ${y}h0`;
    };
    return svg("path", { class: kind, d: Array.from(values, point).join("") });
  };
  const range = svg("text", { y: -3 }, positive.length ? `${real(low)} to ${real(high)}` : "");
  const marks = [faultMarks(series), line(series.absmax, "line faint"), line(series.rms, "line"), range];
  return chart(marks, ends, columns, (i) => `${nameColumn(i)}\n${seriesText(series, i)}`);
}

function channelsChart({ count, width }, series, figure) {
  const tallest = Math.max(largest(series.absmax), 0);
  const bars = (key, kind) => barsPath(series[key].map((x) => Math.sqrt(x / (tallest || 1))), kind);
  const marks = figure === "zeros"
    ? [barsPath(series.zeros)]
    : [faultMarks(series), bars("absmax", "fill faint"), bars("rms")];
  marks.push(svg("text", { y: -3 }, figure === "zeros" ? "100%" : real(tallest)));
  const name = (i) => width === 1
    ? `channel ${i}`
    : `the largest of channels ${i * width} to ${Math.min((i + 1) * width, count) - 1}`;
  const describe = (i) => `${name(i)}\n${seriesText(series, i)}`;
  return chart(marks, ["channel 0", String(count - 1)], series.rms.length, describe);
}

const SEQUENTIAL = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const DIVERGING = [[33, 82, 160], [125, 175, 215], [240, 240, 240], [240, 175, 85], [150, 80, 5]];
const FAULT = [235, 30, 70];
const ZERO = [140, 146, 158];
const css = (colour) => `rgb(${colour.join(" ")})`;

function colourAt(palette, share) {
  const place = Math.min(Math.max(share, 0), 1) * (palette.length - 1);
  const i = Math.min(Math.floor(place), palette.length - 2);
  return palette[i].map((part, k) => part + (palette[i + 1][k] - part) * (place - i));
}
