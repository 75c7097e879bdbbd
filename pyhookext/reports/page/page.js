// The head of the page, and what a click or the filter does to the rest.

function choose(site) {
  view.chosen = site;
  if (view.tab !== site.tab || !view.shown.includes(site)) {
    if (!matches(site)) byId("filter").value = "";
    view.tab = site.tab;
    drawOverview();
  }
  markChosen();
  scrollTableTo(site.row);
  drawDetail(site);
}

function markChosen() {
  for (const mark of document.querySelectorAll(".caret, .dot")) mark.follow();
  drawTable();
}

function matches(site) {
  const wanted = byId("filter").value.trim().toLowerCase();
  return [site.label, site.role.label, site.type, ...site.remarks, ...site.findings.map(kindName)].join(" ").toLowerCase().includes(wanted);
}

function drawOverview() {
  const button = (tab) => {
    const inTab = sites.filter((site) => site.tab === tab);
    const onclick = () => choose(inTab.find((site) => site.name === view.chosen.name) ?? inTab[0]);
    return html("button", { "aria-pressed": tab === view.tab, onclick }, visible(tab));
  };
  refill("ats", [...new Set(byPlace.filter((site) => site.role).map((site) => site.tab))].map(button));
  view.shown = sites.filter((site) => site.tab === view.tab && matches(site));
  const shown = new Set(view.shown);
  view.groups = roles.map((role) => ({ ...role, role, sites: role.sites.filter((site) => shown.has(site)) })).filter((group) => group.sites.length);
  view.deep = view.shown.length > report.limits.unfolded;
  drawHeatMap();
  drawDepths();
}

function drawSummary() {
  const { run } = report;
  const facts = [counted(sites.filter((site) => !site.role.blocks).length, "site"), counted(run.steps, "step")];
  if (run.every > 1) facts.push(`one in ${whole(run.every)} recorded`);
  if (run.ranks > 1) facts.push(`${run.ranks} ranks`);
  if (run.scaled) facts.push("gradients unscaled");
  byId("summary").textContent = facts.join(" \u00b7 ");
  refill("runs", hasOther ? runLabels.map((label, i) => html("span", { class: i ? "other" : null }, label)) : null);
  Object.assign(byId("note"), { hidden: !report.note, textContent: report.note.split("\n").map(visible).join("\n") });
}

const entry = (source, severity, ...body) =>
  html("div", { class: "finding" }, html("div", {}, badge(kindName(source), severity, severity)), html("div", {}, body));
const linked = (site, text) => (site ? html("button", { onclick: () => choose(site) }, text) : html("span", {}, text));
const folded = (summary, body) => html("details", {}, html("summary", {}, summary), html("div", {}, body));

// The first is whole. The others open from their first lines.
function incidentEntries() {
  const [first, ...rest] = report.incidents;
  if (!first) return [];
  const inFull = (incident) => html("pre", {}, linked(siteAt(incident.place), incidentText(incident)));
  const brief = (incident) => {
    const [summary, ...lines] = incidentText(incident).split("\n");
    return lines.length ? folded(summary, html("pre", {}, linked(siteAt(incident.place), lines.join("\n")))) : inFull(incident);
  };
  const unlisted = report.incidentCount - report.incidents.length;
  const later = [rest.map(brief), unlisted ? html("span", { class: "muted" }, `The JSON has ${counted(unlisted, "other")} between these.`) : null];
  return [entry({ kind: "incident" }, severityOf(first), inFull(first), rest.length ? folded(counted(report.incidentCount - 1, "more incident"), later) : null)];
}

function findingEntry(finding) {
  const [first, ...others] = finding.sentences.map((text, i) => linked(siteAt(finding.places[i]), visible(text)));
  const unlisted = finding.places.length - finding.sentences.length;
  if (unlisted) others.push(html("span", { class: "muted" }, `The JSON lists the other ${whole(unlisted)}.`));
  return entry(finding, finding.severity, first, others.length ? folded(counted(finding.places.length - 1, "other site"), others) : null);
}

function drawFindings() {
  const [advice, others] = [true, false].map((wanted) => report.findings.filter((each) => each.advice === wanted));
  const entries = [...incidentEntries(), ...others.map(findingEntry)];
  refill(
    "findings",
    entries.length ? entries : html("p", { class: "finding muted" }, "No findings."),
    advice.length ? folded(`${counted(advice.length, "note")} on running in a lower precision`, advice.map(findingEntry)) : null,
  );
}

// The site of the gravest finding, or else the one that rose highest above its usual level.
function firstChoice() {
  const grave = report.findings.filter((each) => each.severity !== "note").map((each) => each.places[0]);
  const blamed = [...report.incidents.filter((each) => !each.run).map((each) => each.place), ...grave].map(siteAt).find(Boolean);
  const rise = (site) => largest(site.history.rms.filter((value) => value > 0)) / usualOf(site.history.rms) || 0;
  const inTab = sites.filter((site) => site.tab === sites[0].tab);
  const rises = inTab.map(rise);
  return blamed ?? (largest(rises) >= STRIKING_RATIO ? inTab[rises.indexOf(largest(rises))] : inTab.find((site) => !site.role.blocks) ?? sites[0]);
}

drawSummary();
drawFindings();
if (sites.length) {
  if (hasOther) byId("metric").prepend(html("option", { value: "other", selected: "" }, `RMS against ${runLabels[1]}`));
  byId("filter").oninput = byId("metric").onchange = () => {
    drawOverview();
    markChosen();
  };
  if (steps.length > 1) drawCurves();
  drawLoads();
  choose(firstChoice());
} else {
  document.querySelector("main").remove();
}
