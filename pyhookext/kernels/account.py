"""The account of csrc/core/ledger.h, and what the kernels do to it, in torch ops."""

import torch
from torch import Tensor

from pyhookext.kernels import moments

RUNNING = slice(0, moments.WORDS)
ENDED = slice(moments.WORDS, 2 * moments.WORDS)
# Each is three words: the order in the running step, and the order and step of the first ever.
NAN_OR_POSINF, NEGINF = ENDED.stop, ENDED.stop + 3
ENTRIES, STEP, PAUSED, WORDS = range(NEGINF + 3, NEGINF + 7)

# A history entry is the step, then its moments.
ENTRY_WORDS = 1 + moments.WORDS


def note_onsets(account: Tensor, added: moments.Moments, order: int | Tensor) -> None:
    for place, count in ((NAN_OR_POSINF, added.nan + added.posinf), (NEGINF, added.neginf)):
        account[place] += ((count > 0) & (account[place] == 0)) * order


def end_step_in_torch(accounts: Tensor, history: Tensor, every: int) -> None:
    real = moments.real_dtype(accounts.device)
    running, step = accounts[:, RUNNING], accounts[:, STEP]
    ran = moments.count_of(moments.unpack(running, real)) > 0
    if length := history.size(1):
        place = (accounts[:, ENTRIES] % length)[:, None, None].expand(-1, 1, ENTRY_WORDS)
        entry = torch.cat([step[:, None], running], 1)[:, None]
        history.scatter_(1, place, entry.where(ran[:, None, None], history.gather(1, place)))
        accounts[:, ENTRIES] += ran
    accounts[:, ENDED] = moments.merged_words(accounts[:, ENDED], running, real)
    running.zero_()
    for onset in (NAN_OR_POSINF, NEGINF):
        in_running_step, first = accounts[:, onset], accounts[:, onset + 1 : onset + 3]
        first.copy_(first.where(first[:, :1] != 0, torch.stack([in_running_step, step], 1)))
        in_running_step.zero_()
    step += 1
    accounts[:, PAUSED] = step % every
