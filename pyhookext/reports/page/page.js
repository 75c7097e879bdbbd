// The findings, the heat map, the table and the chosen site.

const report = JSON.parse(byId("data").textContent);
const { columns, sites } = report;
const SERIES = ["rms", "absmax", "zeros", "nonfinite"];
const MAP_HEIGHT = 400;
const SEVERITIES = ["error", "warning", "note"];

function unpacked(text) {
  const bytes = new DataView(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
  const length = bytes.byteLength / 4 / SERIES.length;
  const read = (k) => Float32Array.from({ length }, (_, i) => bytes.getFloat32(4 * (k * length + i), true));
  return Object.fromEntries(SERIES.map((name, k) => [name, read(k)]));
}

// Control characters are spelled out, as some would hide or reorder the text around them.
const visible = (text) => text.replace(/[\p{Cc}\p{Cf}\p{Cs}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
const keyOf = ({ name, at }) => `${at} ${name}`;
const kindName = (finding) => finding.kind.replaceAll("_", " ").replace("nonfinite", "non-finite");
const badge = (text, kind, title = null) => html("span", { class: `badge ${kind}`, title }, text);
const nameOf = (site) => html("bdi", { dir: "ltr" }, site.label);
const stepsName = (i) => {
  const [first, last] = columns[i];
  return first === last ? `step ${first}` : `the largest of steps ${first} to ${last}`;
};

const siteByKey = new Map(sites.map((site) => [keyOf(site), site]));
sites.forEach((site, place) => {
  const label = visible(site.name) || "(model)";
  Object.assign(site, { place, label, findings: [], history: unpacked(site.history) });
});
for (const finding of report.findings.flatMap((each) => [each, ...each.others])) {
  siteByKey.get(keyOf(finding))?.findings.push(finding);
}
// What a forward site holds without a finding is a mask of -inf, which would paint its row red.
for (const site of sites) {
  const faulty = site.findings.some((each) => each.kind === "nonfinite");
  if (!faulty && ["input", "output"].includes(site.at)) site.history.nonfinite.fill(0);
}

const view = { at: null, chosen: null, shown: [], sort: null, descending: false };

function choose(site) {
  view.chosen = site;
  if (view.at !== site.at || !view.shown.includes(site)) {
    if (!matches(site)) byId("filter").value = "";
    view.at = site.at;
    drawOverview();
  }
  markChosen();
  scrollTableTo(site.row);
  drawDetail(site);
}

// scrollIntoView would move the whole page too.
function scrollTableTo(row) {
  const box = row.closest(".scroll");
  const offset = row.offsetTop - box.scrollTop;
  if (offset < 0 || offset > box.clientHeight) box.scrollTop = row.offsetTop - box.clientHeight / 3;
}

function matches(site) {
  const text = [site.label, site.type, ...site.remarks, ...site.findings.map(kindName)].join(" ");
  return text.toLowerCase().includes(byId("filter").value.trim().toLowerCase());
}

function drawSummary() {
  const facts = [counted(sites.length, "site"), counted(report.steps, "step")];
  if (report.every > 1) facts.push(`one in ${whole(report.every)} recorded`);
  if (report.ranks > 1) facts.push(`${report.ranks} ranks`);
  if (report.scaled) facts.push("gradients unscaled");
  byId("summary").textContent = facts.join(" \u00b7 ");
}

function drawFindings() {
  const link = (finding) => {
    const site = siteByKey.get(keyOf(finding));
    const text = visible(finding.sentence);
    return site ? html("button", { onclick: () => choose(site) }, text) : html("span", {}, text);
  };
  const others = ({ others }) => others.length
    ? html("details", {}, html("summary", {}, counted(others.length, "other site")), html("div", {}, others.map(link)))
    : null;
  const line = (finding) => html(
    "div",
    { class: "finding" },
    html("div", {}, badge(kindName(finding), finding.severity, finding.severity)),
    html("div", {}, link(finding), others(finding)),
  );
  const none = html("p", { class: "finding muted" }, "No findings.");
  refill("findings", report.findings.length ? report.findings.map(line) : none);
}

function drawOverview() {
  const tab = (at) => {
    const onclick = () => choose(
      siteByKey.get(keyOf({ name: view.chosen.name, at })) ?? sites.find((site) => site.at === at),
    );
    return html("button", { "aria-pressed": at === view.at, onclick }, at);
  };
  refill("ats", [...new Set(sites.map((site) => site.at))].map(tab));
  view.shown = sites.filter((site) => site.at === view.at && matches(site));
  drawHeatMap();
  drawTable();
}

function againstStart(rms) {
  const first = rms.filter((value) => value > 0).slice(0, 5).sort();
  return rms.map((value) => (value > 0 ? value / first[first.length >> 1] : value));
}

function heatScale(metric, rows) {
  if (metric === "zeros") return { palette: SEQUENTIAL, ends: ["0%", "100%"], share: (x) => x };
  if (metric === "change") {
    return { palette: DIVERGING, ends: ["\u00f7100", "\u00d7100"], share: (x) => 0.5 + Math.log10(x) / 4 };
  }
  // The extreme 1% at each end is cut, so that a few exploding steps do not flatten the rest.
  const sorted = Float32Array.from(rows.flatMap((row) => [...row].filter((x) => x > 0))).sort();
  const cut = Math.floor(sorted.length / 100);
  const [low, high] = [sorted[cut], sorted[sorted.length - 1 - cut]];
  const share = (x) => (high > low ? Math.log(x / low) / Math.log(high / low) : 0.5);
  return { palette: SEQUENTIAL, ends: [real(low), real(high)], share };
}

function heatCanvas(metric) {
  const { shown } = view;
  const rows = shown.map(({ history }) => (metric === "change" ? againstStart(history.rms) : history[metric]));
  const scale = heatScale(metric, rows);
  const logarithmic = metric !== "zeros";
  // Rows that share a line of pixels show their most striking value, so that no fault is hidden.
  const striking = (value) => {
    if (value === 0 && logarithmic) return Number.MAX_VALUE;
    return metric === "change" && value > 0 ? Math.abs(Math.log(value)) : value;
  };
  const lines = Math.min(shown.length, MAP_HEIGHT);
  const pooled = new Float32Array(lines * columns.length).fill(-1);
  rows.forEach((row, r) => row.forEach((value, c) => {
    const place = Math.floor((r * lines) / shown.length) * columns.length + c;
    const candidate = shown[r].history.nonfinite[c] > 0 ? Infinity : value;
    if (striking(candidate) > striking(pooled[place])) pooled[place] = candidate;
  }));
  const image = new ImageData(columns.length, lines);
  pooled.forEach((value, place) => {
    if (value < 0) return;
    const special = value === Infinity ? FAULT : value === 0 && logarithmic ? ZERO : null;
    image.data.set([...(special ?? colourAt(scale.palette, scale.share(value))), 255], 4 * place);
  });
  const canvas = html("canvas", { width: image.width, height: lines, role: "img", "aria-label": "Heat map" });
  canvas.getContext("2d").putImageData(image, 0, 0);

  const swatch = (colour, text) => [html("i", { class: "swatch", style: `background:${css(colour)}` }), text];
  const ramp = html("i", { style: `background:linear-gradient(90deg,${scale.palette.map(css)})` });
  refill(
    "legend",
    [scale.ends[0], ramp, scale.ends[1]],
    logarithmic && pooled.includes(0) ? swatch(ZERO, "zero") : null,
    pooled.includes(Infinity) ? swatch(FAULT, "NaN or inf") : null,
  );
  return canvas;
}

function drawHeatMap() {
  const { shown } = view;
  if (!columns.length || !shown.length) {
    const why = columns.length
      ? "No site matches the filter."
      : "No steps were kept. Give watch() the optimizer, or call step().";
    refill("legend");
    refill("heat", html("p", { class: "muted" }, why));
    return;
  }
  const canvas = heatCanvas(byId("metric").value);
  const siteAt = (y) => shown[Math.floor(y * shown.length)];
  canvas.onclick = (event) => choose(siteAt(placeIn(canvas, event)[1]));
  withTip(canvas, (x, y) => {
    const column = Math.floor(x * columns.length);
    return `${siteAt(y).label}, ${stepsName(column)}\n${seriesText(siteAt(y).history, column)}`;
  });

  const height = Math.min(18 * shown.length, MAP_HEIGHT);
  const pitch = height / shown.length;
  const stride = Math.ceil(14 / pitch);
  const labels = shown.filter((_, r) => r % stride === 0 && r * pitch + 12 <= height).map((site) => {
    const style = `height:${stride * pitch}px;line-height:${stride === 1 ? pitch : 12}px`;
    return html("div", { class: "name muted", style, title: site.label }, nameOf(site));
  });
  const ticks = Math.min(columns.length, 5);
  const tick = (_, i) => {
    const [first, last] = columns[Math.round((i * (columns.length - 1)) / Math.max(ticks - 1, 1))];
    return html("span", {}, i ? whole(i === ticks - 1 ? last : first) : `step ${whole(first)}`);
  };
  refill("heat", html(
    "div",
    { class: "map" },
    html("div", { style: `height:${height}px;overflow:hidden` }, labels),
    html("div", { class: "plot", style: `height:${height}px` }, canvas, html("div", { id: "marker" })),
    html("div", { class: "axis muted" }, Array.from({ length: ticks }, tick)),
  ));
}

const orDash = (format) => (value) => (value ? format(value) : "\u2013");
const FIGURES = [
  ["mean", (site) => site.mean, real],
  ["std", (site) => site.std, real],
  ["min", (site) => site.min, real],
  ["max", (site) => site.max, real],
  ["zeros", (site) => site.zeros / site.count, orDash(percent)],
  ["NaN", (site) => site.nan, orDash(whole)],
  ["inf", (site) => site.posinf + site.neginf, orDash(whole)],
];
const SORT_KEYS = [["name", (site) => site.place], ["type", (site) => site.type], ...FIGURES];

function tableRow(site) {
  const worst = SEVERITIES.flatMap((each) => site.findings.filter((x) => x.severity === each))[0];
  const weight = report.findings.includes(worst) ? "listed" : "";
  const kinds = site.findings.map(kindName).join(", ");
  return html(
    "tr",
    { onclick: () => choose(site) },
    html(
      "td",
      {},
      html("button", { class: "name", title: site.label }, nameOf(site)),
      worst ? badge(kindName(worst), `${worst.severity} ${weight}`, kinds) : null,
      site.remarks.map((remark) => badge(remark, "note", report.remarks[remark])),
    ),
    html("td", { class: "type muted" }, visible(site.type)),
    FIGURES.map(([, read, format]) => html("td", {}, format(read(site)))),
    html("td", {}, site.bars ? sparkline(site.bars) : null),
  );
}

function drawTable() {
  const heading = ([title], i) => {
    const onclick = () => {
      // Numbers start with the largest, and words with the first.
      view.descending = view.sort === i ? !view.descending : i >= 2;
      view.sort = i;
      drawTable();
      byId("headings").children[i].firstChild.focus({ preventScroll: true });
    };
    const direction = view.descending ? "descending" : "ascending";
    return html("th", { "aria-sort": view.sort === i ? direction : null }, html("button", { onclick }, title));
  };
  const drawn = view.shown.some((site) => site.bars);
  refill("headings", SORT_KEYS.map(heading), html("th", {}, drawn ? "histogram" : ""));

  const read = SORT_KEYS[view.sort ?? 0][1];
  const compare = (first, second) => {
    const [a, b] = [read(first), read(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return ((a > b) - (a < b)) * (view.descending ? -1 : 1);
  };
  refill("rows", [...view.shown].sort(compare).map((site) => (site.row ??= tableRow(site))));
  const remarks = [...new Set(view.shown.flatMap((site) => site.remarks))];
  refill("footnotes", remarks.map((each) => html("p", {}, badge(each, "note"), ` ${report.remarks[each]}.`)));
}

function markChosen() {
  const { chosen, shown } = view;
  for (const site of sites) site.row?.classList.toggle("chosen", site === chosen);
  const [marker, place] = [byId("marker"), shown.indexOf(chosen)];
  if (!marker) return;
  marker.hidden = place < 0;
  marker.style.top = `${(100 * (place + 0.5)) / shown.length}%`;
  marker.style.height = `max(7px, ${100 / shown.length}%)`;
}

function drawDetail(site) {
  const section = (title, hint, ...body) =>
    html("div", {}, html("h3", {}, title, html("span", { class: "muted" }, ` ${hint}`)), body);
  const figures = [
    ...FIGURES.map(([title, read, format]) => [title, format(read(site))]),
    ["RMS", real(site.rms)],
  ];
  const facts = [site.at, site.type, site.dtype, counted(site.count, "value")].filter(Boolean);
  const parts = [
    html("h2", { class: "name" }, site.label),
    html("p", { class: "muted" }, visible(facts.join(" \u00b7 "))),
    html("p", {}, site.findings.flatMap((x) => [badge(kindName(x), x.severity, visible(x.sentence)), " "])),
    ...site.remarks.map((remark) => html("p", { class: "warning" }, `${report.remarks[remark]}.`)),
    html("dl", {}, figures.map(([title, text]) => html("div", {}, html("dt", {}, title), html("dd", {}, text)))),
  ];
  if (columns.length > 1 && site.history.zeros.some((share) => share >= 0)) {
    const ends = [`step ${whole(columns[0][0])}`, whole(columns.at(-1)[1])];
    parts.push(section("By step", "RMS and peak, log scale", historyChart(site.history, ends, stepsName)));
  }
  if (site.other) {
    const ends = [`step ${whole(columns[0][0])}`, whole(columns.at(-1)[1])];
    parts.push(section("By step", visible(report.labels[1]), historyChart(unpacked(site.other), ends, stepsName)));
  }
  if (site.bars) parts.push(section("Values", "0.1% to 99.9%, heights by square root", valuesChart(site.bars)));
  if (site.octaves) parts.push(section("Magnitudes", "against the range of fp16 and fp8", magnitudesChart(site.octaves)));
  if (site.channels) {
    const { channels } = site;
    const series = unpacked(channels.series);
    const top = channels.top.map(([channel, peak]) => `${real(peak)} in #${channel}`).join(", ");
    const summary = html("p", { class: "muted" }, `Median peak ${real(channels.median)}. Largest: ${top}.`);
    parts.push(section("By channel", "RMS and peak, heights by square root", channelsChart(channels, series, "absmax"), summary));
    if (site.zeros) {
      const hint = `${whole(channels.dead)} of ${whole(channels.count)} are always zero`;
      parts.push(section("Zeros by channel", hint, channelsChart(channels, series, "zeros")));
    }
  }
  refill("detail", parts);
}

drawSummary();
Object.assign(byId("note"), { hidden: !report.note, textContent: visible(report.note) });
drawFindings();
if (sites.length) {
  byId("filter").oninput = byId("metric").onchange = () => {
    drawOverview();
    markChosen();
  };
  choose(report.findings.map((each) => siteByKey.get(keyOf(each))).find(Boolean) ?? sites[0]);
} else {
  document.querySelector("main").remove();
}
