"""Puts what the audit of the optimizer has concluded into words."""

from collections.abc import Iterator

from pyhookext.record.audit import Evidence, conclusions
from pyhookext.record.record import Record
from pyhookext.reports.findings.columns import in_execution_order
from pyhookext.reports.findings.finding import Finding, quoted


def audited(record: Record) -> Iterator[Finding]:
    standing = conclusions(record.events)
    for conclusion, (kind, at, describe) in _WORDING.items():
        cases = standing.get(conclusion, {})
        names = [name for name, _ in in_execution_order(record, ((x, "param") for x in cases))]
        if conclusion == "large_updates":
            names.sort(key=lambda name: -cases[name].figure)
        for name in sorted(names, key=lambda name: cases[name].since):
            each = cases[name]
            sentence = describe(quoted(name), each)
            yield Finding(kind, "warning", name, at, each.figure, sentence, step=each.since)


def _large_updates(name: str, case: Evidence) -> str:
    return (
        f"The updates are too large from step {case.since} on: one step changed {name} by "
        f"{case.figure:,.0%} of its size. Lower the learning rate{_rate(case)}, or warm it up."
    )


def _zero_rate(name: str, case: Evidence) -> str:
    return (
        f"The parameter {name} has gradients and does not change: its learning rate has been 0 "
        f"since step {case.since}. Check that scheduler.step() is called and that the schedule is "
        "as long as the run, or freeze it with requires_grad_(False)."
    )


def _lost_updates(name: str, case: Evidence) -> str:
    fix = f"Check the learning rate{_rate(case)} and the scale of the loss."
    if case.type in ("bfloat16", "float16"):
        fix = (
            f"Keep the weights in float32 under autocast, or raise the learning rate{_rate(case)}."
        )
    return (
        f"The parameter {name} has gradients and hardly changes, from step {case.since} on: "
        f"{case.figure:.0%} of its updates are lost to rounding in {case.type}. {fix}"
    )


def _not_in_optimizer(name: str, case: Evidence) -> str:
    return (
        f"The parameter {name} gets gradients, is in no parameter group, and has not changed since "
        f"step {case.since}. Make the optimizer after the last change to the model, from all its "
        "parameters, or freeze this one with requires_grad_(False)."
    )


def _stale_gradients(name: str, case: Evidence) -> str:
    return (
        f"Gradients are not cleared after a step: from step {case.since} on, backward() added to "
        f"what {name} held from the step before. Call optimizer.zero_grad() once in each step."
    )


def _eval_mode(name: str, case: Evidence) -> str:
    return (
        f"The model trains with the {case.type} {name} in eval mode, from step {case.since} on. "
        "Call model.train() after loading the model and after each validation."
    )


def _rate(case: Evidence) -> str:
    return "" if case.rate is None else f" from {case.rate:.3g}"


_WORDING = {
    "large_updates": ("large_updates", "param_update", _large_updates),
    "zero_rate": ("no_updates", "param_update", _zero_rate),
    "lost_updates": ("no_updates", "param_update", _lost_updates),
    "not_in_optimizer": ("not_in_optimizer", "param_grad", _not_in_optimizer),
    "stale_gradients": ("stale_gradients", "param_grad", _stale_gradients),
    "eval_mode": ("eval_mode", "output", _eval_mode),
}
