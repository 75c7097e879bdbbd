// The table. In a deep model a role is one row, which opens into its sites.

const SEVERITIES = ["error", "warning", "note"];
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
// Without a key, the order is the model's.
const SORT_KEYS = [["name", null], ["type", (site) => site.type], ...FIGURES];
const table = { sort: 0, descending: false, opened: new Set() };

function addedUp(members) {
  const sum = (read, among = members) => among.reduce((total, site) => total + read(site), 0);
  const totals = Object.fromEntries(["count", "zeros", "nan", "posinf", "neginf"].map((key) => [key, sum((site) => site[key])]));
  const finiteIn = (site) => site.count - site.nan - site.posinf - site.neginf;
  const [some, finite] = [members.filter(finiteIn), finiteIn(totals)];
  const mean = sum((site) => site.mean * (finiteIn(site) / finite), some);
  const squares = sum((site) => (finiteIn(site) - 1) * (site.std || 0) ** 2 + finiteIn(site) * (site.mean - mean) ** 2, some);
  const [min, max] = [smallest(some.map((site) => site.min)), largest(some.map((site) => site.max))];
  return { ...totals, mean: finite ? mean : NaN, std: finite > 1 ? Math.sqrt(squares / (finite - 1)) : NaN, min, max };
}

function tableRow(source, members, attributes, type, figures, picture) {
  const findings = members.flatMap((site) => site.findings);
  const worst = SEVERITIES.flatMap((each) => findings.filter((x) => x.severity === each))[0];
  const kinds = [...new Set(findings.map(kindName))].join(", ");
  return html(
    "tr",
    attributes,
    html(
      "td",
      {},
      html("button", { class: "name", title: source.label }, nameOf(source)),
      worst ? badge(kindName(worst), `${worst.severity} ${worst.listed ? "listed" : ""}`, kinds) : null,
      [...new Set(members.flatMap((site) => site.remarks))].map((remark) => badge(remark, "note", report.remarks[remark])),
    ),
    html("td", { class: "type muted", title: type }, type),
    FIGURES.map(([, read, format]) => html("td", {}, format(read(figures)))),
    html("td", {}, picture && svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" }, picture)),
  );
}

function siteRow(site, nested) {
  site.row ??= tableRow(site, [site], { onclick: () => choose(site) }, site.type, site, site.bars ? barsPath(rooted(site.bars.shares)) : null);
  site.row.className = `${nested ? "nested" : ""} ${site === view.chosen ? "chosen" : ""}`;
  return site.row;
}

function groupRows(group) {
  if (!isFolded(group)) return group.sites.map((site) => siteRow(site, false));
  const { role, sites: members } = group;
  const open = table.opened.has(role);
  const onclick = () => {
    if (!table.opened.delete(role)) table.opened.add(role);
    drawTable();
    role.row.querySelector("button").focus({ preventScroll: true });
  };
  role.row = tableRow(group, members, { class: "group", onclick }, groupType(group), addedUp(members), null);
  role.row.querySelector("button").setAttribute("aria-expanded", open);
  const stays = (site) => open || site === view.chosen || site.findings.some((each) => each.listed);
  return [role.row, ...members.filter(stays).map((site) => siteRow(site, true))];
}

function drawTable() {
  const heading = ([title], i) => {
    const onclick = () => {
      // Numbers start with the largest, and words with the first.
      table.descending = table.sort === i ? !table.descending : i >= 2;
      table.sort = i;
      drawTable();
      byId("headings").children[i].firstChild.focus({ preventScroll: true });
    };
    const direction = table.descending ? "descending" : "ascending";
    return html("th", { "aria-sort": table.sort === i ? direction : null }, html("button", { onclick }, title));
  };
  refill("headings", SORT_KEYS.map(heading), html("th", {}, view.shown.some((site) => site.bars) ? "histogram" : ""));

  const read = SORT_KEYS[table.sort][1];
  const inOrder = (list) => (table.descending ? list.toReversed() : list);
  const compare = (first, second) => {
    const [a, b] = [read(first), read(second)];
    return Number.isNaN(a) - Number.isNaN(b) || ((a > b) - (a < b)) * (table.descending ? -1 : 1);
  };
  refill("rows", view.deep && !read
    ? inOrder(view.groups).map(groupRows)
    : (read ? view.shown.toSorted(compare) : inOrder(view.shown)).map((site) => siteRow(site, false)));
  const remarks = [...new Set(view.shown.flatMap((site) => site.remarks))];
  refill("footnotes", remarks.map((each) => html("p", {}, badge(each, "note"), ` ${report.remarks[each]}.`)));
}

// scrollIntoView would move the whole page too.
function scrollTableTo(row) {
  const box = row.closest(".scroll");
  const offset = row.offsetTop - box.scrollTop;
  if (offset < 0 || offset > box.clientHeight) box.scrollTop = row.offsetTop - box.clientHeight / 3;
}
