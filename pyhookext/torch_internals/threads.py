"""The OpenMP runtime under torch's CPU ops."""

import contextlib
import ctypes

import torch


def use_one_thread_here() -> None:
    """Keep the calling thread's ops on that thread. `torch.set_num_threads` is for the process.

    A second OpenMP team would take cores from training, and make its threads sleep between ops.
    """
    # Torch sets a thread's count at its first use, which would undo what follows.
    torch.get_num_threads()
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).omp_set_num_threads(1)
