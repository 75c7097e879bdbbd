"""Sites: a name and an `at`. Knows their order, and why one has no data."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

from torch import nn

from pyhookext.errors import InvalidValueError, NoDataError, notify, suggestion, type_name
from pyhookext.hooks.layer_kinds import is_never_called
from pyhookext.hooks.selection import Named

Site: TypeAlias = tuple[str, str]

LAYER_ATS = ("input", "output", "grad_input", "grad_output")
NO_GRADIENT = "autograd does not track that tensor, so it has no gradient."


def parse_at(at: str | Iterable[str], allowed: tuple[str, ...] = LAYER_ATS) -> tuple[str, ...]:
    chosen = list(at) if isinstance(at, Iterable) and not isinstance(at, str) else [at]
    if not chosen or any(each not in allowed for each in chosen):
        raise InvalidValueError(
            f"Expected at to be one or several of {', '.join(map(repr, allowed))}, "
            f"but found {at!r}."
        )
    return tuple(dict.fromkeys(map(str, chosen)))


class Sites:
    """What one observer was asked to see. Holds no module and no tensor."""

    # Whether another observer of the same tensors gives the warnings.
    quiet = False

    def __init__(self, named: Named, chosen: Named, ats: tuple[str, ...]) -> None:
        self.ats = ats
        self.kinds = {name: type_name(module) for name, module in chosen.items()}
        # Why a site got nothing, noted when the cause was in sight.
        self.notes: dict[Site, str] = {}
        self.parameters: list[str] = []
        self._places = {name: place for place, name in enumerate(chosen)}
        self._obstacles = _obstacles(named, chosen)
        self._announced: set[str] = set()

    @cached_property
    def called(self) -> dict[str, None]:
        """The names in the order in which they first gave a value, where a monitor notes that."""
        return {}

    def update(self, named: Named, chosen: Named) -> None:
        """Take in a changed model, or the part of it that `named` lists."""
        self.kinds.update({name: type_name(module) for name, module in chosen.items()})
        for name in named:
            self._obstacles.pop(name, None)
        self._obstacles.update(_obstacles(named, chosen))
        self._add_places(chosen)
        if "" in named:
            in_order = dict.fromkeys([*chosen, *self._places])
            self._places = {name: place for place, name in enumerate(in_order)}
            self.kinds = {name: self.kinds[name] for name in in_order if name in self.kinds}

    def lose(self, name: str, reason: str) -> None:
        """Note that a change of the model put a layer out of sight."""
        self._obstacles[name] = reason
        for at in self.ats:
            self.notes.pop((name, at), None)

    def add_parameters(self, names: Iterable[str]) -> None:
        self.parameters = list(names)
        self._add_places(self.parameters)

    def as_dict(self) -> dict[str, Any]:
        """What JSON can hold. Stored records contain it, so its keys must stay."""
        return {
            "ats": list(self.ats),
            "layers": [list(each) for each in self.kinds.items()],
            "parameters": list(self.parameters),
            "notes": [[*site, note] for site, note in list(self.notes.items())],
            "obstacles": [list(each) for each in self._obstacles.items()],
            "called": list(self.called),
        }

    @classmethod
    def from_dicts(cls, *parts: Mapping[str, Any]) -> "Sites":
        """The union of `as_dict()` results. Ranks may hold different layers."""

        def rows(key: str) -> list[Any]:
            return [row for part in parts for row in part.get(key, ())]

        sites = cls({}, {}, tuple(dict.fromkeys(map(str, rows("ats")))))
        sites.kinds = {str(name): str(kind) for name, kind in rows("layers")}
        sites.notes = {(str(name), str(at)): str(note) for name, at, note in rows("notes")}
        sites._obstacles = {str(name): str(reason) for name, reason in rows("obstacles")}
        sites.called = dict.fromkeys(map(str, rows("called")))
        sites._add_places(sites.kinds)
        sites.add_parameters(dict.fromkeys(map(str, rows("parameters"))))
        return sites

    def wanted(self) -> list[Site]:
        """The sites that were asked for, but for those that are known never to fire."""
        layers = [name for name in self.kinds if name not in self._obstacles]
        return [
            (name, at)
            for at in self.ats
            for name in (layers if at in LAYER_ATS else self.parameters)
        ]

    def layer_of(self, name: str) -> str:
        """`"attn"` for `"attn:1"`."""
        while name not in self._places and ":" in name:
            name = name.rpartition(":")[0]
        return name

    def ordered(self, names: Iterable[str]) -> list[str]:
        """The model's order, then taps."""
        last = len(self._places)
        return sorted(names, key=lambda name: (self._places.get(self.layer_of(name), last), name))

    def ordered_sites(self, sites: Iterable[Site]) -> list[Site]:
        sites = list(sites)
        return [(x, at) for at in self.ats for x in self.ordered(n for n, a in sites if a == at)]

    def skip(self, site: Site, reason: str) -> None:
        """Note that a tensor was left out, and say so."""
        self.notes[site] = f"it was skipped. {reason}"
        self.announce(f"pyhookext skips the {site[1]} of {site[0]!r}, and others like it.", reason)

    def announce(self, what: str, reason: str) -> None:
        """Warn, once for each reason."""
        if reason not in self._announced and not self.quiet:
            self._announced.add(reason)
            notify(f"{what} {reason}")

    def check_at(self, at: str) -> None:
        if at not in self.ats:
            raise NoDataError(
                f"{at!r} was not observed, only {', '.join(map(repr, self.ats))}. Add it to at=."
            )

    def no_data(self, site: Site, with_data: Iterable[str], period: str) -> NoDataError:
        name, at = site
        return NoDataError(f"No {at} for {name!r}: {self.reason(site, list(with_data), period)}")

    def reason(self, site: Site, with_data: list[str], period: str) -> str:
        """Why `site` has no data."""
        name, at = site
        if site in self.notes:
            return self.notes[site]
        if not isinstance(name, str):
            return f"expected a layer's name, but found {type_name(name)}."
        if at not in LAYER_ATS:
            return self._parameter_reason(site, period)
        if name in self.parameters:
            return "that is a parameter's name. Read it at 'param', 'param_grad' or 'param_update'."
        if name in self._obstacles:
            return self._obstacles[name]
        if name not in self._places:
            advice = suggestion(name, dict.fromkeys([*self._places, *with_data]))
            return f"no observed layer or tap gave a tensor of that name {period}. {advice}".strip()
        if at.startswith("grad_"):
            return f"no gradient has reached it {period}. Run the layer, then call backward()."
        return (
            f"the layer did not run {period}. Hooks fire on layer(x), never on a direct call of "
            "layer.forward(x). If its parent uses its weights without calling it, observe that."
        )

    def _parameter_reason(self, site: Site, period: str) -> str:
        name, at = site
        if name not in self.parameters:
            advice = suggestion(name, self.parameters)
            return f"the chosen layers have no parameter of that name. {advice}".strip()
        also = "" if at == "param" else ", or it had no gradient then"
        return f"parameters are recorded when a step ends. None has {period}{also}."

    def _add_places(self, names: Iterable[str]) -> None:
        for name in names:
            self._places.setdefault(name, len(self._places))


def _obstacles(named: Named, chosen: Named) -> dict[str, str]:
    """The names that can be told in advance to get no data, with the reason."""
    chosen_names = {id(module): name for name, module in chosen.items()}
    reasons = {}
    for name, module in named.items():
        parent, _, child = name.rpartition(".")
        if id(module) not in chosen_names:
            reasons[name] = "that layer was not selected. Add it to layers."
        elif name not in chosen:
            reasons[name] = f"it is the same module as {chosen_names[id(module)]!r}. Use that name."
        elif child == "out_proj" and isinstance(named.get(parent), nn.MultiheadAttention):
            reasons[name] = (
                "MultiheadAttention uses the weights of out_proj but never calls it. "
                f"Observe {parent!r}, whose output is the same."
            )
        elif is_never_called(module):
            instead = "its children" if any(True for _ in module.children()) else "its parent"
            reasons[name] = f"a {type_name(module)} is never called. Select {instead}."
    return reasons
