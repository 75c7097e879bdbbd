"""Saving and loading where every rank of a job makes the same call."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyhookext.files import FileError
from pyhookext.torch_internals.serialization import default_store, is_dtensor, is_fsdp1

# How long a rank waits for the first to begin the same file, before it writes the file itself.
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.02

_saves_seen: Counter[str] = Counter()


def whole(tensor: Any) -> Tensor:
    """Gathers a DTensor, for which every rank must call this."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def laid_out_like(value: Tensor, model_tensor: Any) -> Tensor:
    """This rank's shard of `value` if the model's tensor is sharded, with no communication."""
    if not is_dtensor(model_tensor):
        return whole(value)
    if is_dtensor(value):
        return value
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = model_tensor.device_mesh, model_tensor.placements
    return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)


class Team:
    """The ranks that hold one model, of which one should write it."""

    def __init__(self, model: nn.Module) -> None:
        self._sharded: list[Any] = []
        self._replicated: Any = None
        parameters: list[Any] = list(model.parameters())
        meshes = [parameter.device_mesh for parameter in parameters if is_dtensor(parameter)]
        if meshes:
            self._sharded = max(meshes, key=lambda mesh: mesh.size()).get_all_groups()
        for module in model.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel) or is_fsdp1(module):
                self._replicated = module.process_group
                break

    @property
    def may_write(self) -> bool:
        return all(group.rank() == 0 for group in self._sharded)

    def write_once(self, path: Path, write: Callable[[], None]) -> None:
        """Returns when the file is there, or raises, on every rank that calls it."""
        if self._sharded:
            self._write_gathered(path, write)
        elif self._replicated is not None and self._replicated.size() > 1:
            self._write_replica(path, write)
        else:
            write()

    def _write_gathered(self, path: Path, write: Callable[[], None]) -> None:
        outcome: list[str | None] = [None]
        try:
            if self.may_write:
                write()
        except Exception as error:
            outcome[0] = str(error)
            raise
        finally:
            for group in self._sharded:
                torch.distributed.broadcast_object_list(outcome, group=group, group_src=0)
        if outcome[0] is not None:
            raise FileError(f"The first rank could not write {path}. {outcome[0]}")

    def _write_replica(self, path: Path, write: Callable[[], None]) -> None:
        """No collective here: it would hang the usual `if rank == 0: save(...)`."""
        store = default_store()
        first = torch.distributed.get_global_rank(self._replicated, 0)
        name = f"pyhookext/{first}/{path.absolute()}"
        if self._replicated.rank() == 0:
            number, outcome = store.add(f"{name}/begun", 1), "interrupted"
            try:
                write()
                outcome = "written"
            except Exception as error:
                outcome = str(error)
                raise
            finally:
                store.set(f"{name}/{number}", outcome)
            return
        reported = _await_first_rank(store, name)
        if reported is None:
            write()
        elif reported != "written":
            raise FileError(f"The first rank could not write {path}. {reported}")


def _await_first_rank(store: Any, name: str) -> str | None:
    """How its save ended, or None if it does not begin one."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # Counted even if the first rank is late, so that its save is not taken for the next one.
    _saves_seen[name] += 1
    # The store goes with the first rank, which may have finished already.
    with contextlib.suppress(torch.distributed.DistError):
        while time.monotonic() < deadline:
            if (number := store.add(f"{name}/begun", 0)) >= _saves_seen[name]:
                _saves_seen[name] = number
                return str(store.get(f"{name}/{number}").decode())
            time.sleep(_POLL_SECONDS)
    return None
