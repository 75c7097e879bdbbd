"""Runs every family's cases through `hx.compare`, and prints how many came out right."""

import math

from benchmarks.ports import copied, rewritten
from benchmarks.timing import heading, row

FAMILIES = (*rewritten.FAMILIES, *copied.FAMILIES)


def score(seeds: range) -> None:
    right: dict[bool, list[bool]] = {True: [], False: []}
    worst_sound, weakest_bug = 0.0, math.inf
    heading(f"compare on {len(FAMILIES)} families of models, with {len(seeds)} seeds")
    for family in FAMILIES:
        for bug, precision, seed in ((*x, seed) for x in family.cases() for seed in seeds):
            result = family.compare(bug, precision, seed)
            right[bug is None].append(result.culprits == family.culprits(bug))
            if not right[bug is None][-1]:
                print(f"  MISSED {family.name}, {bug}, {precision}, seed {seed}: {result.culprits}")
            elif bug:
                weakest_bug = min(weakest_bug, result.faults[0].row.ratio)
            else:
                worst_sound = max(worst_sound, *(each.ratio for each in result.rows))
    for label, found in zip(("called the same", "blamed rightly"), right.values(), strict=True):
        row(f"of {len(found)} pairs, {label}", sum(found), "", at_least=len(found))
    row("the worst error in a sound pair, over its rounding", worst_sound)
    row("the weakest bug's", weakest_bug)
