"""Tells a fault from what follows from it, so that one cause gives one warning."""

from dataclasses import replace

from pyhookext.reports.findings.columns import GRADIENT_ATS
from pyhookext.reports.findings.finding import Finding

_TOO_LARGE = ("spike", "growth", "exploding_gradient", "saturated", "fp16_overflow")
_TOO_SMALL = ("dead", "dead_units", "vanishing_gradient", "fp16_underflow", "stopped_firing")
# What each kind brings about, unless that began earlier. A kind comes after its causes.
_EFFECTS = {
    "stale_gradients": ("large_updates", *_TOO_LARGE, *_TOO_SMALL),
    "large_updates": ("no_updates", *_TOO_LARGE, *_TOO_SMALL),
    "stopped_firing": ("growth", "saturated"),
    "growth": (*_TOO_LARGE, "vanishing_gradient"),
    "spike": ("exploding_gradient", "fp16_overflow"),
    "no_gradient": ("vanishing_gradient",),
    "dead": ("vanishing_gradient",),
    "saturated": ("vanishing_gradient", "no_updates"),
    "vanishing_gradient": ("no_updates",),
    "no_updates": ("dead", "vanishing_gradient"),
    "not_in_optimizer": ("dead", "vanishing_gradient"),
}
# These only tell the same story again. The other effects are worth a note.
_DROPPED = ("spike", "growth", "large_updates", "no_updates", "stopped_firing")
_MOMENTUM_STEPS = 20


def without_consequences(findings: list[Finding]) -> list[Finding]:
    findings = _without_updates_of_spikes(findings)
    for kind, effects in _EFFECTS.items():
        causes = [each for each in findings if each.kind == kind and each.severity == "warning"]
        if not causes:
            continue
        kept = []
        for each in findings:
            if each.kind == kind or each.kind not in effects or not _follows(each, causes[0]):
                kept.append(each)
            elif each.kind not in _DROPPED:
                sentence = f"{each.sentence} This probably follows from the {kind} finding."
                kept.append(replace(each, severity="note", sentence=sentence))
        findings = kept
    if any(each.kind == "no_gradient" for each in findings):
        return [x for x in findings if x.kind != "never_fired" or x.at not in GRADIENT_ATS]
    return findings


def _follows(effect: Finding, cause: Finding) -> bool:
    if effect.severity != "warning":
        return False
    # Bad data and a rate of 0 come from outside the model.
    if (effect.kind, effect.at) == ("spike", "input") or (effect.kind, effect.figure) == (
        "no_updates",
        0,
    ):
        return False
    # Weights that start at zero stay there.
    if cause.kind in ("no_updates", "not_in_optimizer"):
        return not effect.step and effect.figure in (0, 1)
    # A router's logits grow before its experts fall silent.
    if cause.kind == "stopped_firing":
        return _block_of(effect.name) == cause.name.partition("expert")[0].rpartition(".")[0]
    # The step from which growth is measured may lie well before it began.
    if (cause.kind, effect.kind) == ("stale_gradients", "growth"):
        return True
    return effect.step is None or cause.step is None or effect.step >= cause.step


def _without_updates_of_spikes(findings: list[Finding]) -> list[Finding]:
    """Under SGD a bad batch makes one large update, which momentum repeats for some steps."""
    spikes = [(x.step or 0, x.at == "input") for x in findings if x.kind == "spike"]
    steps = {step + n for step, in_data in spikes for n in range(_MOMENTUM_STEPS * in_data + 1)}
    return [each for each in findings if each.kind != "large_updates" or each.step not in steps]


def _block_of(name: str) -> str:
    return name.rpartition(".")[0]
