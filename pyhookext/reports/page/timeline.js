// The loss, the learning rate and a heat map of the sites, over one axis of steps.

const MAP_HEIGHT = 480;
const [MOST_BANDS, MOST_LABELLED] = [100, 40];
// More non-finite cells than this in a band show without a ring.
const MOST_RINGED = 3;
// Colours are full at this many times a site's level, and a cell gets a ring from the second.
const [FULL_RATIO, STRIKING_RATIO] = [30, 10];
const RECENT_COLUMNS = 7;

// A line through a chart over the steps for each incident.
const incidentMarks = () => report.incidents.map((incident) => markAt(incident.step, `incident ${severityOf(incident)}`));
const severityOf = (incident) => (incident.kind === "spike" ? "warning" : "error");

function markAt(step, kind) {
  const share = shareOfStep(step);
  return share === null ? null : html("div", { class: kind, style: `left:${100 * share}%` });
}

// Each flag has a step, a severity, a text and maybe a place.
function flagLane(title, flags) {
  const marks = flags.map(({ step, severity, text, place }) => {
    const mark = markAt(step, `incident flag ${severity}`);
    return mark && filled(withTip(mark, () => text), { onclick: () => siteAt(place) && choose(siteAt(place)) }, []);
  }).filter(Boolean);
  return marks.length ? lane(html("strong", {}, title), html("div", { class: "flags" }, marks.reverse())) : null;
}

const incidentText = ({ run, text }) => (hasOther ? `${runLabels[run]}: ` : "") + text.split("\n").map(visible).join("\n");

function stepAxis(most) {
  const spans = report.curveSteps;
  const [first, last] = [spans[0][0], spans.at(-1)[1]];
  const rough = Math.max((last - first) / most, 1);
  const stride = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const ticks = [html("span", {}, `step ${whole(first)}`)];
  let taken = 0.3 / most;
  for (let step = (Math.floor(first / stride) + 1) * stride; step <= last; step += stride) {
    const share = shareOfStep(step);
    if (share < taken + 0.35 / most) continue;
    ticks.push(html("span", { class: "tick", style: `left:${100 * (taken = share)}%` }, whole(step)));
  }
  return html("div", { class: "axis" }, ticks);
}

const lane = (label, body, aside = null) =>
  html("div", { class: "lane" }, html("div", { class: "label" }, label), body, html("div", { class: "aside" }, aside));

function curveLane(title, curves, height) {
  const read = curves.map((each) => ({ ...each, ...named(unpacked(each.series), ["mean", "least", "most", "faults"]) }));
  const values = read.flatMap((each) => [...each.least, ...each.most]).filter(Number.isFinite);
  const log = title !== "learning rate" && smallest(values) > 0 && largest(values) > 30 * smallest(values);
  const text = (curve, i) => {
    const range = new Set([real(curve.least[i]), real(curve.most[i])]);
    const figure = curve.faults[i] > 0 ? "not finite" : [...range].join(" to ");
    return `${hasOther ? `${runLabels[curve.run]}: ` : ""}${visible(curve.label)} ${figure}`;
  };
  const kind = ({ run }) => (run ? "other" : "");
  const node = plot({
    height,
    log,
    bands: read.map((each) => ({ low: each.least, high: each.most, kind: `${kind(each)} edged` })),
    lines: read.map((each) => ({ values: each.mean, kind: kind(each) })).reverse(),
    faults: read[0].faults.map((_, i) => largest(read.map((each) => each.faults[i]))),
    describe: (i) => [spanName(report.curveSteps[i]), ...read.map((each) => text(each, i))].join("\n"),
  });
  filled(node, {}, incidentMarks());
  return lane([html("strong", {}, title), log ? html("small", {}, "log scale") : null], node);
}

function drawCurves() {
  const titles = [...new Set(report.losses.map((each) => each.label))];
  refill(
    "curves",
    flagLane("incidents", report.incidents.map((x) => ({ ...x, severity: severityOf(x), text: incidentText(x) }))),
    flagLane("findings", report.findings.filter((x) => x.step !== null).map((x) => ({ ...x, text: visible(x.sentences[0]), place: x.places[0] }))),
    titles.map((title, i) => curveLane(visible(title), report.losses.filter((each) => each.label === title), i ? 44 : 72)),
    report.rates.length ? curveLane("learning rate", report.rates, 36) : null,
  );
}

const fartherFromOne = (a, b) => (Math.abs(Math.log(b)) > Math.abs(Math.log(a)) ? b : a);

