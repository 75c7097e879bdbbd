"""Lets the ranks of a run decide alike, and never waits for a rank that will not come."""

import contextlib
import itertools
import weakref
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pyhookext.ranks import collective_device, rank_and_count
from pyhookext.torch_internals import sharding, tracing

# This process's open agreements, by the number that pairs them with those of the other ranks.
_numbered: "weakref.WeakValueDictionary[int, Agreement]" = weakref.WeakValueDictionary()


class Agreement:
    """Each rank announces its guard in the process group's store.

    A backward pass of a shared model waits for every rank. So by the first step, all that have a
    guard have announced it.
    """

    def __init__(self) -> None:
        self._number = next(each for each in itertools.count() if each not in _numbered)
        _numbered[self._number] = self
        # "absent": the ranks share the model, but not all of them check each step.
        self.ranks: Literal["unknown", "independent", "absent", "present"] = "unknown"
        self._store: Any = None
        self._key = ""
        self._ddp: Any = lambda: None
        self._group: Any = None
        self.notice_pass()

    def notice_pass(self) -> None:
        """The process group and the DDP wrapper may both be younger than the monitor."""
        if self.ranks == "unknown" and rank_and_count()[1] > 1:
            if self._store is None and (store := tracing.default_store()) is not None:
                self._store, self._key = store, self._key_of(dist.get_rank())
                store.set(self._key, "")
            if (running := tracing.running_ddp()) is not None:
                self._ddp = weakref.ref(running)

    def gravest(self, severity: int, model: nn.Module | None) -> tuple[int, int]:
        """The highest severity among the ranks that decide together, and the first that has it."""
        rank, count = rank_and_count()
        if count > 1 and self.ranks == "unknown" and model is not None:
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
        return severity, count - 1 - from_the_end

    def close(self) -> None:
        if _numbered.get(self._number) is self:
            del _numbered[self._number]
        self._withdraw()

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
        # The store ends with the first rank's process.
        with contextlib.suppress(RuntimeError):
            if store is not None and dist.is_initialized():
                store.delete_key(self._key)

    def _key_of(self, rank: int) -> str:
        return f"pyhookext/guard/{self._number}/{rank}"
