"""Where the first NaN or infinity came from."""

from collections.abc import Mapping
from dataclasses import dataclass

from pyhookext.hooks.sites import Site
from pyhookext.kernels.statement import Onset, Onsets

# Only here can -inf be a mask.
_FORWARD_ATS = ("input", "output")


@dataclass(frozen=True)
class NonFinite:
    step: int
    name: str
    at: str

    def __str__(self) -> str:
        return f"the {self.at} of {self.name!r}, in step {self.step}"


def alarm(site: Site, onsets: Onsets) -> Onset | None:
    """When the site first held a value that is surely a fault."""
    faults = (onsets.nan_or_posinf, None if site[1] in _FORWARD_ATS else onsets.neginf)
    return min(filter(None, faults), default=None)


def first_nonfinite(
    onsets: Mapping[Site, Onsets], ever: Mapping[Site, Onsets] | None = None
) -> NonFinite | None:
    """The first alarm, traced back to where it began.

    A layer that gave -inf is to blame only if it never had before, and each observation from there
    to the alarm was the first -inf of its site too. `ever` is for `onsets` that cover less.
    """
    alarms = [(when, site) for site, each in onsets.items() if (when := alarm(site, each))]
    if not alarms:
        return None
    when, site = min(alarms)
    first_neginf = {each.neginf: site for site, each in (ever or onsets).items()}
    while (before := Onset(when.step, when.order - 1)) in first_neginf:
        when, site = before, first_neginf[before]
    return NonFinite(when.step, *site)