// Against the columns just before, or 0 unless it is striking. The median over the run would hide
// a spike in a time when the site was still small.
function suddenRise(rms, i) {
  if (i < RECENT_COLUMNS / 2 || !(rms[i] >= STRIKING_RATIO * Math.min(rms[i - 1], rms[i - 3]))) return 0;
  const rise = rms[i] / usualOf(rms.subarray(Math.max(i - RECENT_COLUMNS, 0), i));
  return rise >= STRIKING_RATIO ? rise : 0;
}

// Each gives a site's value in every column.
const METRICS = {
  usual({ history: { rms, leastRms } }) {
    const [high, low] = [usualOf(rms), usualOf(leastRms)];
    return rms.map((value, i) => {
      const [rise, sudden] = [value && value / high, suddenRise(rms, i)];
      if (sudden) return Math.max(rise, sudden);
      return leastRms[i] ? fartherFromOne(rise, leastRms[i] / low) : rise;
    });
  },
  other: ({ history, other }) => history.rms.map((value, i) => (value === other?.rms[i] ? 1 : value / other?.rms[i])),
  rms: (site) => site.history.rms,
  absmax: (site) => site.history.absmax,
  zeros: (site) => site.history.zeros,
};

// Colours, their legend, and which of two cells must show where they share a pixel.
function heatScale(metric, rows) {
  if (metric === "zeros") return { ends: ["0%", "100%"], colour: (x) => colourAt(SEQUENTIAL, x), weight: (x) => x };
  const withZero = ({ colour, weight, ...rest }) =>
    ({ ...rest, zero: true, colour: (x) => (x ? colour(x) : ZERO), weight: (x) => (x ? weight(x) : 0.5) });
  if (metric === "usual" || metric === "other") {
    const ends = [times(1 / FULL_RATIO), times(FULL_RATIO)];
    // A rise counts for more than a fall, which any start from small weights brings.
    const weight = (x) => Math.max(Math.log(x), -Math.log(x) / (metric === "usual" ? 3 : 1));
    return withZero({ ends, ratios: true, colour: (x) => ratioColour(x, FULL_RATIO), weight });
  }
  // The extreme 1% at each end is cut, so that a few exploding steps do not flatten the rest.
  const sorted = Float32Array.from(rows.flatMap((row) => [...row].filter((x) => x > 0))).sort();
  const cut = Math.floor(sorted.length / 100);
  const { low, high, share } = scaleFor([sorted[cut], sorted[sorted.length - 1 - cut]], true);
  return withZero({ ends: [real(low), real(high)], colour: (x) => colourAt(SEQUENTIAL, share(x)), weight: share });
}

// A folded role is a band with a row per block. The sites between such roles share bands.
function bandsOfView() {
  if (!view.deep) return [{ sites: view.shown }];
  const bands = [];
  for (const group of view.groups) {
    if (isFolded(group)) bands.push({ group, sites: group.sites });
    else if (bands.length && !bands.at(-1).group) bands.at(-1).sites.push(...group.sites);
    else bands.push({ sites: [...group.sites] });
  }
  return bands.length > MOST_BANDS ? [{ sites: bands.flatMap((band) => band.sites) }] : bands;
}

// For each line of pixels and each column, the cell of its sites that must show.
function strikingCells(members, lines, values, scale) {
  const cells = new Array(lines * steps.length);
  members.forEach((site, row) => values.get(site).forEach((value, column) => {
    const fault = site.history.nonfinite[column] > 0;
    if (!fault && Number.isNaN(value)) return;
    const weight = fault ? Infinity : Math.min(scale.weight(value), Number.MAX_VALUE);
    const place = Math.floor((row * lines) / members.length) * steps.length + column;
    if (!(weight <= cells[place]?.weight)) cells[place] = { site, column, value, fault, weight, place };
  }));
  return cells;
}

function siteLabel(site) {
  const type = /^[\d.]*$/.test(site.label) ? html("small", {}, site.type) : null;
  return html("div", { class: "site", title: site.label }, html("span", { class: "name" }, nameOf(site)), type);
}

// The blocks' name goes on the second line, or the cut would make an encoder look like a decoder.
function roleLabel(group) {
  const [, blocks, label = group.label] = group.label.match(/^([^*]+\*)\.(.+)$/) ?? [];
  const remark = html("small", {}, blocks ? `${blocks} \u00b7 ` : "", groupType(group));
  return html("div", { class: "role", title: group.label }, html("span", { class: "name" }, nameOf({ label })), remark);
}

