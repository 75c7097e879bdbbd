"""Where the first NaN or infinity came from."""

from dataclasses import dataclass
from typing import NamedTuple

from pyhookext.hooks.sites import Site
from pyhookext.kernels import site_state
from pyhookext.record.record import BLOCK_OUTPUT, MODEL_INPUT, MODEL_OUTPUT, Record

# Only here can -inf be a mask.
FORWARD_ATS = ("input", "output", MODEL_INPUT, MODEL_OUTPUT, BLOCK_OUTPUT)


@dataclass(frozen=True)
class NonFinite:
    step: int
    name: str
    at: str

    def __str__(self) -> str:
        return f"the {self.at} of {self.name!r}, in step {self.step}"


class Onset(NamedTuple):
    """When a site first held a kind of non-finite value, and its counts in that step."""

    step: int
    order: int
    site: Site
    nan: int
    posinf: int
    neginf: int

    @property
    def where(self) -> NonFinite:
        return NonFinite(self.step, self.site[0], self.site[1].removeprefix("model_"))


def onsets(record: Record, kind: int) -> list[Onset]:
    """Kind 0 is NaN or +inf, and kind 1 is -inf."""
    places = record.onsets[:, kind, site_state.ORDER].nonzero()[:, 0]
    pairs = zip(places.tolist(), record.onsets[places, kind].tolist(), strict=True)
    return [Onset(step, order, record.sites[n].site, *held) for n, (order, step, *held) in pairs]


def faults(record: Record) -> list[Onset]:
    """Each site's first value that is surely a fault, in the order of execution.

    What the model is given is none, since a model may take NaN for a missing value. A block's
    output is none either, since a monitor cannot be asked for it.
    """
    negative = [each for each in onsets(record, 1) if each.site[1] not in FORWARD_ATS]
    first: dict[Site, Onset] = {}
    for each in sorted([*onsets(record, 0), *negative]):
        if each.site[1] not in (MODEL_INPUT, BLOCK_OUTPUT):
            first.setdefault(each.site, each)
    return list(first.values())


def origin(record: Record, fault: Onset) -> Onset:
    """A fault, traced back to where it began.

    A layer that gave -inf is to blame only if it never had before, and each observation from there
    to the fault was the first -inf of its site too.
    """
    first_neginf = {(each.step, each.order): each for each in onsets(record, 1)}
    step, order = fault.step, fault.order
    while earlier := first_neginf.get((step, order := order - 1)):
        if earlier.site[1] in record.chosen.ats:
            fault = earlier
    return fault


def first_nonfinite(record: Record) -> NonFinite | None:
    found = faults(record)
    return origin(record, found[0]).where if found else None
