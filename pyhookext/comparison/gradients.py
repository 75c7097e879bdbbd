"""Compares gradients as values are compared: each overwritten, so that its error is local."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pyhookext.comparison.alignment import Alignment
from pyhookext.comparison.backward_pass import BackwardPass, own_gradient, total_gradient
from pyhookext.comparison.blame import Fault, symptoms
from pyhookext.comparison.end_to_end import DRIFT, compiled_fault
from pyhookext.comparison.local_error import Look, forcing
from pyhookext.comparison.pairing import Pair
from pyhookext.comparison.parameter_pairs import pair_parameters, parameters_of
from pyhookext.comparison.precision import FLOAT32, FLOAT64, Precision, precision_of
from pyhookext.comparison.recast import Recipe
from pyhookext.comparison.scores import Score
from pyhookext.comparison.trace import Key, Value, common_ancestor, comparable
from pyhookext.torch_internals.compiler import is_compiled


class Gradients:
    """Both models get the same random gradient at each paired result."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._cache = alignment, alignment.cache
        self._ours, self._theirs = alignment.pairing.sides
        self._parameters = pair_parameters(alignment.pairing)
        # For each pair of gradients, the values that they belong to.
        self.values: dict[Pair, tuple[Value, Value]] = {}
        self._readers = self._find_readers()
        self._pair_gradients()
        self._seeds = self._draw_seeds()

        self._candidate = self._keep_candidates(as_called=False)
        pairs = [x for x in self.values if self._is_comparable(x)]
        self.scores = self._measure(pairs, forced=True)
        # One model may read a tensor many times where the other computes it anew. Then their
        # gradients differ by design, and overwriting one breaks those before it.
        wrong = self._wrong(1)
        rest = [x for x in pairs if x not in wrong or x.candidate.key.at == "param_grad"]
        if len(wrong) > 1 and len(rest) < len(pairs):
            local, self.scores = self.scores, self._measure(rest, forced=True)
            self.scores = local if self._wrong(1) else self.scores
        self.faults = list(self._faults())
        if not self.faults and any(map(is_compiled, self._ours.runner.as_called.modules())):
            self._check_compiled([x for x in pairs if x.candidate.key.at == "param_grad"])

    def unchecked(self) -> list[Key]:
        """The candidate's trainable parameters whose gradients were not compared."""
        checked = {each.candidate.key for each in self._measured}
        trainable = (x for x, y in parameters_of(self._ours.runner).items() if y.requires_grad)
        return [each for each in trainable if each not in checked]

    def _find_readers(self) -> dict[Key, list[Value]]:
        """For each of the candidate's values, those that are computed from it or pass it on."""
        trace, readers = self._ours.trace, dict[Key, list[Value]]()
        for value in trace.values():
            for origin in {trace[each].origin for each in value.sources}:
                readers.setdefault(origin, []).append(value)
        return readers

    def _pair_gradients(self) -> None:
        pairing = self._alignment.pairing
        wholes = {(x.candidate.key, x.reference.key): x for x in pairing.pairs}

        def add(pair: Pair, a: Key, b: Key) -> None:
            gradients = Pair(pair.candidate._replace(key=a), pair.reference._replace(key=b))
            self.values[gradients] = self._ours.trace[pair[0].key], self._theirs.trace[pair[1].key]

        for pair in pairing.pairs:
            a, b = (each.key for each in pair)
            if not (a.is_result or self._ours.trace[a].is_discrete):
                add(pair, total_gradient(a), total_gradient(b))
            # A layer's own share tells it from the residual beside it.
            inputs = [x._replace(at="input") for x in (a, b)]
            ours, theirs = self._ours.trace.get(inputs[0]), self._theirs.trace.get(inputs[1])
            if (
                ours
                and theirs
                and self._are_layers(pair)
                and (ours.origin, theirs.origin) in wholes
            ):
                owners = {x.owner for x in self._readers.get(ours.origin, ()) if not x.alias_of}
                if len(owners) > 1:
                    add(wholes[ours.origin, theirs.origin], *map(own_gradient, inputs))
        for pair in self._parameters.pairs:
            ours, theirs = (
                x.trace[y.key] for x, y in zip(self._parameters.sides, pair, strict=True)
            )
            self.values[pair] = ours, theirs

    def _are_layers(self, pair: Pair) -> bool:
        return all(
            (part.key.at, part.key.path, part.layout.length) == ("output", "", 0)
            and not any(side.runner.modules[part.key.module].children())
            for side, part in zip(self._alignment.pairing.sides, pair, strict=True)
        )

    def _draw_seeds(self) -> list[dict[Key, Tensor]]:
        generator, seeds = torch.Generator().manual_seed(0), list[dict[Key, Tensor]]([{}, {}])
        for pair in self._alignment.results:
            values = [
                x.trace[y.key] for x, y in zip(self._alignment.whole.sides, pair, strict=True)
            ]
            if not (values[0].optional or values[0].is_discrete):
                # Every precision holds it exactly.
                drawn = torch.randint(-64, 65, (values[0].size,), generator=generator, device="cpu")
                drawn = (drawn + 0.5) / 64
                for found, part, value in zip(seeds, pair, values, strict=True):
                    view = part.layout.of(found.setdefault(part.key, drawn.new_zeros(value.shape)))
                    view.copy_(drawn.view(view.shape))
        return seeds

    def _keep_candidates(self, *, as_called: bool) -> BackwardPass:
        runner, wanted = self._ours.runner, {each.candidate.key for each in self.values}
        backward = BackwardPass(
            runner, wanted, self._seeds[0], lambda x, y: self._cache.put(x, comparable(y))
        )
        if as_called:
            runner.results(backward=backward)
        else:
            runner.run(backward.after(self._keep_value), backward=backward)
        return backward

    def _keep_value(self, key: Key, tensor: Tensor, _: Value | None) -> None:
        """With gradients on, torch may choose other kernels, and a ReLU may then fall otherwise."""
        value = self._ours.trace.get(key)
        if value and not value.alias_of and (values := comparable(tensor)).shape == value.shape:
            self._cache.put(key, values)

    def _is_comparable(self, pair: Pair) -> bool:
        return (
            pair.candidate.key in self._candidate.awaited or pair.candidate.key.at == "param_grad"
        )

    def _precision(self, pair: Pair, coarsest: Precision) -> Precision:
        """A parameter's gradient has the parameter's dtype, even in a promoted model."""
        if pair.candidate.key.at != "param_grad":
            return coarsest
        return max(coarsest, *(precision_of(each.dtype) for each in self.values[pair]))

    def _measure(self, pairs: list[Pair], *, forced: bool) -> dict[Pair, Score]:
        by_key: dict[Key, list[Pair]] = {}
        for pair in pairs:
            by_key.setdefault(pair.reference.key, []).append(pair)
        runner = self._theirs.runner

        def run(look: Look, recipe: Recipe | None) -> None:
            def see(key: Key, gradient: Tensor) -> Tensor | None:
                overwrite = key.at != "param_grad" and gradient.layout is torch.strided
                values = comparable(gradient := gradient.clone() if overwrite else gradient)
                for pair in (
                    by_key[key] if values.shape == self.values[by_key[key][0]][1].shape else ()
                ):
                    theirs = pair.reference.layout.of(values)
                    ours = self._candidates(pair).to(theirs.device).reshape(theirs.shape)
                    if look(pair, ours, theirs) and overwrite:
                        theirs.copy_(ours)
                return gradient if overwrite else None

            backward = BackwardPass(runner, by_key, self._seeds[1], see)
            if forced:
                visit = forcing(self._alignment.pairing, self._cache)
                runner.run(backward.after(visit), recipe, backward=backward)
            else:
                runner.results(recipe, backward)
            for key in backward.awaited - backward.arrived:
                see(key, torch.zeros(self.values[by_key[key][0]][1].shape, dtype=torch.float32))

        coarsest = max([FLOAT64, *self._alignment.precisions().values()])
        scores = self._alignment.meter.measure(
            {x: self._precision(x, coarsest) for x in pairs}, run
        )
        scores = {x: y._replace(expected=max(y.expected, _least(y))) for x, y in scores.items()}
        if forced:
            self._measured = scores
        return scores

    def _candidates(self, pair: Pair) -> Tensor:
        key, (value, _) = pair.candidate.key, self.values[pair]
        found = self._cache.get(key)
        return pair.candidate.layout.of(torch.zeros(value.shape) if found is None else found)

    def _wrong(self, allowance: float) -> list[Pair]:
        limit = allowance * self._alignment.options.threshold
        return [pair for pair, each in self.scores.items() if not each.ratio <= limit]

    def _faults(self) -> Iterator[Fault]:
        """In the order of the backward pass."""
        shares: dict[Key, set[str]] = {}
        for pair in (x for x in self.scores if x.candidate.key.at == "grad_input"):
            shares.setdefault(self.values[pair][0].key, set()).add(pair.candidate.key.module)
        found: dict[str, Fault] = {}
        is_cut = False
        # A gradient that is missing may follow from a cut, which the activations show.
        for pair in sorted(self._wrong(1), key=lambda x: x.candidate.key.at == "param_grad"):
            key = pair.candidate.key
            if key.at != "param_grad":
                fault = self._of_activation(pair, shares)
                is_cut |= fault.causes == [_CUT]
            elif is_cut and key not in self._candidate.arrived:
                continue
            else:
                fault = Fault(key.module, pair, None, list(self._of_parameter(pair)))
            fault.causes = fault.causes or list(symptoms(self.scores[pair]))
            found.setdefault(fault.module, fault)
        return iter(found.values())

    def _of_activation(self, pair: Pair, shares: Mapping[Key, set[str]]) -> Fault:
        key, origin = pair.candidate.key, self.values[pair][0].key
        readers = self._readers.get(origin, [])
        if key.at == "grad_input":
            readers = [each for each in readers if each.owner == key.module]
        else:
            readers = [each for each in readers if each.owner not in shares.get(origin, ())]
        if cut := [each for each in readers if each.key in self._candidate.untracked]:
            return Fault(cut[0].owner, pair, None, [_CUT])
        owners = [x.owner for x in readers if not x.alias_of] or [x.owner for x in readers]
        # A reader that is unpaired has passed on whatever went wrong after it.
        pending = [each for each in readers if not each.alias_of]
        seen = set(pending)
        while pending:
            if (value := pending.pop()).key not in self._alignment.pairing.of_candidate:
                later = {x for x in self._readers.get(value.key, ()) if not x.alias_of} - seen
                owners += [each.owner for each in later]
                pending += later
                seen |= later
        return Fault(key.module if key.at == "grad_input" else common_ancestor(owners), pair)

    def _of_parameter(self, pair: Pair) -> Iterator[str]:
        key = pair.candidate.key
        if key not in self._candidate.awaited:
            yield f"Its {key.path} has requires_grad=False, and the reference's is trained."
        elif key not in self._candidate.arrived:
            yield f"Its {key.path} gets no gradient."
        uses = []
        for side, part in zip(self._alignment.pairing.sides, pair, strict=True):
            tensor = getattr(side.runner.modules[part.key.module], part.key.path)
            named = side.runner.model.named_parameters(remove_duplicate=False)
            uses.append(sum(each is tensor for _, each in named) > 1)
        if uses[0] != uses[1]:
            role = "candidate" if uses[0] else "reference"
            yield f"Its {key.path} is tied to another in the {role} alone."

    def _check_compiled(self, pairs: list[Pair]) -> None:
        for pair in pairs:
            self._cache.discard(pair.candidate.key)
        self._keep_candidates(as_called=True)
        local, self.scores = self.scores, self._measure(pairs, forced=False)
        for pair in self._wrong(DRIFT)[:1]:
            local[pair] = self.scores[pair]
            self.faults.append(compiled_fault(self._ours.runner, pair, "other gradients"))
        self.scores = local


def _least(score: Score) -> float:
    """Fused attention computes its softmax again in the backward pass, and less exactly."""
    return 16 * min(score.precision, FLOAT32).epsilon


_CUT = "No gradient passes through it, as after detach() or under no_grad()."
