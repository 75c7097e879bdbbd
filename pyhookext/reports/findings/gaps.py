"""Layers that run without getting a gradient, and layers that have stopped running."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from pyhookext.hooks.sites import NO_GRADIENT, Site
from pyhookext.record.audit import conclusions
from pyhookext.record.record import Record
from pyhookext.record.rows import integers
from pyhookext.reports.findings.columns import in_execution_order, value_at
from pyhookext.reports.findings.finding import Finding, quoted

_FEWEST_STEPS_WITHOUT_GRADIENT, _FEWEST_SILENT_STEPS = 3, 5
# A layer has stopped if, at the rate at which it used to run, its silence had at most this chance.
_CHANCE = 1e-5
_FEWEST_UNRECORDED = 25
_ROUTER = "The router favours other experts: add a load-balancing loss, or raise its weight."


class _Span(NamedTuple):
    """A site's history, beside all the steps that were recorded."""

    entries: int
    # How many recorded steps lie from its first to its last entry, and how many after that.
    during: int
    after: int
    # The first of those after it.
    since: int

    @property
    def has_ended(self) -> bool:
        rate = self.entries / (self.during + 1)
        unlikely = self.after * math.log1p(-rate) <= math.log(_CHANCE)
        return unlikely and self.after >= _FEWEST_SILENT_STEPS


def no_gradient(record: Record) -> Iterator[Finding]:
    """The layer that ran last leads, since the graph is cut after it."""
    at = value_at(record)
    missing, zero = (_layers(record, kind) for kind in ("missing_gradient", "zero_gradient"))
    sites = [(name, at) for name in {**missing, **zero} if (name, at) in record.index]
    if not sites:
        return
    spans, findings = _spans(record), []
    for site in reversed(in_execution_order(record, sites)):
        name, gradient = site[0], (site[0], "grad_output")
        ran, arrived = spans.get(site), spans.get(gradient)
        since = missing.get(name)
        if since is None and arrived and arrived.has_ended:
            since = arrived.since
        if since is None or not _ran_since(record, site, ran, since):
            continue
        if arrived and arrived.after == 0 and arrived.since - record.run.every >= since:
            cause = (
                "One reaches its output, so look for a zero_grad() between backward() and step(), "
                "or for weights that are used detached."
            )
        elif record.chosen.notes.get(gradient) == NO_GRADIENT:
            cause = (
                "Autograd does not track its output: look for no_grad(), or a reentrant checkpoint "
                "whose inputs need no gradient."
            )
        else:
            cause = (
                "Its output does not reach the loss: look after it for a detach(), a .data or a "
                "new tensor, or freeze it if it is not needed."
            )
        when = f"since step {since}" if since else "from the start"
        sentence = f"The layer {quoted(name)} runs and has had no gradient {when}. {cause}"
        steps = record.run.steps - since
        findings.append(Finding("no_gradient", "warning", *gradient, steps, sentence, step=since))
    yield from sorted(findings, key=lambda each: each.step or 0)


def stopped_firing(record: Record) -> Iterator[Finding]:
    at, spans, missing = value_at(record), _spans(record), _layers(record, "missing_gradient")
    ended = [
        site
        for site, span in spans.items()
        if site[1] == at
        and (span.has_ended or _ended_unrecorded(record, span, missing.get(site[0])))
    ]
    wanted = set(record.chosen.wanted()) if ended else set()
    trains = any(each == "grad_output" for _, each in spans)
    findings = []
    for site in in_execution_order(record, (each for each in ended if each in wanted)):
        span, name = spans[site], site[0]
        # What only ever ran without gradients belongs to validation or to setting up.
        if (trains or span.entries < _FEWEST_SILENT_STEPS) and (name, "grad_output") not in spans:
            continue
        # The audit sees the steps between the recorded ones.
        since = missing.get(name, span.since)
        since = since if span.since - record.run.every < since else span.since
        cause = _ROUTER if "expert" in name.lower() else "Look at the condition that calls it."
        sentence = (
            f"The layer {quoted(name)} has not run since step {since}, after running in "
            f"{span.entries:,} of {span.during:,} recorded steps. {cause}"
        )
        findings.append(
            Finding("stopped_firing", "warning", *site, span.after, sentence, step=since)
        )
    for name, each in conclusions(record.events).get("idle_experts", {}).items():
        layer, steps = name.rpartition(".")[0], record.run.steps - each.since
        sentence = (
            f"Of the experts in {quoted(layer)}, {each.figure:.0%} get no tokens, from step "
            f"{each.since} or earlier. {_ROUTER}"
        )
        if all(other.name != layer for other in findings):
            findings.append(
                Finding("stopped_firing", "warning", layer, at, steps, sentence, step=each.since)
            )
    yield from sorted(findings, key=lambda each: each.step or 0)


def _layers(record: Record, kind: str) -> dict[str, int]:
    """The layers of the parameters that the audit has named, and since which step."""
    standing = conclusions(record.events).get(kind, {})
    return {name.rpartition(".")[0]: each.since for name, each in standing.items()}


def _ended_unrecorded(record: Record, span: _Span, without_gradient_since: int | None) -> bool:
    """Where few steps are recorded, the audit must vouch for those between them."""
    if record.run.every == 1 or not span.after or not without_gradient_since:
        return False
    silent = record.run.steps - without_gradient_since
    return span.since - record.run.every < without_gradient_since and silent >= _FEWEST_UNRECORDED


def _ran_since(record: Record, site: Site, span: _Span | None, since: int) -> bool:
    """In most steps. A layer that is called now and then has no gradient in the others."""
    if span is None:
        return since == 0
    steps = record.history.of(record.index[site])[0]
    since = max(since, int(steps[0])) if span.entries == span.during > 100 else since
    every = record.run.every
    recorded = (record.run.steps - 1) // every - (since - 1) // every
    ran = int((steps >= since).sum())
    return ran > 0 and span.after < ran and (2 * ran > recorded or 2 * span.entries > span.during)


def _spans(record: Record) -> dict[Site, _Span]:
    """Of the sites that have a history."""
    history = record.history
    places = history.lengths.nonzero()[:, 0]
    if not len(places):
        return {}
    steps = history.keys.unique()
    lengths, ends = history.lengths[places], history.ends[places]
    first, last = (torch.searchsorted(steps, history.keys[x]) for x in (ends - lengths, ends - 1))
    following = torch.cat([steps, integers([int(steps[-1]) + record.run.every])])[last + 1]
    columns = torch.stack([lengths, last - first + 1, len(steps) - 1 - last, following], 1)
    pairs = zip(places.tolist(), columns.tolist(), strict=True)
    return {record.sites[place].site: _Span(*row) for place, row in pairs}
