// All about the chosen site.

function historyChart(site) {
  const { history, other } = site;
  const node = plot({
    height: 96,
    log: true,
    leastRatio: 4,
    bands: [{ low: history.leastRms, high: history.rms, kind: "edged" }],
    lines: [
      other ? { values: other.rms, kind: "other" } : { values: history.absmax, kind: "faint" },
      { values: history.rms },
    ],
    faults: history.nonfinite,
    describe: (i) => `${spanName(steps[i])}\n${historyText(site, i)}`,
  });
  return html("figure", {}, filled(node, {}, incidentMarks()), stepAxis(3));
}

function driftSection({ drift }, section) {
  const { spans, quantiles } = report.drift;
  const windows = report.curveSteps.map(([from, to]) => spans.findIndex(([first, last]) => first <= to && from <= last));
  const rows = quantiles.map((_, i) => Float32Array.from(windows, (k) => part(drift, i, quantiles.length)[k]));
  const ranges = rows[0].map((low, i) => rows.at(-1)[i] - low).filter((range) => range > 0);
  const root = largest(ranges) > STRIKING_RATIO * smallest(ranges);
  const middle = rows.length >> 1;
  const text = (i) => rows.map((row, k) => `${+(100 * quantiles[k]).toFixed(1)}%: ${real(row[i])}`).reverse();
  const node = plot({
    height: 96,
    root,
    bands: rows.slice(0, middle).map((low, i) => ({ low, high: rows.at(-1 - i) })),
    lines: [{ values: rows[middle] }],
    describe: (i) => (windows[i] < 0 ? "" : [spanName(spans[windows[i]]), ...text(i)].join("\n")),
  });
  const figure = html("figure", {}, filled(node, {}, incidentMarks()), stepAxis(3));
  return section("Quantiles", `0.1% to 99.9%${root ? ", heights by square root" : ""}`, figure);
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

function channelsChart({ count, width }, series, figure) {
  const tallest = Math.max(largest(series.absmax.filter((x) => x >= 0)), 0);
  const bars = (key, kind) => barsPath(series[key].map((x) => Math.sqrt(x / (tallest || 1))), kind);
  const marks = figure === "zeros"
    ? [barsPath(series.zeros)]
    : [faultMarks(series), bars("absmax", "fill faint"), bars("rms")];
  marks.push(svg("text", { y: -3 }, figure === "zeros" ? "100%" : real(tallest)));
  const name = (i) => width === 1
    ? `channel ${i}`
    : `channels ${i * width} to ${Math.min((i + 1) * width, count) - 1}`;
  const describe = (i) => `${name(i)}\n${seriesText(series, i)}`;
  return chart(marks, ["channel 0", String(count - 1)], series.rms.length, describe);
}

function channelSections(site, section) {
  const { channels } = site;
  const series = named(unpacked(channels.series), report.series);
  const [usual, ...peaks] = unpacked(channels.peaks);
  const top = channels.top.map((channel, i) => `${real(peaks[i])} in #${channel}`).join(", ");
  const summary = html("p", { class: "muted" }, `Median peak ${real(usual)}. Largest: ${top}.`);
  const hint = `${whole(channels.dead)} of ${whole(channels.count)} are always zero`;
  return [
    section("By channel", "RMS and peak, heights by square root", channelsChart(channels, series, "absmax"), summary),
    site.zeros ? section("Zeros by channel", hint, channelsChart(channels, series, "zeros")) : null,
  ];
}

function drawDetail(site) {
  const section = (title, hint, ...body) =>
    html("div", {}, html("h3", {}, title, html("span", { class: "muted" }, ` ${hint}`)), body);
  const figures = [...FIGURES.map(([title, read, format]) => [title, format(read(site))]), ["RMS", real(site.rms)]];
  const facts = [site.at, site.type, site.dtype, counted(site.count, "value")].filter(Boolean);
  const stepped = steps.length > 1 && site.history.zeros.some((share) => share >= 0);
  refill(
    "detail",
    html("h2", { class: "name" }, site.label),
    html("p", { class: "muted" }, visible(facts.join(" \u00b7 "))),
    html("p", {}, site.findings.map((x) => [badge(kindName(x), x.severity, visible(x.sentence ?? "")), " "])),
    site.remarks.map((remark) => html("p", { class: "warning" }, `${report.remarks[remark]}.`)),
    html("dl", {}, figures.map(([title, text]) => html("div", {}, html("dt", {}, title), html("dd", {}, text)))),
    stepped ? section("By step", `${site.other ? "RMS of both runs" : "RMS and peak"}, log scale`, historyChart(site)) : null,
    stepped && site.drift ? driftSection(site, section) : null,
    site.bars ? section("Values", "0.1% to 99.9%, heights by square root", valuesChart(site.bars)) : null,
    site.octaves ? section("Magnitudes", "against the range of fp16 and fp8", magnitudesChart(site.octaves)) : null,
    site.channels ? channelSections(site, section) : null,
  );
}
