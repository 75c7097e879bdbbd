"""`save_checkpoint`: a file that loads anywhere."""

import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pyhookext.checkpoints.keys import renamed_state
from pyhookext.checkpoints.optimizers import check_optimizer
from pyhookext.checkpoints.portable import Packer
from pyhookext.checkpoints.ranks import Team
from pyhookext.checkpoints.writing import write
from pyhookext.errors import InvalidTypeError, type_name
from pyhookext.torch_internals.serialization import METADATA
from pyhookext.wrappers import plain_names, unwrap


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
    Under DDP every rank may call this, and under FSDP2 every rank must.
    """
    unwrap(model)
    check_optimizer(model, optimizer)
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"Expected a path to save to, but found {type_name(path)}.")
    file, team = Path(os.path.expanduser(path)), Team(model)
    packer = Packer(keep=team.may_write)
    live = model.state_dict(keep_vars=True)
    names = plain_names(model, live)
    packed = {key: packer.pack(value, key) for key, value in live.items()}
    state = renamed_state(packed, packer.pack(getattr(live, METADATA, None), METADATA), names)
    notes = {}
    if optimizer is not None:
        extras = {"optimizer": optimizer.state_dict(), **extras}
        by_tensor = {id(live[key]): name for key, name in names.items()}
        notes["parameter_names"] = _parameter_names(optimizer, extras["optimizer"], by_tensor)
    extras = {name: packer.pack(value, name) for name, value in extras.items()}
    team.write_once(file, lambda: write(file, state, extras, **notes))


def _parameter_names(
    optimizer: Optimizer, saved: dict[str, Any], names: dict[int, str]
) -> dict[str, str]:
    """Whose state is whose, in case the parameters come in another order next time."""
    return {
        str(number): names[id(parameter)]
        for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=True)
        for number, parameter in zip(group["params"], live["params"], strict=True)
        if id(parameter) in names
    }
