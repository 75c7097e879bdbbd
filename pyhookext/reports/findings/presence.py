"""Sites that were asked for and never gave a value."""

from collections.abc import Iterator

from pyhookext.hooks.sites import NO_GRADIENT, Site
from pyhookext.record.record import Record
from pyhookext.reports.findings.columns import GRADIENT_ATS
from pyhookext.reports.findings.finding import Finding, subject

PERIOD = "before this report"


def never_fired(record: Record) -> Iterator[Finding]:
    """An `at` with no data at all, such as the gradients of an inference run, is no finding."""
    chosen = record.chosen
    live_ats = {at for _, at in record.index if at in chosen.ats}
    silent: dict[str, Site] = {}
    for site in chosen.wanted():
        name, at = site
        # Inputs, integers and frozen layers ask for no gradient, so none is missing.
        normal = chosen.notes.get(site) == NO_GRADIENT
        # Fused attention takes a dropout's probability and never calls it.
        normal |= bool(live_ats) and "Dropout" in chosen.kinds.get(name, "")
        if site in record.index or (live_ats and at not in live_ats) or normal:
            continue
        # A layer that did not run has no gradient either, which goes without saying.
        if name not in silent or (silent[name][1] in GRADIENT_ATS and at not in GRADIENT_ATS):
            silent[name] = site
    for site in silent.values():
        sentence = f"{subject(*site)} was never seen: {chosen.reason(site, [], PERIOD)}"
        yield Finding("never_fired", "note", *site, 0, sentence)
