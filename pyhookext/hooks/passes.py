"""Tells passes, calls and shards apart, across threads and DataParallel replicas."""

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

from pyhookext import torch_internals
from pyhookext.errors import Notice
from pyhookext.hooks.masks import Mask
from pyhookext.torch_internals import call_stack

_UNKNOWN_SPLIT = (
    "These replicas run through parallel_apply without DataParallel, so pyhookext cannot tell how "
    "the batch was split, and takes each for a pass of its own. Use DataParallel, or read "
    "local(name) inside forward."
)


class Pass(NamedTuple):
    """The `serial`-th pass of one `owner`: a thread, or the name of a tap outside the model."""

    owner: Hashable
    serial: int


class Split(NamedTuple):
    """How DataParallel divided a batch, and where it gathers the parts."""

    shards: int
    dim: int
    output_device: Any


class Call(NamedTuple):
    """Where a tensor belongs. It is bound in the forward pass, and travels with the gradient."""

    during: Pass
    number: int = 0
    shard: int = 0
    split: Split | None = None
    mask: Mask | None = None
    # Shared by the calls of one layer in one pass: how many there have been.
    counter: list[int] | None = None


UNROUTED = Call(Pass(None, 0))


@dataclass
class Lane:
    """How far one thread or one replica has come."""

    next_pass: Callable[[], Pass]
    shard: int = 0
    split: Split | None = None
    current: Pass | None = None
    # True for a replica that joined `current` midway, until its sink has been told.
    joined: bool = False
    # The outermost module that is running, and how often it has called itself.
    outermost: str | None = None
    recursions: int = 0
    # The frame of its call. Ctrl-C skips `leave`, and so does any error in compiled code.
    frame: FrameType | None = None
    # What was called from outside the model during this pass.
    entries: set[Hashable] = field(default_factory=set)
    calls: dict[Hashable, list[int]] = field(default_factory=dict)

    def in_model(self) -> bool:
        """Whether the outermost module is still running."""
        if self.frame is not None and not call_stack.is_running(self.frame):
            self.outermost = self.frame = None
        return self.outermost is not None


class PassTracker:
    """A pass is one call of the model.

    When its parts are called directly instead, a pass lasts until one of them is called again.
    """

    def __init__(self, on_pass: Callable[[Pass, int], None]) -> None:
        self._on_pass = on_pass
        self._threads = threading.local()
        self._tap_serials: dict[str, itertools.count[int]] = {}
        self._made_in_replica = in_replica()
        with _registry_lock:
            _trackers.add(self)

    def lane(self) -> Lane:
        lane: Lane | None = _replica.lanes.get(self) or getattr(self._threads, "lane", None)
        if lane is None:
            if not (self._made_in_replica or _replica.place) and call_stack.in_parallel_apply():
                warnings.warn(_UNKNOWN_SPLIT, Notice, stacklevel=2)
            owner, serials = threading.current_thread(), itertools.count()
            lane = self._threads.lane = Lane(lambda: Pass(owner, next(serials)))
        return lane

    def enter(self, name: str, in_graph: bool) -> bool:
        """Returns whether this call begins a pass."""
        lane = self.lane()
        in_model = lane.in_model()
        if in_model and lane.outermost == name:
            lane.recursions += 1
        elif name == "" or not in_model:
            before = lane.current
            self._enter_from_outside(lane, name)
            lane.frame = call_stack.module_call(in_graph)
            lane.outermost, lane.recursions = name, 0
            return lane.current is not before
        return False

    def leave(self, name: str) -> None:
        lane = self.lane()
        if lane.outermost == name and lane.recursions:
            lane.recursions -= 1
        elif lane.outermost == name:
            lane.outermost = lane.frame = None

    def forget_running_call(self) -> None:
        """For when no `leave` will come. The frame would keep the model and its inputs alive."""
        if lane := getattr(self._threads, "lane", None):
            lane.outermost = lane.frame = None

    def call(self, name: str, side: str) -> Call:
        lane, key = self.lane(), (name, side)
        # Only a repeated call is worth a look at the stack.
        if lane.outermost is None or (key in lane.calls and not lane.in_model()):
            self._enter_from_outside(lane, key)
        assert lane.current is not None
        if lane.joined:
            lane.joined = False
            self._on_pass(lane.current, lane.shard)
        counter = lane.calls.setdefault(key, [0])
        counter[0] += 1
        return Call(lane.current, counter[0] - 1, lane.shard, lane.split, None, counter)

    def tap(self, name: str) -> Call:
        """A tap outside the model has passes of its own, so that it ends none of the model's."""
        lane = self.lane()
        if lane.in_model() or lane.split is not None:
            return self.call(name, "tap")
        own = Pass(name, next(self._tap_serials.setdefault(name, itertools.count())))
        self._on_pass(own, 0)
        return Call(own)

    def _enter_from_outside(self, lane: Lane, entry: Hashable) -> None:
        if lane.current is None or entry == "" or entry in lane.entries or "" in lane.entries:
            lane.current, lane.entries, lane.calls = lane.next_pass(), set(), {}
            self._on_pass(lane.current, lane.shard)
        lane.entries.add(entry)


