"""The figures of a run that belong to no layer: its loss and its learning rates."""

from typing import NamedTuple

from torch import Tensor

from pyhookext.kernels import moments
from pyhookext.record.record import LEARNING_RATE, MODEL_OUTPUT, Record
from pyhookext.statistics.figures import figure

# Accumulation gives a step a few losses. Far more values are logits, from a call without labels.
_MOST_OVER_FEWEST = 1000


class Curve(NamedTuple):
    label: str
    steps: Tensor
    # The mean in each step. NaN where anything was not finite.
    values: Tensor


def losses(record: Record) -> list[Curve]:
    """The scalars that the model returns, and a tap that is named "loss"."""
    curves: list[Curve] = []
    for place in record.at(MODEL_OUTPUT, "output", "input"):
        info = record.sites[place]
        tapped = info.name == "loss" and info.name not in record.chosen.kinds
        label = info.name.removeprefix(":") or "loss"
        if (tapped or "scalar" in info.remarks) and all(x.label != label for x in curves):
            curves += _curve(record, place, label)
    return curves


def learning_rates(record: Record) -> list[Curve]:
    """Groups with the same rates share a curve."""
    places = sorted(record.at(LEARNING_RATE), key=lambda n: record.sites[n].name.zfill(9))
    curves: list[Curve] = []
    for place in places:
        for new in _curve(record, place, f"group {record.sites[place].name}"):
            if not any(x.steps.equal(new.steps) and x.values.equal(new.values) for x in curves):
                curves.append(new)
    if len(curves) == 1:
        return [curves[0]._replace(label="learning rate")]
    return [each._replace(label=f"learning rate of {each.label}") for each in curves]


def _curve(record: Record, place: int, label: str) -> list[Curve]:
    steps, words = record.history.of(place)
    if not len(steps):
        return []
    each = moments.unpack(words)
    counts = moments.count_of(each)
    values = figure(each, "mean").where(each.finite == counts, float("nan"))
    kept = counts <= _MOST_OVER_FEWEST * counts.min()
    return [Curve(label, steps[kept], values[kept])]
