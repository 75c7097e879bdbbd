// Small charts side by side: each role against depth, and each mixture's experts.

const MOST_PANELS = 48;

const panel = (source, remark, ...body) => html(
  "figure",
  {},
  html("figcaption", {}, html("span", { class: "name", title: source.label }, nameOf(source)), html("small", {}, remark)),
  body,
);
const endsAxis = (first, last) => html("div", { class: "axis ends" }, html("span", {}, first), html("span", {}, last));

// The usual, least and largest RMS of a step.
function levelsOf(history, overall) {
  const [highs, lows] = [history?.rms, history?.leastRms].map((values) => values?.filter((value) => value >= 0) ?? []);
  if (!highs.length) return { usual: overall, low: overall, high: overall };
  return { usual: median(highs.map((high, i) => (high + lows[i]) / 2)), low: smallest(lows), high: largest(highs) };
}

function depthPanel(source, remark, members, nameAt) {
  const [own, other] = [(site) => levelsOf(site.history, site.rms), (site) => levelsOf(site.other, NaN)].map((read) => members.map(read));
  const column = (levels, key) => levels.map((each) => each[key]);
  const text = ({ usual, low, high }) => `usual RMS ${real(usual)}, from ${real(low)} to ${real(high)}`;
  const node = plot({
    height: source.wide ? 110 : 64,
    log: true,
    leastRatio: 10,
    bands: [{ low: column(own, "low"), high: column(own, "high"), kind: "edged" }],
    lines: [{ values: column(other, "usual"), kind: "other" }, { values: column(own, "usual") }],
    faults: members.map((site) => largest(site.history.nonfinite.filter((count) => count > 0))),
    describe: (i) => [members[i].label, text(own[i]), ...(members[i].other ? [`${runLabels[1]}: ${text(other[i])}`] : [])].join("\n"),
  });
  node.onclick = (event) => choose(members[Math.floor(placeIn(node, event)[0] * members.length)]);
  const dot = html("div", { class: "dot" });
  dot.follow = () => {
    const i = members.indexOf(view.chosen);
    dot.hidden = !(own[i]?.usual >= 0);
    if (!dot.hidden) dot.style = `left:${(100 * (i + 0.5)) / members.length}%;top:${96 - 92 * node.scale.share(own[i].usual)}%`;
  };
  node.append(dot);
  return panel(source, remark, node, endsAxis(nameAt(members[0]), nameAt(members.at(-1))));
}

function drawDepths() {
  const folded = view.deep ? view.groups.filter(isFolded) : [];
  const panels = folded.slice(0, MOST_PANELS).map((group) => depthPanel(group, group.type, group.sites, (site) => site.depth));
  const layers = view.shown.filter((site) => !site.role.blocks);
  if (!panels.length && layers.length > 3) {
    panels.push(depthPanel({ label: "", wide: true }, "in the model's order", layers, (site) => site.label));
  }
  const more = folded.length - MOST_PANELS;
  byId("depths").parentNode.hidden = !panels.length;
  refill("depths", panels, more > 0 ? html("p", { class: "muted" }, `Filter to see ${counted(more, "more role")}.`) : null);
}

function loadPanel({ name, shares, series }) {
  const count = shares.length;
  const busiest = shares.indexOf(largest(shares));
  const idle = shares.filter((share) => share === 0).length;
  const remark = `#${busiest} takes ${percent(shares[busiest])}${idle ? `, ${idle} idle` : ""}`;
  const top = Math.max(shares[busiest], 2 / count);
  const bars = withTip(
    html("div", { class: "plot", style: "height:44px" }, svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" },
      barsPath(shares.map((share) => share / top)),
      svg("path", { class: "limit", d: `M0 ${HEIGHT * (1 - 1 / count / top)}h${WIDTH}` }),
    ), html("div", { class: "scale" }, html("span", {}, percent(top)))),
    (x) => `expert ${Math.floor(x * count)}: ${percent(shares[Math.floor(x * count)])}`,
  );
  const parts = [bars, endsAxis("expert 0", String(count - 1))];
  if (series) {
    const [values, spans] = [unpacked(series), report.loadSteps];
    const shareAt = (expert, column) => values[expert * spans.length + column];
    const canvas = heatMap(count, spans.length, (...cell) => (shareAt(...cell) >= 0 ? ratioColour(shareAt(...cell) * count, Math.min(count, 8)) : NO_DATA));
    withTip(canvas, (x, y) => {
      const [expert, column] = [Math.floor(y * count), Math.floor(x * spans.length)];
      return `expert ${expert}, ${spanName(spans[column])}: ${shareAt(expert, column) >= 0 ? percent(shareAt(expert, column)) : "no data"}`;
    });
    const scale = html("div", { class: "scale" }, html("span", {}, "#0"), html("span", {}, `#${count - 1}`));
    parts.push(html("div", { class: "heat", style: `height:${Math.max(count, 48)}px` }, canvas, scale, incidentMarks()), stepAxis(2));
  }
  return panel({ label: visible(name) }, remark, parts);
}

function drawLoads() {
  byId("loads").parentNode.hidden = !report.loads.length;
  refill("loads", report.loads.map((load) => loadPanel({ ...load, shares: unpacked(load.shares) })));
}
