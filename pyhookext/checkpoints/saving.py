"""`save_checkpoint`: a file that loads anywhere."""

import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pyhookext.arguments import check_optimizer
from pyhookext.checkpoints import ranks
from pyhookext.checkpoints.matching.keys import renamed_state
from pyhookext.checkpoints.portable import PortableCopier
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
