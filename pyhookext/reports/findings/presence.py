"""Values that should not be there, and sites that should."""

from collections.abc import Iterator

from pyhookext.hooks.sites import NO_GRADIENT, Site
from pyhookext.reports.contents import GRADIENT_ATS, PERIOD, Contents
from pyhookext.reports.findings.finding import Finding, found, subject
from pyhookext.reports.nonfinite import alarm


def nonfinite(contents: Contents) -> Iterator[Finding]:
    origin = contents.first_nonfinite
    if origin is None:
        return
    source, rows = (origin.name, origin.at), contents.rows
    alarms = ((alarm(site, row.record.statement.onsets), site) for site, row in rows.items())
    later = sorted((when, site) for when, site in alarms if when and site != source)
    for step, site in [(origin.step, source), *((when.step, site) for when, site in later)]:
        row, stats = rows[site], rows[site].stats
        counts = {"NaN": stats.nan, "+inf": stats.posinf, "-inf": stats.neginf}
        held = " and ".join(f"{count:,} {word}" for word, count in counts.items() if count)
        what = "is where non-finite values began," if site == source else "became non-finite"
        predicate = f"{what} in step {step}: it has held {held}."
        yield found("nonfinite", "error", row, sum(counts.values()), predicate)


def never_fired(contents: Contents) -> Iterator[Finding]:
    """An `at` with no data at all, such as the gradients of an inference run, is no finding."""
    sites, rows = contents.sites, contents.rows
    live_ats = {at for _, at in rows}
    silent: dict[str, Site] = {}
    for site in sites.wanted():
        name, at = site
        if site in rows or (rows and at not in live_ats) or _is_normal(contents, site):
            continue
        # A layer that did not run has no gradient either, which goes without saying.
        if name not in silent or (silent[name][1] in GRADIENT_ATS and at not in GRADIENT_ATS):
            silent[name] = site
    for site in silent.values():
        sentence = f"{subject(*site)} was never seen: {sites.reason(site, [], PERIOD)}"
        yield Finding("never_fired", "note", *site, 0, sentence)


def _is_normal(contents: Contents, site: Site) -> bool:
    """Inputs, integers and frozen layers ask for no gradient, so none is missing."""
    return contents.sites.notes.get(site) == NO_GRADIENT