class _ReplicaThread(threading.local):
    def __init__(self) -> None:
        self.lanes: dict[PassTracker, Lane] = {}
        self.place: tuple[int, Split] | None = None


_replica = _ReplicaThread()
_trackers: weakref.WeakSet[PassTracker] = weakref.WeakSet()
_registry_lock = threading.Lock()


def in_replica() -> bool:
    # The stack tells where the replicas began before the first observer was attached.
    return _replica.place is not None or call_stack.in_parallel_apply()


def own_part(mask: Mask) -> Mask:
    """The part of `mask` for the replica that is running, if one is."""
    if _replica.place is None:
        return mask
    shard, split = _replica.place
    return mask.part(shard, split.shards, split.dim)


def intercept_data_parallel() -> Callable[[], None]:
    return torch_internals.intercept_parallel_apply(_apply_in_lanes)


def _apply_in_lanes(
    apply: Callable[..., Any],
    dim: int,
    output_device: Any,
    replicas: Sequence[Callable[..., Any]],
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _registry_lock:
        parents = {tracker: tracker.lane() for tracker in _trackers}
    split = Split(len(replicas), dim, output_device)
    forks = {tracker: _fork(parent, split) for tracker, parent in parents.items()}
    routed = [
        functools.partial(
            _run_replica, replica, (shard, split), {each: forks[each][shard] for each in forks}
        )
        for shard, replica in enumerate(replicas)
    ]
    try:
        return apply(routed, *args, **kwargs)
    finally:
        for tracker, parent in parents.items():
            _join(parent, forks[tracker])


def _run_replica(
    replica: Callable[..., Any],
    place: tuple[int, Split],
    lanes: dict[PassTracker, Lane],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # A lone replica runs on the caller's thread.
    outer = _replica.place, _replica.lanes
    _replica.place, _replica.lanes = place, lanes
    try:
        return replica(*args, **kwargs)
    finally:
        _replica.place, _replica.lanes = outer


def _fork(parent: Lane, split: Split) -> list[Lane]:
    """Lanes that go on from `parent`. The n-th pass that each begins is the same pass."""
    begun: list[Pass] = []
    lock = threading.Lock()

    def shared_pass(counter: "itertools.count[int]") -> Pass:
        place = next(counter)
        with lock:
            if place == len(begun):
                begun.append(parent.next_pass())
        return begun[place]

    return [
        replace(
            parent,
            next_pass=functools.partial(shared_pass, itertools.count()),
            shard=shard,
            split=split,
            joined=True,
            outermost=parent.outermost if parent.in_model() else None,
            frame=None,  # It is on another thread's stack.
            entries=set(parent.entries),
            calls={key: list(counter) for key, counter in parent.calls.items()},
        )
        for shard in range(split.shards)
    ]


def _join(parent: Lane, lanes: list[Lane]) -> None:
    furthest = max(lanes, key=lambda lane: lane.current.serial if lane.current else -1)
    parent.current, parent.entries, parent.calls = furthest.current, furthest.entries, {}
    for lane in lanes:
        if lane.current == furthest.current:
            for key, counter in lane.calls.items():
                parent.calls[key] = max(counter, parent.calls.get(key, [0]))
