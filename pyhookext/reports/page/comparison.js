// Two models compared: the verdict, each pair's error against its rounding, and the pairs.

const result = JSON.parse(byId("data").textContent);
const MOST_LISTED = 1000;
const PLOT = { left: 46, right: 8, top: 10, height: 240, bottom: 22 };
// JSON has no infinity, which is the error where only one side is finite.
const figure = (value) => (value === null ? "\u221e" : real(value));
const view = { chosen: null, byRatio: false };

function showVerdict() {
  refill("headline", visible(result.headline));
  byId("headline").className = result.same ? "" : "error";
  const culprit = (fault, i) => {
    const choose = () => chooseRow(result.rows.findIndex((row) => row.candidate === fault.row.candidate));
    return html(
      "div",
      { class: "culprit" },
      html("button", { onclick: choose }, visible(fault.module || "(model)")),
      html("span", { class: "muted" }, ` ${visible(fault.type)}`),
      fault.causes.map((text) => html("p", {}, visible(text))),
      html("p", { class: "muted" }, visible(result.evidence[i])),
    );
  };
  refill(
    "verdict",
    result.same ? null : html("div", { id: "faults" }, result.faults.map(culprit)),
    html("p", {}, result.summary),
    result.notes.map((text) => html("p", { class: "warning" }, visible(text))),
  );
}

function drawChart() {
  const { rows, threshold } = result;
  const width = byId("chart").clientWidth;
  const levels = rows.flatMap((row) => [row.error, row.expected, row.expected * threshold]).filter((x) => x > 0);
  const high = Math.ceil(Math.log10(largest([...levels, 1e-15])));
  const low = Math.min(Math.floor(Math.log10(smallest([...levels, 1]))), high - 2);
  const pitch = (width - PLOT.left - PLOT.right) / Math.max(rows.length, 1);
  const x = (i) => (PLOT.left + i * pitch).toFixed(1);
  const y = (value) => {
    const share = value === null ? 1 : Math.max((Math.log10(value) - low) / (high - low), 0);
    return (PLOT.top + (1 - share) * PLOT.height).toFixed(1);
  };
  const steps = (factor) => rows.map((row, i) => `V${y(row.expected * factor)}H${x(i + 1)}`).join("");
  const marks = [];
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 10)) {
    marks.push(svg("path", { class: "rule", d: `M${x(0)} ${y(10 ** power)}H${x(rows.length)}` }));
    marks.push(svg("text", { x: PLOT.left - 6, y: y(10 ** power), dy: 3, "text-anchor": "end" }, real(10 ** power)));
  }
  marks.push(svg("path", { class: "allowed", d: `M${x(0)} ${y(0)}${steps(threshold)}V${y(0)}z` }));
  marks.push(svg("path", { class: "expected", d: `M${x(0)} ${y(rows[0]?.expected ?? 0)}${steps(1)}` }));
  const under = PLOT.top + PLOT.height + 15;
  const turn = rows.findIndex((row) => row.at.includes("grad"));
  marks.push(svg("text", { x: x(0), y: under }, "forward \u2192"));
  if (turn > 0) {
    marks.push(svg("path", { class: "limit", d: `M${x(turn)} ${PLOT.top}V${under}` }));
    marks.push(svg("text", { x: x(turn), y: under, dx: 4 }, "backward \u2192"));
  }
  if (view.chosen !== null) marks.push(svg("path", { class: "cursor", d: `M${x(view.chosen + 0.5)} ${PLOT.top}V${y(0)}` }));
  for (const wrong of [false, true]) {
    const r = wrong ? 4.5 : Math.min(Math.max(pitch / 2, 1.2), 3);
    const dot = (row, i) => `M${x(i + 0.5)} ${y(row.error)}m${-r} 0a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
    const d = rows.map((row, i) => (row.wrong === wrong ? dot(row, i) : "")).join("");
    marks.push(svg("path", { class: wrong ? "wrong" : "dot", d }));
  }
  // Of the rows that crowd under the pointer, the worst.
  const rowAt = (share) => {
    const place = (pixel) => Math.floor((share * width + pixel - PLOT.left) / pitch);
    let found = null;
    for (let i = Math.max(place(-2), 0); i <= Math.min(place(2), rows.length - 1); i++) {
      if (found === null || (rows[i].ratio ?? Infinity) > (rows[found].ratio ?? Infinity)) found = i;
    }
    return found;
  };
  const describe = (share) => {
    const row = rows[rowAt(share)];
    return row && `${visible(row.candidate)}\nerror ${figure(row.error)}, expected ${figure(row.expected)} in ${row.precision}`;
  };
  const size = { width, height: PLOT.top + PLOT.height + PLOT.bottom };
  const node = svg("svg", { ...size, role: "img", "aria-label": "Error and expected rounding by depth" }, marks);
  node.onclick = (event) => chooseRow(rowAt(placeIn(node, event)[0]));
  refill("chart", withTip(node, describe));
}

function showRows() {
  const words = byId("filter").value.toLowerCase();
  const wanted = (row) =>
    (row.wrong || !byId("only-wrong").checked) && `${row.candidate} ${row.reference}`.toLowerCase().includes(words);
  const matching = [...result.rows.entries()].filter(([, row]) => wanted(row));
  if (view.byRatio) matching.sort(([, a], [, b]) => (b.ratio ?? Number.MAX_VALUE) - (a.ratio ?? Number.MAX_VALUE));
  const first = Math.max(matching.findIndex(([i]) => i === view.chosen) - MOST_LISTED + 50, 0);
  const listed = matching.slice(first, first + MOST_LISTED);
  const sort = () => {
    view.byRatio = !view.byRatio;
    showRows();
  };
  const headings = (...names) => names.map((name) => html("th", {}, name));
  const ratio = html("th", { "aria-sort": view.byRatio ? "descending" : null }, html("button", { onclick: sort }, "ratio"));
  refill("head", html("tr", {}, headings("candidate", "reference", "error", "expected"), ratio, headings("largest difference", "at", "dtypes")));
  const line = ([i, row]) =>
    html(
      "tr",
      { class: `${row.wrong ? "error" : ""} ${i === view.chosen ? "chosen" : ""}` },
      [row.candidate, row.reference].map((name) => html("td", { class: "name" }, visible(name))),
      [row.error, row.expected, row.ratio, row.max_difference].map((value) => html("td", {}, figure(value))),
      html("td", { class: "muted" }, `[${row.max_index.join(", ")}]`),
      html("td", { class: "muted" }, [...new Set([row.candidate_dtype, row.reference_dtype])].join(", ")),
    );
  refill("rows", listed.map(line));
  refill("shown", `${whole(listed.length)} of ${whole(result.rows.length)}`);
}

function chooseRow(place) {
  view.chosen = place;
  byId("filter").value = "";
  byId("only-wrong").checked &&= result.rows[place]?.wrong ?? true;
  drawChart();
  showRows();
  const row = document.querySelector("tr.chosen");
  const list = document.querySelector(".scroll");
  if (row) list.scrollTop = row.offsetTop - 80;
}

showVerdict();
drawChart();
showRows();
byId("unpaired").hidden = !result.unpaired.length;
refill(
  "unpaired",
  html("summary", {}, `${counted(result.unpaired.length, "tensor")} of the candidate without a counterpart`),
  html("p", { class: "name" }, visible(result.unpaired.join(", "))),
);
byId("filter").oninput = byId("only-wrong").onchange = showRows;
onresize = drawChart;
