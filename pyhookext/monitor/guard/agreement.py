"""Lets the ranks of a run decide alike, and never waits for a rank that will not come."""

import contextlib
import weakref
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pyhookext.ranks import collective_device, rank_and_count
from pyhookext.torch_internals import sharding, tracing

# This process's keys in the store, which may also hold those of a run that was restarted.
_announced: set[str] = set()


class Agreement:
    """Each rank announces its guard in the process group's store.

    A backward pass of a shared model waits for every rank. So by the first step, all that have a
    guard have announced it. Announcements pair by the model's number of parameters, then by their
    order. Each ends with the first step, so a monitor that nobody closed misleads no later one.
    """

    def __init__(self, model: nn.Module | None) -> None:
        self._parameter_count = len(list(model.parameters())) if model is not None else 0
        self._number = 0
        # "absent": the ranks share the model, but not all of them check each step.
        self.ranks: Literal["unknown", "independent", "absent", "present"] = "unknown"
        self._store: Any = None
        self._key = ""
        self._ddp: Any = lambda: None
        self._group: Any = None
        self.notice_pass()
        # The monitor may be younger than this step's backward pass.
        self._too_early = True

    def notice_pass(self) -> None:
        """The process group and the DDP wrapper may both be younger than the monitor."""
        self._too_early = False
        if self.ranks == "unknown" and rank_and_count()[1] > 1:
            if self._store is None and (store := tracing.default_store()) is not None:
                self._announce(store)
            if (running := tracing.running_ddp()) is not None:
                self._ddp = weakref.ref(running)

    def gravest(self, severity: int, model: nn.Module | None) -> tuple[int, int]:
        """The highest severity among the ranks that decide together, and the first that has it."""
        rank, count = rank_and_count()
        too_early, self._too_early = self._too_early, False
        if count > 1 and self.ranks == "unknown" and model is not None and not too_early:
            self._find_ranks(model)
        if self.ranks == "present" and tracing.allows_uneven_inputs(self._ddp()):
            self.ranks = "absent"
        if count == 1 or self.ranks != "present":
            return severity, rank
        vote = torch.tensor([severity * count + count - 1 - rank], device="cpu")
        if (kind := collective_device(self._group)) != "cpu":
            vote = vote.to(next(model.parameters()).device if model else kind)
        dist.all_reduce(vote, dist.ReduceOp.MAX, self._group)
        severity, from_the_end = divmod(int(vote), count)
        self._withdraw()  # Every rank has voted, and so has read the announcements.
        return severity, count - 1 - from_the_end

    def close(self) -> None:
        self._withdraw()

    def _announce(self, store: Any) -> None:
        while self._key_of(dist.get_rank()) in _announced:
            self._number += 1
        self._store, self._key = store, self._key_of(dist.get_rank())
        _announced.add(self._key)
        store.add(self._key, 1)  # Unlike `set`, it returns only when the store has the key.

    def _find_ranks(self, model: nn.Module) -> None:
        wrappers = (
            x for x in (self._ddp(), *model.modules()) if isinstance(x, DistributedDataParallel)
        )
        if (ddp := next(wrappers, None)) is not None:
            self._ddp, self._group = weakref.ref(ddp), ddp.process_group
        if ddp is None and not sharding.is_distributed(model):
            self.ranks = "independent"
        else:
            keys = list(map(self._key_of, dist.get_process_group_ranks(self._group)))
            self.ranks = "present" if self._store and self._store.check(keys) else "absent"
        if self.ranks != "present":
            self._withdraw()

    def _withdraw(self) -> None:
        store, self._store = self._store, None
        if store is None:
            return
        _announced.discard(self._key)
        # The store ends with the first rank's process.
        with contextlib.suppress(RuntimeError):
            if dist.is_initialized():
                store.delete_key(self._key)

    def _key_of(self, rank: int) -> str:
        return f"pyhookext/guard/{self._parameter_count}/{self._number}/{rank}"
