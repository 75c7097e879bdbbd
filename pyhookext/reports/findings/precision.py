"""Values that do not fit fp16 or fp8."""

import math

import torch

from pyhookext.reports.contents import GRADIENT_ATS, Contents, Row
from pyhookext.reports.findings.finding import Finding, Severity, found
from pyhookext.reports.findings.gradients import can_cancel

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


def overflow(contents: Contents) -> list[Finding]:
    findings = []
    for row in _floats(contents):
        peak = _peak(row)
        fp8 = _FP8_BACKWARD if row.at in GRADIENT_ATS else _FP8_FORWARD
        if peak > _FP16.max:
            predicate = f"would overflow fp16: it reaches {peak:.4g}, past {_FP16.max:,.0f}."
            findings.append(found("fp16_overflow", "warning", row, peak, predicate))
        elif row.dtype == torch.float16 and peak * _LEAST_HEADROOM > _FP16.max:
            predicate = f"is close to overflow: it reaches {peak:,.0f} of fp16's {_FP16.max:,.0f}."
            findings.append(found("fp16_overflow", "warning", row, peak, predicate))
        elif peak > fp8.max:
            predicate = (
                f"would overflow {fp8.dtype} unless scaled: it reaches {peak:.4g}, past "
                f"{fp8.max:,.0f}."
            )
            findings.append(found("fp8_overflow", "note", row, peak, predicate))
    # What leaves fp16's range takes the next layers with it, so there the first is the telling one.
    return sorted(findings, key=lambda each: -each.figure if each.kind == "fp8_overflow" else 0)


def underflow(contents: Contents) -> list[Finding]:
    findings = []
    for row in _floats(contents):
        backward = row.at in GRADIENT_ATS
        if can_cancel(row) or (backward and contents.snapshot.scaled):
            continue
        # In fp16 the lost values are zeros already. The subnormal ones show how near the rest are.
        in_fp16 = row.dtype == torch.float16
        share = _share_up_to(row, _FP16.smallest_normal if in_fp16 else _FP16_FLUSH, _FP16_FLUSH)
        if share >= _LOST_SHARE:
            severity: Severity = "warning" if in_fp16 else "note"
            verb, fate = (
                ("underflows", "are subnormal") if in_fp16 else ("would underflow", "would be lost")
            )
            advice = " In fp16 it needs a GradScaler." if backward else ""
            predicate = f"{verb} fp16: {share:.0%} of its non-zero values {fate}.{advice}"
            findings.append(found("fp16_underflow", severity, row, share, predicate))
        # Nearly every model's gradients are too small for fp8, and every recipe scales them.
        elif not backward and (share := _share_up_to(row, _FP8_FLUSH, _FP8_FLUSH)) >= _LOST_SHARE:
            predicate = (
                f"would underflow {_FP8_FORWARD.dtype} unless scaled: {share:.0%} of its non-zero "
                "values would be lost."
            )
            findings.append(found("fp8_underflow", "note", row, share, predicate))
    return sorted(findings, key=lambda each: -each.figure)


def _floats(contents: Contents) -> list[Row]:
    """An update is never stored, so its range does not matter."""
    rows = contents.rows.values()
    return [row for row in rows if row.is_float and row.finite and row.at != "param_update"]


def _peak(row: Row) -> float:
    """Leaves out a mask of `finfo.min`, which follows the dtype."""
    assert row.dtype is not None
    lowest, stats = torch.finfo(row.dtype).min, row.stats
    masked = row.at in ("input", "output") and stats.min <= 0.99 * lowest
    return max(stats.max, 0) if masked else stats.absmax


def _share_up_to(row: Row, limit: float, flush: float) -> float:
    """Of the non-zero values. 0 if their RMS is far above `flush`."""
    stats = row.stats
    nonzero = row.finite - stats.zeros
    if not nonzero or stats.l2 / math.sqrt(nonzero) >= _NEAR_FLUSH * flush:
        return 0
    if row.distribution is None:
        return float(stats.absmax <= limit)
    return row.distribution.magnitudes().count_up_to(limit) / nonzero
