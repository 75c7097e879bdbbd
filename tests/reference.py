"""The figures by NumPy in float64, with no code of the library, and the promised tolerances."""

import math

import numpy as np
import pytest
import torch

COUNTS = ("count", "nan", "posinf", "neginf", "zeros")


def values_of(*tensors):
    return np.concatenate([t.detach().cpu().double().flatten().numpy() for t in tensors])


def figures_of(values):
    finite = values[np.isfinite(values)]
    counts = {
        "count": values.size,
        "nan": int(np.isnan(values).sum()),
        "posinf": int(np.isposinf(values).sum()),
        "neginf": int(np.isneginf(values).sum()),
        "zeros": int((values == 0).sum()),
    }
    if not finite.size:
        undefined = dict.fromkeys(("mean", "std", "min", "max", "absmax", "rms"), math.nan)
        return {**counts, **undefined, "l1": 0.0, "l2": 0.0}
    absmax = float(np.abs(finite).max())
    scale = math.ldexp(1, math.frexp(absmax)[1] - 1)
    scaled = finite / scale
    return {
        **counts,
        "mean": float(scaled.mean()) * scale,
        "std": float((scaled - scaled[0]).std(ddof=1)) * scale if finite.size > 1 else math.nan,
        "min": float(finite.min()),
        "max": float(finite.max()),
        "absmax": absmax,
        "rms": math.sqrt(np.square(scaled).mean()) * scale,
        "l1": float(np.abs(scaled).sum()) * scale,
        "l2": math.sqrt(np.square(scaled).sum()) * scale,
    }


def assert_figures(found, values):
    """`found(name)` must give the figures of `values`."""
    expected = figures_of(values)
    for name, value in expected.items():
        if name in (*COUNTS, "min", "max", "absmax"):
            tolerance = {"rel": 0, "abs": 0}
        elif name == "mean" and not math.isnan(value):
            tolerance = {"rel": 0, "abs": 1e-6 * expected["rms"] + 5e-324}
        else:
            tolerance = {"rel": 1e-5, "abs": 1e-322}
        assert found(name) == pytest.approx(value, nan_ok=True, **tolerance), (
            name,
            found(name),
            value,
        )


def assert_histogram(histogram, values, bins=None):
    finite = values[np.isfinite(values)]
    found = np.array([histogram.below, *histogram.counts.tolist(), histogram.above])
    if bins is None:
        # Bins are mirrored about zero: each includes its edge that is nearer to zero.
        positive = histogram.edges[histogram.edges > 0].numpy()
        distance = np.searchsorted(positive, np.abs(finite), side="right")
        indices = len(positive) + np.where(finite < 0, -distance, distance)
        expected = np.bincount(indices, minlength=len(found))
    else:
        inside = torch.histc(torch.from_numpy(finite), bins.n, bins.low, bins.high).long().tolist()
        expected = np.array([(finite < bins.low).sum(), *inside, (finite > bins.high).sum()])
    np.testing.assert_array_equal(found, expected)


def assert_stats(stats, *tensors, bins=None):
    """`stats` must describe all of `tensors` together."""
    values = values_of(*tensors)
    assert_figures(lambda name: getattr(stats, name), values)
    if stats.histogram is not None:
        assert_histogram(stats.histogram, values, bins)


def assert_channels(stats, tensors, dim, masks=None, bins=None):
    """`stats` must describe what `masks` keep of `tensors`, whole and per channel."""
    rows = []
    for tensor, mask in zip(tensors, masks or [None] * len(tensors), strict=True):
        kept = torch.ones((), dtype=torch.bool) if mask is None else mask.cpu().bool()
        kept = kept.reshape(*kept.shape, *[1] * (tensor.dim() - kept.dim())).expand_as(tensor)
        pairs = zip(tensor.cpu().double().unbind(dim), kept.unbind(dim), strict=True)
        rows.append([values[keep] for values, keep in pairs])
    assert_stats(stats, torch.empty(0), *(each for row in rows for each in row), bins=bins)
    channels = stats.channels
    assert len(channels) == len(rows[0])
    for c, parts in enumerate(zip(*rows, strict=True)):
        assert_figures(lambda name, c=c: getattr(channels, name)[c].item(), values_of(*parts))


def assert_same_bits(found, expected):
    """Bit for bit, but for the payload of NaN."""
    assert found.dtype == expected.dtype
    if found.is_floating_point() and found.itemsize > 1:
        assert torch.equal(found.isnan(), expected.isnan())
        found, expected = (x.masked_fill(x.isnan(), 1) for x in (found, expected))
    assert torch.equal(*(x.flatten().contiguous().view(torch.uint8) for x in (found, expected)))
