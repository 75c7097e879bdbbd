"""Values that do not fit fp16 or fp8."""

import torch

from pyhookext.record.record import Record
from pyhookext.reports.findings.columns import GRADIENT_ATS, dtype_of, floats, has_fine_bins
from pyhookext.reports.findings.finding import Finding, Severity, found
from pyhookext.reports.findings.gradients import can_cancel
from pyhookext.reports.findings.nonfinite import seems_scaled

_FP16 = torch.finfo(torch.float16)
# The usual recipe: e4m3 for activations and weights, e5m2 for gradients.
_FP8_FORWARD, _FP8_BACKWARD = torch.finfo(torch.float8_e4m3fn), torch.finfo(torch.float8_e5m2)
_LEAST_HEADROOM = 2

# The largest magnitude that a cast makes zero.
_FP16_FLUSH, _FP8_FLUSH = 2.0**-25, 2.0**-10
_LOST_SHARE = 0.5
# A softmax's gradient is mostly tiny values, which nobody misses beside its few large ones. So the
# RMS must be this close to the limit as well.
_NEAR_FLUSH = 32


def overflow(record: Record) -> list[Finding]:
    findings, scaled = [], seems_scaled(record)
    uses_fp16 = any(each.dtype == "float16" for each in record.sites)
    severity: Severity = "warning" if uses_fp16 else "note"
    lows, highs = record.moments.min.tolist(), record.moments.max.tolist()
    for place in _floats(record):
        site, dtype = record.sites[place].site, dtype_of(record, place)
        assert dtype is not None
        if scaled and site[1] in GRADIENT_ATS:
            continue
        # A mask of `finfo.min` follows the dtype.
        masked = site[1] in ("input", "output") and lows[place] <= 0.99 * torch.finfo(dtype).min
        peak = max(highs[place], 0 if masked else -lows[place])
        fp8 = _FP8_BACKWARD if site[1] in GRADIENT_ATS else _FP8_FORWARD
        if peak > _FP16.max:
            predicate = f"would overflow fp16: it reaches {peak:.4g}, past {_FP16.max:,.0f}."
            findings.append(found("fp16_overflow", severity, site, peak, predicate))
        elif dtype == torch.float16 and peak * _LEAST_HEADROOM > _FP16.max:
            predicate = f"is close to overflow: it reaches {peak:,.0f} of fp16's {_FP16.max:,.0f}."
            findings.append(found("fp16_overflow", "warning", site, peak, predicate))
        elif peak > fp8.max:
            predicate = (
                f"would overflow {fp8.dtype} unless scaled: it reaches {peak:.4g}, past "
                f"{fp8.max:,.0f}."
            )
            findings.append(found("fp8_overflow", "note", site, peak, predicate))
    # What leaves fp16's range takes the next layers with it, so there the first is the telling one.
    return sorted(findings, key=lambda each: -each.figure if each.kind == "fp8_overflow" else 0)


def underflow(record: Record) -> list[Finding]:
    findings, places = [], _floats(record)
    flushed, subnormal, flushed_in_fp8 = (
        _shares_up_to(record, places, *limits)
        for limits in ([_FP16_FLUSH] * 2, (_FP16.smallest_normal, _FP16_FLUSH), [_FP8_FLUSH] * 2)
    )
    for place in places:
        site = record.sites[place].site
        backward = site[1] in GRADIENT_ATS
        if can_cancel(site) or (backward and record.run.scaled):
            continue
        # In fp16 the lost values are zeros already. The subnormal ones show how near the rest are.
        in_fp16 = dtype_of(record, place) == torch.float16
        share = (subnormal if in_fp16 else flushed).get(place, 0)
        if share >= _LOST_SHARE:
            severity: Severity = "warning" if in_fp16 else "note"
            verb, fate = (
                ("underflows", "are subnormal") if in_fp16 else ("would underflow", "would be lost")
            )
            advice = " In fp16 it needs a GradScaler." if backward else ""
            predicate = f"{verb} fp16: {share:.0%} of its non-zero values {fate}.{advice}"
            findings.append(found("fp16_underflow", severity, site, share, predicate))
        # Nearly every model's gradients are too small for fp8, and every recipe scales them.
        elif not backward and (share := flushed_in_fp8.get(place, 0)) >= _LOST_SHARE:
            predicate = (
                f"would underflow {_FP8_FORWARD.dtype} unless scaled: {share:.0%} of its non-zero "
                "values would be lost."
            )
            findings.append(found("fp8_underflow", "note", site, share, predicate))
    return sorted(findings, key=lambda each: -each.figure)


def _floats(record: Record) -> list[int]:
    """An update is never stored, so its range does not matter."""
    return floats(record, *(at for at in record.chosen.ats if at != "param_update"))


def _shares_up_to(
    record: Record, places: list[int], limit: float, flush: float
) -> dict[int, float]:
    """Of the non-zero values, for the sites whose RMS is not far above `flush`."""
    nonzero = record.moments.finite - record.moments.zeros
    near = (record.figures["l2"] / nonzero.double().sqrt() < _NEAR_FLUSH * flush).tolist()
    places = [place for place in places if near[place]]
    if has_fine_bins(record):
        shares = record.estimate(places, lambda x: x.nonzero_between(-limit, limit) / x.nonzero)
    else:
        shares = (record.figures["absmax"][places] <= limit).double()
    return dict(zip(places, shares.flatten().tolist(), strict=True))
