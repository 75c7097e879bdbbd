"""Tells passes, calls and shards apart, across threads and DataParallel replicas."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

from pyhookext import torch_internals
from pyhookext.errors import notify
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
class PassState:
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

    def state(self) -> PassState:
        state: PassState | None = _replica.states.get(self) or getattr(self._threads, "state", None)
        if state is None:
            if not (self._made_in_replica or _replica.place) and call_stack.in_parallel_apply():
                notify(_UNKNOWN_SPLIT)
            owner, serials = threading.current_thread(), itertools.count()
            state = self._threads.state = PassState(lambda: Pass(owner, next(serials)))
        return state

    def enter(self, name: str, in_graph: bool) -> bool:
        """Returns whether this call begins a pass."""
        state = self.state()
        in_model = state.in_model()
        if in_model and state.outermost == name:
            state.recursions += 1
        elif name == "" or not in_model:
            before = state.current
            self._enter_from_outside(state, name)
            state.frame = call_stack.module_call(in_graph)
            state.outermost, state.recursions = name, 0
            return state.current is not before
        return False

    def leave(self, name: str) -> None:
        state = self.state()
        if state.outermost == name and state.recursions:
            state.recursions -= 1
        elif state.outermost == name:
            state.outermost = state.frame = None

    def forget_running_call(self) -> None:
        """For when no `leave` will come. The frame would keep the model and its inputs alive."""
        if state := getattr(self._threads, "state", None):
            state.outermost = state.frame = None

    def call(self, name: str, side: str) -> Call:
        state, key = self.state(), (name, side)
        # Only a repeated call is worth a look at the stack.
        if state.outermost is None or (key in state.calls and not state.in_model()):
            self._enter_from_outside(state, key)
        assert state.current is not None
        if state.joined:
            state.joined = False
            self._on_pass(state.current, state.shard)
        counter = state.calls.setdefault(key, [0])
        counter[0] += 1
        return Call(state.current, counter[0] - 1, state.shard, state.split, None, counter)

    def tap(self, name: str) -> Call:
        """A tap outside the model has passes of its own, so that it ends none of the model's."""
        state = self.state()
        if state.in_model() or state.split is not None:
            return self.call(name, "tap")
        own = Pass(name, next(self._tap_serials.setdefault(name, itertools.count())))
        self._on_pass(own, 0)
        return Call(own)

    def _enter_from_outside(self, state: PassState, entry: Hashable) -> None:
        if state.current is None or entry == "" or entry in state.entries or "" in state.entries:
            state.current, state.entries, state.calls = state.next_pass(), set(), {}
            self._on_pass(state.current, state.shard)
        state.entries.add(entry)


class _ReplicaThread(threading.local):
    def __init__(self) -> None:
        self.states: dict[PassTracker, PassState] = {}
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
    return torch_internals.intercept_parallel_apply(_apply_routed)


def _apply_routed(
    apply: Callable[..., Any],
    dim: int,
    output_device: Any,
    replicas: Sequence[Callable[..., Any]],
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _registry_lock:
        parents = {tracker: tracker.state() for tracker in _trackers}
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
    states: dict[PassTracker, PassState],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # A lone replica runs on the caller's thread.
    outer = _replica.place, _replica.states
    _replica.place, _replica.states = place, states
    try:
        return replica(*args, **kwargs)
    finally:
        _replica.place, _replica.states = outer


def _fork(parent: PassState, split: Split) -> list[PassState]:
    """States that go on from `parent`. The n-th pass that each begins is the same pass."""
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


def _join(parent: PassState, states: list[PassState]) -> None:
    furthest = max(states, key=lambda state: state.current.serial if state.current else -1)
    parent.current, parent.entries, parent.calls = furthest.current, furthest.entries, {}
    for state in states:
        if state.current == furthest.current:
            for key, counter in state.calls.items():
                parent.calls[key] = max(counter, parent.calls.get(key, [0]))
