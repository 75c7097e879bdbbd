"""Transformers and PEFT save other keys than their models have, and are asked for the way back.

Neither is imported here: a model of theirs has done that already.
"""

import copy
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from pyhookext.checkpoints.matching.keys import canonical
from pyhookext.checkpoints.matching.pairing import Pairing
from pyhookext.checkpoints.matching.target import Target
from pyhookext.wrappers import join, plain_names, unwrap

_PEFT_PREFIX = "base_model.model."


def converted(fit: Pairing, model: nn.Module, notes: list[str]) -> Pairing:
    """`fit`, or one with a library's conversion if that makes more tensors fit."""
    for library, convert, way_out in (
        ("peft", _from_peft, "peft.set_peft_model_state_dict"),
        ("transformers", _from_transformers, "from_pretrained"),
    ):
        if library not in sys.modules or _count(fit) == len(fit.names):
            continue
        try:
            better = convert(fit, model)
        except Exception as error:
            # Its functions for this change between versions, and fail on foreign tensors.
            notes.append(f"{library} could not convert the keys ({error!r}). Try {way_out}.")
            continue
        if better and _count(better) > _count(fit):
            notes.append(f"Converted the keys that {library} had changed on saving.")
            fit = better
    return fit


def _count(fit: Pairing) -> int:
    return len(fit.pairs) - len(fit.misfits(fit.pairs))


def _from_transformers(fit: Pairing, outer: nn.Module) -> Pairing | None:
    loading: Any = sys.modules.get("transformers.core_model_loading")
    if loading is None:
        return None
    from transformers import PreTrainedModel
    from transformers.conversion_mapping import get_model_conversion_mapping

    models = [each for each in outer.modules() if isinstance(each, PreTrainedModel)]
    # Of several side by side, nothing tells whose the file is.
    if not models or not set(models) <= set(models[0].modules()):
        return None
    model, rules = models[0], get_model_conversion_mapping(models[0])
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    own = dict.fromkeys(map(canonical, model.state_dict()), True)
    state, names = dict(fit.state), {}
    merges: dict[str, Any] = {}
    # Experts are stacked in the order in which they come.
    for key in sorted(fit.names, key=lambda key: loading.dot_natural_key(fit.names[key])):
        old = fit.bare[fit.names[key]]
        new, pattern = loading.rename_source_key(
            old, renamings, converters, model.base_model_prefix, own
        )
        if new not in own and key in fit.pairs:
            names[key] = old
        elif pattern is None:
            names[key] = new
        else:
            merges[new] = merges.get(new) or copy.deepcopy(by_pattern[pattern])
            merges[new].add_tensor(new, old, pattern, state[key])
    for first, merge in merges.items():
        for name, value in merge.convert(first, model=model, config=model.config).items():
            state[name], names[name] = value[0] if isinstance(value, list) else value, name
    return Pairing(state, {k: names[k] for k in state if k in names}, fit.target)


def _from_peft(fit: Pairing, model: nn.Module) -> Pairing:
    spelled = _adapter_keys(model)
    # A base model's checkpoint has the layers that `modules_to_save` has copied and set aside.
    originals = (key.removeprefix(_PEFT_PREFIX) for key in plain_names(model, fit.target).values())
    spelled |= {
        k.replace(".original_module.", "."): k for k in originals if ".original_module." in k
    }
    names = {key: spelled.get(fit.bare[name], name) for key, name in fit.names.items()}
    return Pairing(fit.state, names, fit.target)


def _adapter_keys(outer: nn.Module) -> dict[str, str]:
    """From each key that PEFT would save for the active adapter to the key that its model has."""
    import peft

    model: Any = next((each for each in outer.modules() if isinstance(each, peft.PeftModel)), None)
    if model is None:
        return {}
    state = model.state_dict()
    marks = {key: torch.empty(getattr(v, "shape", ()), device="meta") for key, v in state.items()}
    keys = {id(mark): key for key, mark in marks.items()}
    saved = peft.get_peft_model_state_dict(
        model, marks, model.active_adapter, save_embedding_layers=False
    )
    return {canonical(name): keys[id(mark)] for name, mark in saved.items() if id(mark) in keys}


def is_whole_adapter(model: nn.Module, loaded: Collection[str]) -> bool:
    keys = _adapter_keys(model) if "peft" in sys.modules else {}
    # PEFT also saves the embeddings that an adapter changes, so there may be more.
    return bool(keys) and all(any(x.endswith(key) for x in loaded) for key in keys.values())


def ignorable(target: Target, absent: list[str], unexpected: list[str]) -> Mapping[str, None]:
    """A Transformers model names the keys that it computes, and those that old files had."""
    model = unwrap(target.model)
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    computed = {join(target.root, k) for k in getattr(model, "_keys_to_ignore_on_save", None) or ()}
    ignored = [key for key in unexpected if any(re.search(each, key) for each in patterns)]
    return dict.fromkeys(
        ignored + [k for k in absent if k in computed and not target.state[k].is_meta]
    )
