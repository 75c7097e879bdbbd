"""Gathers the faults, the rows, and what the comparison could not check."""

from collections.abc import Iterator

from pyhookext.comparison.alignment import Alignment
from pyhookext.comparison.blame import Blame, Fault
from pyhookext.comparison.end_to_end import EndToEnd
from pyhookext.comparison.gradients import Gradients
from pyhookext.comparison.pairing import Pair
from pyhookext.comparison.precision import FLOAT32, dtype_name
from pyhookext.comparison.result import Comparison, Culprit, Row
from pyhookext.comparison.scores import Score
from pyhookext.comparison.trace import Key, Value
from pyhookext.devices.sizes import byte_text
from pyhookext.errors import InvalidValueError
from pyhookext.text import listed
from pyhookext.wrappers import join

# With a tolerance past this, a tensor could be almost anything.
_BLIND = 0.5


def verdict(alignment: Alignment, blame: Blame, outputs: EndToEnd, backward: bool) -> Comparison:
    ours, theirs = alignment.pairing.sides
    in_order = sorted(alignment.scores, key=lambda each: ours.places[each.candidate.key])
    rows = {
        x: _row(x, _values(alignment, x), alignment.scores[x], x in blame.wrong) for x in in_order
    }
    faults = blame.faults()
    culprits = [_culprit(alignment, each, rows[each.pair]) for each in faults]
    listed_rows = list(rows.values())
    if fault := outputs.fault(look_closely=not faults):
        score = outputs.scores[fault.pair]
        listed_rows.append(_row(fault.pair, _values(alignment, fault.pair), score, True))
        culprits.append(_culprit(alignment, fault, listed_rows[-1]))
    if not culprits and (all(alignment.unpaired_results) or not alignment.results):
        raise InvalidValueError(_unpaired_message(alignment))

    notes = []
    if backward and culprits:
        notes.append("The gradients were not compared, since the forward passes differ.")
    elif backward:
        gradients = Gradients(alignment)
        limit = alignment.options.threshold
        rows = {
            pair: _row(pair, gradients.values[pair], each, not each.ratio <= limit)
            for pair, each in gradients.scores.items()
        }
        listed_rows += rows.values()
        culprits = [_culprit(alignment, each, rows[each.pair]) for each in gradients.faults]
        if unchecked := [join(each.module, each.path) for each in gradients.unchecked()]:
            notes.append(
                f"Not compared: the gradients of {listed(unchecked, 3)}, for which the reference "
                "has no trainable parameter with the same values."
            )

    counted_keys = [x for x, value in ours.trace.items() if not value.alias_of]
    unpaired = [x for x in counted_keys if x not in alignment.pairing.of_candidate.parts]
    return Comparison(
        reference=type(theirs.runner.model).__name__,
        candidate=type(ours.runner.model).__name__,
        threshold=alignment.options.threshold,
        rows=tuple(listed_rows),
        faults=tuple(culprits),
        paired=1 - len(unpaired) / max(len(counted_keys), 1),
        unpaired=tuple(map(str, unpaired)),
        output_error=max((each.error for each in outputs.scores.values()), default=None),
        notes=(*notes, *_notes(alignment, blame, listed_rows, bool(culprits))),
    )


def _values(alignment: Alignment, pair: Pair) -> tuple[Value, Value]:
    ours, theirs = alignment.pairing.sides
    return ours.trace[pair.candidate.key], theirs.trace[pair.reference.key]


def _row(pair: Pair, values: tuple[Value, Value], score: Score, wrong: bool) -> Row:
    ours, theirs = values
    return Row(
        candidate=str(pair.candidate),
        reference=str(pair.reference),
        module=ours.owner,
        at=pair.candidate.key.at,
        error=score.error,
        expected=score.expected,
        ratio=score.ratio,
        wrong=wrong,
        candidate_dtype=dtype_name(ours.dtype),
        reference_dtype=dtype_name(theirs.dtype),
        precision=score.precision.name,
        max_difference=score.max_difference,
        max_index=score.place,
    )


def _culprit(alignment: Alignment, fault: Fault, row: Row) -> Culprit:
    module = alignment.pairing.candidate.runner.modules[fault.module]
    return Culprit(fault.module, type(module).__name__, row, fault.last_good, tuple(fault.causes))


def _described(alignment: Alignment, place: int, keys: list[Key]) -> str:
    trace = alignment.whole.sides[place].trace
    found = [f"{key} of shape {trace[key].shape}" for key in keys]
    return listed(found, 4).replace("'", "") or "no tensor"


def _unpaired_message(alignment: Alignment) -> str:
    ours, theirs = (_described(alignment, n, x) for n, x in enumerate(alignment.unpaired_results))
    return (
        f"The outputs could not be paired: the reference returns {theirs}, and the candidate "
        f"{ours}. No layer before them is wrong. Wrap either model in a module that returns what "
        "the other does."
    )


def _notes(alignment: Alignment, blame: Blame, rows: list[Row], differs: bool) -> Iterator[str]:
    for place, keys in enumerate(alignment.unpaired_results):
        if keys:
            role = alignment.whole.sides[place].runner.role
            yield f"Not compared: the {role} also returns {_described(alignment, place, keys)}."
    for pair in alignment.results:
        shapes = [
            side.trace[x.key].shape for side, x in zip(alignment.whole.sides, pair, strict=True)
        ]
        if shapes[0] != shapes[1]:
            yield f"The candidate returns the shape {shapes[0]}, and the reference {shapes[1]}."
    if reason := alignment.meter.no_float64:
        yield (
            f"A weaker check: the reference does not run in float64 ({reason}), "
            "so the rounding to expect is an estimate."
        )
    elif ops := alignment.pairing.reference.runner.ops_in_float32:
        yield f"A weaker check around {listed(sorted(ops))}, which torch does not have in float64."
    unseen = [x for x in blame.other_eps if x not in blame.wrong]
    if unseen:
        names = listed(dict.fromkeys(each.candidate.key.module for each in unseen), 3)
        setting = blame.other_eps[unseen[0]]
        yield f"Within rounding on this input, but set otherwise: {names}. {setting}"
    if blind := [
        x.candidate
        for x in rows
        if x.expected * alignment.options.threshold > _BLIND and "grad" not in x.at
    ]:
        yield f"A weaker check: at {listed(blind, 3)} rounding could hide even a large fault."
    coarsest = max((each.precision for each in alignment.scores.values()), default=FLOAT32)
    if coarsest > FLOAT32 and not differs:
        hides = f"{coarsest.name} can hide a small fault, such as a wrong eps or GELU variant."
        can_promote = not (coarsest.is_quantised or alignment.unpromoted)
        can_promote &= coarsest > alignment.options.precision
        yield hides + " promote=True compares in float32, and finds it." * can_promote
    if alignment.unpromoted and not differs:
        names = listed(sorted(map(str, alignment.unpromoted)), 3)
        yield f"Not promoted, as their rounded weights have no equal in the reference: {names}."
    guessed = {each.candidate.key for each in alignment.guessed}
    if undone := alignment.reparametrised - alignment.pairing.of_candidate.parts.keys() - guessed:
        names = listed(sorted(map(str, undone)), 3)
        yield f"Different, but undone by a later layer, as a folded scale is: {names}."
    if alignment.cache.spilled_bytes:
        spilled = byte_text(alignment.cache.spilled_bytes)
        yield f"{spilled} of activations exceeded max_bytes, and went by way of the disk."
