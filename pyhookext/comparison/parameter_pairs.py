"""Pairs the parameters of two models, so that their gradients can be compared."""

from torch import Tensor

from pyhookext.comparison.model_runner import ModelRunner
from pyhookext.comparison.pairing import CLOSE, Pair, Pairing, Side
from pyhookext.comparison.sketches import Part, Sketches
from pyhookext.comparison.trace import Key, Value, comparable


def parameters_of(runner: ModelRunner) -> dict[Key, Tensor]:
    """A tied one goes by its first name."""
    found: dict[int, tuple[Key, Tensor]] = {}
    for module, each in runner.modules.items():
        for name, tensor in each.named_parameters(recurse=False):
            if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
                found.setdefault(id(tensor), (Key(module, "param_grad", 0, name), tensor))
    return dict(found.values())


def pair_parameters(activations: Pairing) -> Pairing:
    """By their values, and first within paired modules, since fresh norms and biases are alike."""
    runners = [side.runner for side in activations.sides]
    tensors = [{x: comparable(y) for x, y in parameters_of(each).items()} for each in runners]
    pairing = Pairing(_side(runners[0], *tensors), _side(runners[1], *reversed(tensors)))
    own: list[dict[str, list[Key]]] = [{}, {}]
    for place, keys in enumerate(tensors):
        for key in keys:
            own[place].setdefault(key.module, []).append(key)

    for outputs in (x for x in activations.pairs if x[0].key.at == x[1].key.at == "output"):
        starts = [each.layout.start for each in outputs]
        ways = [
            ((a.path != b.path, [each.layout.start for each in pair] != starts), pair)
            for a in own[0].get(outputs.candidate.key.module, ())
            for b in own[1].get(outputs.reference.key.module, ())
            for pair in pairing.ways(a, b, sliced=True)
            if pairing.distance(pair) < CLOSE
        ]
        for _, pair in sorted(ways, key=lambda each: each[0]):
            pairing.add(pair)

    varied = [[key for key, x in each.items() if x.amin() < x.amax()] for each in tensors]
    wholes = [list(map(Part, keys)) for keys in varied]
    parts = [[x for key in varied[n] for x in pairing.sides[n].parts(key)] for n in (0, 1)]
    for ours, theirs in ((wholes[0], parts[1]), (parts[0], wholes[1])):
        found: list[tuple[float, Pair]] = list(pairing.alike(ours, theirs, CLOSE))
        for _, pair in found:
            pairing.add(pair)
    for key in (x for x in tensors[0] if x in tensors[1]):
        for pair in pairing.ways(key, key)[:1]:
            if pairing.distance(pair) < CLOSE:
                pairing.add(pair)
    return pairing


def _side(runner: ModelRunner, own: dict[Key, Tensor], others: dict[Key, Tensor]) -> Side:
    sketches = Sketches({tuple(each.shape) for each in others.values()}, of_weights=True)
    for key, tensor in own.items():
        sketches.add(key, tensor)
    trace = {key: Value(key, key.module, tuple(x.shape), x.dtype) for key, x in own.items()}
    return Side(runner, trace, sketches)
