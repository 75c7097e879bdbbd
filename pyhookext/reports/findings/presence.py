"""Values that should not be there, and sites that should."""

from collections.abc import Iterator

from pyhookext.hooks.sites import NO_GRADIENT, Site
from pyhookext.record.nonfinite import faults, origin
from pyhookext.record.record import Record
from pyhookext.reports.findings.columns import GRADIENT_ATS
from pyhookext.reports.findings.finding import Finding, found, subject

PERIOD = "before this report"


def nonfinite(record: Record) -> Iterator[Finding]:
    if not (every := faults(record)):
        return
    source = origin(record, every[0])
    later = [x for x in every if x.site != source.site and x.site[1] in record.chosen.ats]
    for onset in (source, *later):
        counts = {"NaN": onset.nan, "+inf": onset.posinf, "-inf": onset.neginf}
        held = " and ".join(f"{count:,} {word}" for word, count in counts.items() if count)
        what = "is where non-finite values began," if onset is source else "became non-finite"
        # A state of version 1 has the counts only while that step is in its history.
        predicate = f"{what} in step {onset.step}{f', with {held}' if held else ''}."
        where = onset.where
        yield found("nonfinite", "error", (where.name, where.at), sum(counts.values()), predicate)


def never_fired(record: Record) -> Iterator[Finding]:
    """An `at` with no data at all, such as the gradients of an inference run, is no finding."""
    chosen = record.chosen
    live_ats = {at for _, at in record.index if at in chosen.ats}
    silent: dict[str, Site] = {}
    for site in chosen.wanted():
        name, at = site
        # Inputs, integers and frozen layers ask for no gradient, so none is missing.
        normal = chosen.notes.get(site) == NO_GRADIENT
        if site in record.index or (live_ats and at not in live_ats) or normal:
            continue
        # A layer that did not run has no gradient either, which goes without saying.
        if name not in silent or (silent[name][1] in GRADIENT_ATS and at not in GRADIENT_ATS):
            silent[name] = site
    for site in silent.values():
        sentence = f"{subject(*site)} was never seen: {chosen.reason(site, [], PERIOD)}"
        yield Finding("never_fired", "note", *site, 0, sentence)
