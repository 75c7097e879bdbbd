"""The two layouts of the files that we write. Both open without this library.

A torch file is the state dict itself, or with anything else to hold `{"model": state_dict, ...}`.
Our notes are an attribute of the state dict, as `_metadata` is, so that no key is added. In a
safetensors file they are an entry of its metadata.
"""

import json
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pyhookext.checkpoints.errors import FormatError
from pyhookext.checkpoints.formats.destination import MARK, VERSION, Destination
from pyhookext.checkpoints.formats.safetensors_files import write_safetensors
from pyhookext.checkpoints.matching.candidates import Candidates
from pyhookext.checkpoints.sharing import is_plain
from pyhookext.errors import InvalidValueError
from pyhookext.files import file_errors, replacing
from pyhookext.text import listed, printable
from pyhookext.torch_internals.serialization import METADATA

_USE_TORCH = "Save to a '.pt' file instead."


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
