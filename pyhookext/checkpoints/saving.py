"""`save_checkpoint`, and the two layouts that it writes. Both open without this library.

A torch file is the state dict itself, or with anything else to hold `{"model": state_dict, ...}`.
Our notes are an attribute of the state dict, as `_metadata` is, so that no key is added. In a
safetensors file they are an entry of its metadata.
"""

import json
import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pyhookext.arguments import check_optimizer
from pyhookext.checkpoints import ranks
from pyhookext.checkpoints.errors import FormatError
from pyhookext.checkpoints.formats.destination import MARK, VERSION, Destination
from pyhookext.checkpoints.formats.safetensors_files import write_safetensors
from pyhookext.checkpoints.matching.candidates import Candidates
from pyhookext.checkpoints.matching.keys import renamed_state
from pyhookext.checkpoints.portable import PortableCopier
from pyhookext.checkpoints.sharing import is_plain
from pyhookext.errors import InvalidTypeError, InvalidValueError, type_name
from pyhookext.files import file_errors, replacing
from pyhookext.text import listed, printable
from pyhookext.torch_internals.serialization import METADATA
from pyhookext.wrappers import plain_names, unwrap

_USE_TORCH = "Save to a '.pt' file instead."


def save_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizer | None = None,
    **extras: Any,
) -> None:
    """Save with unwrapped keys and CPU tensors. A save that fails leaves the old file whole.

        hx.save_checkpoint(model, "last.pt", optimizer=optimizer, epoch=3, scheduler=scheduler)

    A path that ends in `.safetensors` gets that format, and any other a file for
    `torch.load(weights_only=True)`: the state dict, or with an optimizer or extras
    `{"model": ..., "optimizer": ..., **extras}`.
    Under DDP call it on one rank: each that calls writes. For a sharded model every rank must call.
    """
    unwrap(model)
    check_optimizer(optimizer)
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected a path to save to, but found {type_name(path)}.")
    file, wrapper, notes = Path(os.path.expanduser(path)), ranks.fsdp1(model), {}
    with ranks.full_state_dicts(model):
        live = model.state_dict(keep_vars=True)
        names = plain_names(model, live)
        if optimizer is not None:
            saved = (
                wrapper.optim_state_dict(model, optimizer) if wrapper else optimizer.state_dict()
            )
            extras = {"optimizer": saved, **extras}
            # Whose state is whose, in case the parameters come in another order next time.
            by_tensor = {id(live[key]): name for key, name in names.items()}
            notes["parameter_names"] = {} if wrapper else _names(optimizer, saved, by_tensor)
    groups = ranks.shard_groups(model, live.values())
    portable = PortableCopier(keep=ranks.is_first(groups))
    copies = {key: portable(value, key, exact=True) for key, value in live.items()}
    state = renamed_state(copies, portable(getattr(live, METADATA, None), METADATA), names)
    extras = {name: portable(value, name) for name, value in extras.items()}
    ranks.write_on_first(groups, file, lambda: write(file, state, extras, **notes))


def _names(optimizer: Optimizer, saved: dict[str, Any], names: dict[int, str]) -> dict[str, str]:
    return {
        str(number): names[id(parameter)]
        for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True)
        for number, parameter in zip(group["params"], live["params"], strict=True)
        if id(parameter) in names
    }


def write(
    path: Path, state: "OrderedDict[str, Any]", extras: Mapping[str, Any], **notes: Any
) -> None:
    """For values that a `PortableCopier` made."""
    write_as = _as_safetensors if path.suffix.lower() == ".safetensors" else _as_torch
    with file_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            write_as(temporary, state, extras, {"version": VERSION, **notes})
            try:
                # The reader knows its own limits. This reads no tensor's data.
                Candidates.read(temporary, Destination("meta"))
            except FormatError as error:
                reason = str(error).removeprefix(printable(f"Cannot read {temporary}. "))
                raise InvalidValueError(
                    f"Did not save {str(path)!r}, which could not be read back. {reason}"
                ) from error


def _as_torch(
    path: Path, state: "OrderedDict[str, Any]", extras: Mapping[str, Any], mark: dict[str, Any]
) -> None:
    vars(state)[MARK] = mark
    # Given a name, torch would put it in the archive, and hide a full disk behind its own error.
    with path.open("wb") as file:
        try:
            torch.save({"model": state, **extras} if extras else state, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _as_safetensors(
    path: Path, state: "OrderedDict[str, Any]", extras: Mapping[str, Any], mark: dict[str, Any]
) -> None:
    if odd := [key for key, value in state.items() if not is_plain(value) or value.is_quantized]:
        raise InvalidValueError(
            f"Safetensors holds dense tensors only, which {listed(odd, 4)} are not. {_USE_TORCH}"
        )
    if odd := [key for key, value in extras.items() if not _is_json(value)]:
        raise InvalidValueError(
            f"Safetensors holds weights and JSON data, which {listed(odd)} is not. {_USE_TORCH}"
        )
    first: dict[int, str] = {}
    tied = {k: kept for k, v in state.items() if (kept := first.setdefault(id(v), k)) != k}
    versions = versions if _is_json(versions := vars(state).get(METADATA)) else None
    notes = json.dumps({**mark, "tied": tied, "extras": extras, "metadata": versions})
    # Transformers wants the format; tied names are noted as `safetensors.torch.save_model` does.
    metadata = {**tied, "format": "pt", MARK: notes}
    write_safetensors(
        {k: v.contiguous() for k, v in state.items() if k not in tied}, metadata, path
    )


def _is_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float | None)
