"""The `SiteState` of csrc/core/site_state.h, and what the kernels do to it, in torch ops."""

import torch
from torch import Tensor

from pyhookext.kernels import moments

# When a kind of non-finite value first appeared: the observation's number (0 for never), its step,
# and the site's counts of NaN, +inf and -inf in that step.
ORDER, ONSET_STEP, ONSET_COUNTS, ONSET_WORDS = 0, 1, slice(2, 5), 5

RUNNING = slice(0, moments.WORDS)
ENDED = slice(moments.WORDS, 2 * moments.WORDS)
# Each is the number of the first such observation in the running step, and then an onset.
NAN_OR_POSINF, NEGINF = ENDED.stop, ENDED.stop + 1 + ONSET_WORDS
ENTRIES, STEP, PAUSED, WORDS = range(NEGINF + 1 + ONSET_WORDS, NEGINF + 5 + ONSET_WORDS)

# A history entry is the step, then its moments.
ENTRY_WORDS = 1 + moments.WORDS


def note_onsets(state: Tensor, added: moments.Moments, order: int | Tensor) -> None:
    for place, count in ((NAN_OR_POSINF, added.nan + added.posinf), (NEGINF, added.neginf)):
        state[place] += ((count > 0) & (state[place] == 0)) * order


def running_onsets(states: Tensor) -> Tensor:
    """[site, kind, onset] of the running step alone."""
    shared = torch.cat([states[:, STEP, None], states[:, moments.NONFINITE]], 1)
    orders = torch.stack([states[:, NAN_OR_POSINF], states[:, NEGINF]], 1)[..., None]
    return torch.cat([orders, shared[:, None].expand(-1, 2, -1)], -1) * (orders != 0)


def onsets(states: Tensor) -> Tensor:
    """[site, kind, onset] of all steps, the running one included."""
    first = _settled_onsets(states)
    return first.where(first[..., ORDER, None] != 0, running_onsets(states))


def _settled_onsets(states: Tensor) -> Tensor:
    return torch.unflatten(states[:, NAN_OR_POSINF:ENTRIES], 1, (2, -1))[..., 1:]


def end_step_in_torch(states: Tensor, history: Tensor, every: int) -> None:
    real = moments.real_dtype(states.device)
    running, step = states[:, RUNNING], states[:, STEP]
    ran = moments.count_of(moments.unpack(running, real)) > 0
    if length := history.size(1):
        place = (states[:, ENTRIES] % length)[:, None, None].expand(-1, 1, ENTRY_WORDS)
        entry = torch.cat([step[:, None], running], 1)[:, None]
        history.scatter_(1, place, entry.where(ran[:, None, None], history.gather(1, place)))
        states[:, ENTRIES] += ran
    _settled_onsets(states).copy_(onsets(states))
    for word in (NAN_OR_POSINF, NEGINF):
        states[:, word].zero_()
    states[:, ENDED] = moments.merged_words(states[:, ENDED], running, real)
    running.zero_()
    step += 1
    states[:, PAUSED] = step % every
