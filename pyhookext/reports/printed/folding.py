"""Finds the sites that must keep their own rows when their roles are folded."""

import math
import statistics
from collections.abc import Sequence

from pyhookext.record.record import Record
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.roles import Role

# How far from the blocks before it a site must be, by a ratio or in its share of zeros.
_RATIO, _ZEROS = 8, 0.4
_NEIGHBOURS = 3
_MOST_PER_ROLE = 3


class Exceptions:
    """Compares with neighbours and not with a role's median, since a trend with depth is usual."""

    def __init__(self, record: Record, findings: Sequence[Finding]) -> None:
        figures, self._sites = record.figures, record.sites
        self._rms, self._peak = (figures[key].nan_to_num(0).tolist() for key in ("rms", "absmax"))
        self._zeros = (figures["zeros"] / figures["count"]).nan_to_num(0).tolist()
        self._nonfinite = (figures["count"] > record.moments.finite).tolist()
        self._named = {(x.name, x.at): x.kind for x in reversed(findings) if x.severity != "note"}

    def of(self, role: Role) -> dict[int, str]:
        """The places that findings name and those that stand out most, each with the reason."""
        # A fault spreads forward through values, and backward through gradients.
        places = role.places[::-1] if "grad" in role.at else role.places
        scored = []
        for n, place in enumerate(places):
            start = max(n - _NEIGHBOURS, 0)
            others = [x for x in places[start : start + _NEIGHBOURS + 1] if x != place]
            score, reason = self._difference(place, places[n - 1 if n else 1], others)
            if score >= _RATIO:
                scored.append((-score, n, place, reason))
        reasons = {place: reason for *_, place, reason in sorted(scored)[:_MOST_PER_ROLE]}
        for place in places:
            if kind := self._named.get(self._sites[place].site):
                reasons[place] = ": ".join(filter(None, (kind, reasons.get(place))))
        return {place: reasons[place] for place in role.places if place in reasons}

    def _difference(self, place: int, previous: int, others: list[int]) -> tuple[float, str]:
        """Only the first of several that are off alike differs from the previous one."""
        if self._nonfinite[place] and not any(self._nonfinite[x] for x in (previous, *others[:1])):
            return math.inf, "not finite, unlike its neighbours"
        found = [(0.0, "")]
        for figure, values in (("RMS", self._rms), ("peak", self._peak)):
            own = values[place]
            if _factor(own, values[previous]) >= _RATIO:
                usual = statistics.median(values[x] for x in others)
                ratio = f"{own / usual:.3g} times its neighbours'" if usual else "above 0"
                found.append((_factor(own, usual), f"{figure} {ratio}"))
        zeros = self._zeros
        if all(abs(zeros[place] - zeros[x]) >= _ZEROS for x in others):
            found.append((_RATIO, f"its neighbour has {zeros[previous]:.0%} zeros"))
        return max(found)


def _factor(a: float, b: float) -> float:
    """How many times the smaller goes into the larger."""
    low, high = sorted((a, b))
    return high / low if low else math.inf if high else 1