function heatLane({ group, sites: members }, height, values, scale) {
  const lines = Math.min(members.length, Math.floor(height));
  const cells = strikingCells(members, lines, values, scale);
  const canvas = heatMap(lines, steps.length, (line, column) => {
    const cell = cells[line * steps.length + column];
    return cell ? (cell.fault ? FAULT : scale.colour(cell.value)) : NO_DATA;
  });
  const under = (x, y) => {
    const column = Math.floor(x * steps.length);
    return cells[Math.floor(y * lines) * steps.length + column] ?? { site: members[Math.floor(y * members.length)], column };
  };
  const describe = ({ site, column, value }) => {
    const against = byId("metric").value === "usual" ? "its usual RMS" : `the RMS of ${runLabels[1]}`;
    const ratio = scale.ratios && value > 0 ? `\n${times(value)} against ${against}` : "";
    return `${site.label}, ${spanName(steps[column])}\n${historyText(site, column)}${ratio}`;
  };
  canvas.onclick = (event) => choose(under(...placeIn(canvas, event)).site);
  const caret = html("div", { class: "caret" });
  const body = html("div", { class: "heat", style: `height:${height}px` }, withTip(canvas, (x, y) => describe(under(x, y))), caret);
  caret.follow = () => {
    caret.hidden = !members.includes(view.chosen);
    caret.style.top = `${(100 * (members.indexOf(view.chosen) + 0.5)) / members.length}%`;
  };

  const ring = (cell, severity) => {
    const [x, y] = [(cell.column + 0.5) / steps.length, (Math.floor(cell.place / steps.length) + 0.5) / lines];
    const style = `left:${100 * x}%;top:${100 * y}%`;
    return withTip(html("div", { class: `ring ${severity}`, style, onclick: () => choose(cell.site) }), () => describe(cell));
  };

  // A label and the most striking ratio, for the whole band or for as many rows as have room.
  const pitch = height / members.length;
  const stride = group ? members.length : Math.ceil(14 / pitch);
  const [labels, peaks] = [[], []];
  for (let row = 0; row < members.length && (!row || row * pitch + 12 <= height); row += stride) {
    const style = `height:${Math.min(stride, members.length - row) * pitch}px`;
    const [from, to] = [row, row + stride].map((each) => Math.ceil((each * lines) / members.length) * steps.length);
    const finite = cells.slice(from, to).filter((cell) => !cell.fault && cell.value > 0);
    const peak = scale.ratios ? finite.reduce((a, b) => (a && a.weight >= b.weight ? a : b), null) : null;
    const striking = peak?.weight >= Math.log(STRIKING_RATIO);
    labels.push(filled(group ? roleLabel(group) : siteLabel(members[row]), { style }, []));
    peaks.push(html("div", { style }, peak?.weight >= Math.log(2)
      ? html("button", { class: striking ? "striking" : null, title: describe(peak), onclick: () => choose(peak.site) }, times(peak.value))
      : null));
    const faults = cells.slice(from, to).filter((cell) => cell.fault);
    if (group || stride > 1) {
      if (striking) body.append(ring(peak, "warning"));
      if (faults.length <= MOST_RINGED) body.append(...faults.map((cell) => ring(cell, "error")));
    }
  }
  return { node: lane(labels, body, peaks), cells };
}

function drawHeatMap() {
  const { shown } = view;
  if (!steps.length || !shown.length) {
    const why = steps.length ? "No site matches the filter." : "No steps were kept. Give watch() the optimizer, or call step().";
    refill("legend");
    refill("heat", html("p", { class: "muted" }, why));
    return;
  }
  const metric = byId("metric").value;
  const values = new Map(shown.map((site) => [site, METRICS[metric](site)]));
  const scale = heatScale(metric, [...values.values()]);
  const bands = bandsOfView();
  const pitch = Math.min(view.deep ? 15 : 22, (view.deep ? MAP_HEIGHT : 1.25 * MAP_HEIGHT) / shown.length);
  const loose = bands.filter((band) => !band.group).flatMap((band) => band.sites).length;
  const heightOf = ({ group, sites: { length } }) =>
    Math.round(group ? Math.max(length * pitch, 30) : Math.max(length * pitch, loose <= MOST_LABELLED ? 15 * length : 15));
  const lanes = bands.map((band) => heatLane(band, heightOf(band), values, scale));
  refill("heat", lanes.map((each) => each.node), lane(null, stepAxis(innerWidth < 700 ? 3 : 8)));

  const has = (test) => lanes.some(({ cells }) => cells.some(test));
  const swatch = (colour, text) => [html("i", { class: "swatch", style: `background:${css(colour)}` }), text];
  refill(
    "legend",
    [scale.ends[0], html("i", { style: `background:linear-gradient(90deg,${(scale.ratios ? DIVERGING : SEQUENTIAL).map(css)})` }), scale.ends[1]],
    scale.zero && has((cell) => cell.value === 0) ? swatch(ZERO, "zero") : null,
    has((cell) => cell.fault) ? swatch(FAULT, "NaN or inf") : null,
    lanes.some(({ cells }) => cells.includes(undefined)) ? swatch(NO_DATA, "no data") : null,
  );
}
