// The data of data.py, as sites, roles and a time axis.

const report = JSON.parse(byId("data").textContent);
const { steps } = report;
const runLabels = report.labels.map(visible);
const hasOther = report.histories.length > 1;

function unpacked(text, Type = Float32Array) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return new Type(bytes.buffer);
}
const unpackedShares = (text) => Float32Array.from(unpacked(text, Uint16Array), (root) => (root / 0xffff) ** 2);
// The i-th of `count` equal parts.
const part = (values, i, count) => values.subarray((i * values.length) / count, ((i + 1) * values.length) / count);
const named = (values, names) => Object.fromEntries(names.map((name, i) => [name, part(values, i, names.length)]));

function readSites() {
  const count = report.names.uses.length;
  const word = ({ words, uses }, place) => words[uses[place]];
  const figures = Object.entries(report.figures).map(([key, text]) => [key, unpacked(text, Float64Array)]);
  const histories = report.histories.map((text) => unpacked(text));
  const [ends, bars] = report.bars ? [unpacked(report.bars.ends, Float64Array), unpackedShares(report.bars.shares)] : [];
  const octaves = report.octaves && unpackedShares(report.octaves.shares);
  const drift = report.drift && unpacked(report.drift.values);
  let octavesRead = 0;
  return Array.from({ length: count }, (_, place) => {
    const [dtype, ...remarks] = word(report.traits, place);
    const [history, other] = histories.map((values) => named(part(values, place, count), report.series));
    const name = word(report.names, place);
    const site = { place, name, label: visible(name) || "(model)", dtype, remarks, history, findings: [] };
    for (const [key, values] of figures) site[key] = values[place];
    if (other?.zeros.some((share) => share >= 0)) site.other = other;
    if (ends && Number.isFinite(ends[2 * place + 1])) {
      site.bars = { low: ends[2 * place], high: ends[2 * place + 1], shares: part(bars, place, count) };
    }
    if (report.octaves?.lengths[place]) {
      const shares = octaves.subarray(octavesRead, (octavesRead += report.octaves.lengths[place]));
      site.octaves = { first: report.octaves.firsts[place], shares };
    }
    if (drift && site.bars) site.drift = part(drift, place, count);
    site.channels = report.channels[place];
    return site;
  });
}

const byPlace = readSites();
const roles = report.roles.map(([pattern, at, type, places, numbers]) => {
  // The blocks' outputs are shown with those of the layers.
  const blocks = at === "block_output";
  const role = { label: visible(pattern), type: blocks ? "block" : visible(type), blocks };
  role.sites = places.map((place, i) => Object.assign(byPlace[place], {
    role, at, tab: blocks ? "output" : at, type: role.type, depth: numbers[i].join("."),
  }));
  return role;
});
const sites = [...roles.filter((role) => role.blocks).flatMap((role) => role.sites), ...byPlace.filter((site) => site.role && !site.role.blocks)];
const siteAt = (place) => (byPlace[place]?.role ? byPlace[place] : null);
for (const finding of report.findings) {
  finding.places.forEach((place, i) => siteAt(place)?.findings.push({ ...finding, listed: i === 0, sentence: finding.sentences[i] }));
}

const kindName = ({ kind }) => visible(kind).replaceAll("_", " ").replace("nonfinite", "non-finite");
const nameOf = ({ label }) => html("bdi", { dir: "ltr" }, label);
const usualOf = (values) => median(values.filter((value) => value > 0));
const spanName = ([first, last]) => (first === last ? `step ${whole(first)}` : `steps ${whole(first)} to ${whole(last)}`);

// Where a step lies on a time axis, from 0 to 1. Null if it is before all that were kept.
function shareOfStep(step) {
  const spans = report.curveSteps;
  const i = spans.findLastIndex(([first]) => first <= step);
  if (i < 0) return null;
  const [[first, last], next] = [spans[i], spans[i + 1]?.[0] ?? step + 1];
  const within = step <= last ? (step - first + 0.5) / (last - first + 1) : 0.5 + (step - last) / (next - last);
  return Math.min((i + within) / spans.length, 1);
}

function seriesText(series, i) {
  const figures = [];
  if (series.rms[i] >= 0) {
    const range = new Set([real(series.leastRms[i]), real(series.rms[i])]);
    figures.push(`RMS ${[...range].join(" to ")}`, `peak ${real(series.absmax[i])}`);
  }
  if (series.zeros[i] > 0) figures.push(`${percent(series.zeros[i])} zeros`);
  if (series.nonfinite[i] > 0) figures.push(`${whole(series.nonfinite[i])} non-finite`);
  return figures.join(", ") || "no data";
}

const historyText = (site, i) => (hasOther
  ? [site.history, site.other].map((each, run) => `${runLabels[run]}: ${each ? seriesText(each, i) : "no data"}`).join("\n")
  : seriesText(site.history, i));

// What is on show. `groups` holds the roles that have any of the `shown` sites, with just those.
const view = { tab: null, chosen: null, shown: [], groups: [], deep: false };
const isFolded = (group) => group.sites.length >= report.limits.folded;
const groupType = (group) => `${whole(group.sites.length)} \u00d7 ${group.type || "site"}`;
